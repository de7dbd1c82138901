"""Load a user's own function or class by its import path, and call it."""

import asyncio
import importlib
import importlib.util
import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, ValidationInfo

from rolltap.core.errors import RolltapError, describe
from rolltap.core.settings import beside_config
from rolltap.core.terminal import printable


def _anchored(reference: str, info: ValidationInfo) -> str:
    source, _, name = reference.rpartition(":")
    return f"{beside_config(source, info)}:{name}" if source.endswith(".py") else reference


Reference = Annotated[str, AfterValidator(_anchored)]
"""`file.py:name` or `package.module:name`."""


def load_plugin(reference: str, key: str) -> Any:
    """Import the function or class that a `Reference` names. `key` is the setting that errors are reported under."""
    source, _, name = reference.rpartition(":")
    if not source:
        raise RolltapError(f"{key}: expected file.py:name or package.module:name, found {reference!r}")
    try:
        if source.endswith(".py") and (spec := importlib.util.spec_from_file_location(f"_rolltap_{key}", source)):
            sys.path.append(str(Path(source).parent))  # it may import its neighbours
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            assert spec.loader
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(source)
    except Exception as error:
        raise RolltapError(f"{key}: cannot load {source}: {describe(error)}") from error
    found = getattr(module, name, None)
    if not callable(found):
        raise RolltapError(f"{key}: {source} has no function or class named {name!r}")
    return found


class UserCodeError(Exception):
    """Carries whatever a user's function raised, even a StopIteration or SystemExit, which asyncio cannot."""

    _shown: ClassVar[set[object]] = set()

    def __init__(self, error: BaseException) -> None:
        super().__init__(describe(error))
        self.error = error

    def show_once(self, who: str) -> None:
        """Print the user's traceback, unless the same code has raised this kind of error at that line before."""
        start = self.error.__traceback__
        while start and start.tb_frame.f_code.co_filename == __file__:
            start = start.tb_next
        lines = [(frame.f_code, line) for frame, line in traceback.walk_tb(start)]
        place = (type(self.error), *lines[:1], *lines[-1:])
        if place not in self._shown:
            self._shown.add(place)
            text = "".join(traceback.format_exception(type(self.error), self.error, start))
            print(printable(f"{who} raised an exception, which is shown only once:\n{text}"), file=sys.stderr)


async def call_user_code(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a plain function on a thread of its own, or await an async one. Raises `UserCodeError` if it raises."""
    if inspect.iscoroutinefunction(function):
        return await _awaited(lambda: function(*arguments))
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(UserCodeError(error))

    # A daemon, unlike a pool's thread, so that a function that hangs cannot keep the process alive.
    threading.Thread(target=work, daemon=True).start()
    returned = await asyncio.wrap_future(future)
    return await _awaited(lambda: returned) if inspect.isawaitable(returned) else returned


async def _awaited(start: Callable[[], Any]) -> Any:
    try:
        return await start()
    except BaseException as error:
        if isinstance(error, GeneratorExit) or (isinstance(error, asyncio.CancelledError) and _is_cancelled()):
            raise
        raise UserCodeError(error) from None


def _is_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())
