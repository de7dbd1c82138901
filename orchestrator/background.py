"""An event loop on a thread of its own. The trainer is synchronous, and episodes must run while it computes."""

import asyncio
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import cache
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
        """Cancel all that was started, and wait until it has cleaned up."""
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
        tasks = list(self._work)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@cache
def _shared_loop() -> asyncio.AbstractEventLoop:
    """Start the process's one loop. A user's async client or semaphore is tied to the loop that first used it."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # from a task that the user's code started
                loop.run_forever()

    threading.Thread(target=serve, name="episodes", daemon=True).start()
    return loop


@contextmanager
def in_background() -> Iterator[Background]:
    background = Background(_shared_loop())
    try:
        yield background
    finally:
        background.close_services()
