"""Steps that a cancellation must wait for, so that no process or container appears after its removal."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


async def finished(future: asyncio.Future[T]) -> tuple[T, bool]:
    """Wait for a future, even through a cancellation. Returns its result, and whether the caller was cancelled.

    If so, the caller must clean up and raise CancelledError itself.
    """
    cancelled = False
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            cancelled = True
    if cancelled and future.exception():
        raise asyncio.CancelledError from future.exception()
    return future.result(), cancelled


async def run_uncancellable(work: Callable[[], T]) -> T:
    """Run a function in a thread, and put off any cancellation until it has returned."""
    return await shielded(asyncio.get_running_loop().run_in_executor(None, work))


async def shielded(step: Awaitable[T]) -> T:
    """Await a step, and put off any cancellation until it is over. With `asyncio.shield`, the caller would leave."""
    result, cancelled = await finished(asyncio.ensure_future(step))
    if cancelled:
        raise asyncio.CancelledError
    return result
