"""Keep what a command prints, while it still reaches standard output."""

import asyncio
import os
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

MAX_BYTES = 16 << 20  # beyond this, only the end is kept
_READ_BYTES = 1 << 20  # no less than a pipe holds


@contextmanager
def teeing(kept: bytearray) -> Iterator[int]:
    """Give a descriptor for a command's standard output. What it writes there is printed, and added to `kept`.

    It does not wait for the pipe to close, since a process that the command left behind may hold it open.
    """
    reading, writing = os.pipe()
    os.set_blocking(reading, False)

    def copy() -> None:
        with suppress(BlockingIOError, BrokenPipeError):  # the second as under `| head`: the answer is still kept
            data = os.read(reading, _READ_BYTES)
            kept.extend(data)
            del kept[:-MAX_BYTES]
            while data:
                select.select([], [sys.stdout], [])  # it may have been left non-blocking
                data = data[os.write(sys.stdout.fileno(), data) :]

    loop = asyncio.get_running_loop()
    loop.add_reader(reading, copy)
    try:
        yield writing
        copy()
    finally:
        loop.remove_reader(reading)
        os.close(reading)
        os.close(writing)
