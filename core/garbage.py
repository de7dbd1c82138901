"""Spend less time in Python's cycle collector, and in the C library's allocator."""

import atexit
import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_THRESHOLD = 32 << 20  # a larger block is mapped apart, whatever is set


def collect_less_often() -> None:
    """Call this as a process starts. It saves about 3 s of a command that imports torch and transformers.

    Those imports make millions of objects that are never garbage. By default the collector walks them again and again
    during the imports, and then at exit. A gateway's calls also make many short-lived objects, and few cycles.
    """
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Have glibc keep freed memory for reuse, and give it back at the end.

    Each pass of an update on a CPU frees gigabytes. By default they return to the kernel, and the next pass takes a
    page fault for every 4 kB, which costs up to a third of its time.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_THRESHOLD)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_THRESHOLD)  # where glibc's own adjustment would have ended
        libc.malloc_trim(0)
