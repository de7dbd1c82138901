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
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

EQUAL, DIFFERENT, UNREADABLE = 10, 11, 12
MEMORY_BYTES = 256 << 20  # beyond what the imports took


def _parsed(formula: str) -> Any:
    """Parse a formula, or return None. As LaTeX alone: the library's reader of plain expressions calls `eval`."""
    from math_verify import LatexExtractionConfig, parse  # type: ignore[import-untyped]

    reader = LatexExtractionConfig(boxed_match_priority=0)
    keep_units = replace(reader.normalization_config, units=False)  # or it would read 2ab and 2t as 2
    reader = replace(reader, normalization_config=keep_units)
    found = parse(f"\\boxed{{{formula}}}", [reader], "no_fallback", "first_match", parsing_timeout=0)
    return found[0] if found else None


def _leading_zeros(expression: Any) -> int:
    """Count the zeros after the point in the smallest number that an expression holds."""
    import sympy  # type: ignore[import-untyped]

    zeros = 0
    for part in sympy.preorder_traversal(sympy.sympify(expression, strict=True)):
        if isinstance(part, sympy.Expr) and part.is_number:
            size = abs(part.evalf())
            if size.is_Float and 0 < size < 1:
                zeros = max(zeros, int(-sympy.log(size) / math.log(10)))
    return zeros


def _equal(gold: Any, answer: Any, digits: int) -> bool:
    """Ask math-verify, with its tolerances scaled: they are absolute, so all tiny numbers would be equal."""
    from math_verify import verify

    if answer is None:
        return False
    zeros = max(_leading_zeros(gold), _leading_zeros(answer))
    return bool(verify(gold, answer, float_rounding=digits + zeros, numeric_precision=30 + zeros, timeout_seconds=0))


def _compare(expected: str, answers: list[str], digits: int) -> int:
    """Several answers must each be the expected one, or together be its members."""
    gold = _parsed(expected)
    if gold is None:
        return UNREADABLE
    if answers and all(_equal(gold, _parsed(answer), digits) for answer in answers):
        return EQUAL
    has_members = getattr(gold, "is_FiniteSet", False) or type(gold).__name__ == "Tuple"
    if has_members and len(answers) > 1 and _equal(gold, _parsed(", ".join(answers)), digits):
        return EQUAL
    return DIFFERENT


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
        _compare(formula, [f"{formula} + 1"], digits=6)

    @lru_cache(maxsize=4096)
    def readable(expected: str, digits: int, seconds: float) -> bool:
        return _forked(channel, max(seconds, 5), partial(_compare, expected, [expected], digits)) == EQUAL

    for line in channel.makefile("rb"):
        expected, answers, digits, seconds = json.loads(line)
        if not readable(expected, digits, seconds):
            channel.sendall(b"unreadable\n")
            continue
        channel.sendall(b"began\n")
        status = _forked(channel, seconds, partial(_compare, expected, answers, digits))
        channel.sendall({EQUAL: b"equal\n", DIFFERENT: b"different\n"}.get(status, b"exceeded\n"))


if __name__ == "__main__":
    main()
