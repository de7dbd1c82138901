"""An event loop on a thread of its own. TRL's loop is not asynchronous, and episodes must go on while it computes."""

import asyncio
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class Background:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.services = AsyncExitStack()  # what the work needs, such as a gateway
        self._loop = loop
        self._work: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(self._tracked(work), self._loop)

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        return self.start(work).result()

    def cancel(self) -> None:
        """All that was started, and waits until it has cleaned up."""
        asyncio.run_coroutine_threadsafe(self._cancel(), self._loop).result()

    def close_services(self) -> None:
        self.cancel()
        self.wait(self.services.aclose())

    async def _tracked(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.current_task()
        assert task
        self._work.add(task)
        try:
            return await work
        finally:
            self._work.discard(task)

    async def _cancel(self) -> None:
        for task in (tasks := list(self._work)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@contextmanager
def in_background() -> Iterator[Background]:
    started, stop = Future[asyncio.AbstractEventLoop](), asyncio.Event()

    async def serve() -> None:
        started.set_result(asyncio.get_running_loop())
        await stop.wait()

    thread = threading.Thread(target=asyncio.run, args=[serve()], name="episodes", daemon=True)
    thread.start()
    background = Background(loop := started.result())
    try:
        yield background
    finally:
        try:
            background.close_services()
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()
