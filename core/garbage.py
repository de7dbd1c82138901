"""Spend less time in Python's cycle collector."""

import atexit
import gc


def collect_less_often() -> None:
    """Call this as a process starts. It saves about 3 s of a command that imports torch and transformers.

    Those imports make millions of objects that are never garbage. By default the collector walks them again and again
    during the imports, and then at exit. A gateway's calls also make many short-lived objects, and few cycles.
    """
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
