"""Compares formulas with math-verify. It runs as a script in a sandbox, and imports nothing of rolltap.

It imports sympy once, and forks for each comparison, so that none can hang it or leave a trace in the next.
"""

import json
import logging
import math
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

EQUAL, DIFFERENT, UNREADABLE = 10, 11, 12
MEMORY_BYTES = 256 << 20  # beyond what the imports took


def _parsed(formula: str) -> Any:
    """As LaTeX alone: the library's reader of plain expressions calls `eval`."""
    from math_verify import LatexExtractionConfig, parse  # type: ignore[import-untyped]

    reader = [LatexExtractionConfig(boxed_match_priority=0)]
    return parse(f"\\boxed{{{formula}}}", reader, "no_fallback", "first_match", parsing_timeout=0)


def _compare(expected: str, answers: list[str]) -> int:
    """Several answers must each be the expected one, or together be its members."""
    from math_verify import verify

    if not (gold := _parsed(expected)):
        return UNREADABLE

    def equal(answer: str) -> bool:
        return bool(verify(gold, _parsed(answer), timeout_seconds=0))

    several = len(answers) > 1 and (getattr(gold[0], "is_FiniteSet", False) or gold[0].func.__name__ == "Tuple")
    return EQUAL if (answers and all(map(equal, answers))) or (several and equal(", ".join(answers))) else DIFFERENT


def _forked(channel: socket.socket, seconds: float, work: Callable[[], int]) -> int:
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        os.close(channel.fileno())
        os.closerange(0, 3)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.setitimer(signal.ITIMER_PROF, seconds)  # processor time, so that a busy machine fails no answer
        signal.alarm(math.ceil(10 * seconds))
        with open("/proc/self/statm") as status:
            limit = int(status.read().split()[0]) * resource.getpagesize() + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        os._exit(work())
    finally:
        os._exit(1)


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    logging.disable()  # its own timeouts are off, and it would say so
    for formula in r"\frac{1}{2}", r"2\sqrt{3} + x^2", r"(1, 2.5]":  # the parser is slow until it has seen some
        _compare(formula, [f"{formula} + 1"])

    @lru_cache(maxsize=4096)
    def readable(expected: str, seconds: float) -> bool:
        return _forked(channel, max(seconds, 5), partial(_compare, expected, [expected])) == EQUAL

    for line in channel.makefile("rb"):
        expected, answers, seconds = json.loads(line)
        if not readable(expected, seconds):
            channel.sendall(b"unreadable\n")
            continue
        channel.sendall(b"began\n")
        status = _forked(channel, seconds, partial(_compare, expected, answers))
        channel.sendall({EQUAL: b"equal\n", DIFFERENT: b"different\n"}.get(status, b"exceeded\n"))


if __name__ == "__main__":
    main()
