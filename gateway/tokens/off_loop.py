"""Encode long texts in a thread, so that no other call waits for them. Both tokenizers release the GIL."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from rolltap.traces.types import Message

LONG_TEXT = 64_000  # characters

# Not the loop's own pool, which loads episodes and must not fill up with these.
_THREADS = ThreadPoolExecutor(16, "encode")


def characters_in(messages: Iterable[Message]) -> int:
    count = 0
    for message in messages:
        count += len(message.content) + len(message.reasoning)
        count += sum(len(call.arguments) for call in message.tool_calls)
    return count


async def encoded(encode: Callable[[], list[int]], characters: int) -> list[int]:
    """Call `encode`, which reads about that many characters. A short text is not worth a thread."""
    if characters < LONG_TEXT:
        return encode()
    return await asyncio.get_running_loop().run_in_executor(_THREADS, encode)
