"""Steps that a cancellation must wait for, so that no process or container appears after its removal."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


async def finished(future: asyncio.Future[T]) -> tuple[T, bool]:
    """Its result, and whether the caller was cancelled meanwhile: then it must clean up and raise that itself."""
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
    """In a thread."""
    result, cancelled = await finished(asyncio.get_running_loop().run_in_executor(None, work))
    if cancelled:
        raise asyncio.CancelledError
    return result


async def shielded(step: Awaitable[T]) -> T:
    """Unlike `asyncio.shield`, the caller stays until the step is over, and is cancelled then."""
    result, cancelled = await finished(asyncio.ensure_future(step))
    if cancelled:
        raise asyncio.CancelledError
    return result
