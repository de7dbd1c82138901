"""A step that a cancellation must wait for."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from rolltap.sandbox.uncancelled import finished

T = TypeVar("T")


async def shielded(step: Awaitable[T]) -> T:
    """Unlike `asyncio.shield`, the caller stays until the step is over, and is cancelled then."""
    result, cancelled = await finished(asyncio.ensure_future(step))
    if cancelled:
        raise asyncio.CancelledError
    return result
