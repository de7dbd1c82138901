"""Test a function against a reference on many inputs, by EvalPlus's rules.

It runs inside the sandbox, on the standard library alone. The reference and the expected values stay in the tests'
process, and the solution gets only the arguments.
"""

import cmath
import copy
import marshal
import math
import reprlib
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

Oracle = Literal["equal", "same_set", "is_match", "root", "pyramid_area", "digit_distance"]
"""What makes a result right."""

TimedCall = Callable[[Sequence[object], float, bool], tuple[object, float]]
"""Calls the solution with arguments and a limit on CPU seconds. Returns its result, or its digest, and the seconds."""

CALL_SECONDS = 1.0  # of CPU time, unless the reference is slow
REFERENCE_FACTOR = 4.0
GROUP_SECONDS = 60.0
LOAD_SECONDS = 10.0
FLOAT_TOLERANCE = 1e-6  # absolute, where the task gives none
RELATIVE_TOLERANCE = 1e-7
HUGE_TABLE = 2_000_000  # cells. One result of Mbpp/255 has 128 million, and fits in memory only once

_SPECIAL_NUMBERS = {"inf": math.inf, "nan": math.nan, "infj": cmath.infj, "nanj": cmath.nanj}


class BrokenReference(BaseException):
    """The task's own reference or inputs failed. Not an Exception, so that no solution can send one."""


def compare(
    solution: TimedCall,
    *,
    entry_point: str,
    reference: str,
    inputs: str,
    results: str | None,
    oracle: Oracle,
    tolerance: float,
) -> None:
    """Raise at the first input on which the solution is wrong or too slow."""
    try:
        scope: dict[str, Any] = {"__name__": "reference"}
        exec(compile(reference, "reference", "exec"), scope)
        function = scope[entry_point]
        cases = _evaluated(inputs)
        stored = _evaluated(results) if results else None
        if stored is not None and len(stored) != len(cases):
            raise ValueError(f"there are {len(cases)} inputs and {len(stored)} results")
    except Exception as error:
        raise BrokenReference(f"the reference solution or its inputs do not load: {error!r}") from error

    seconds_left = GROUP_SECONDS
    for index, arguments in enumerate(cases):
        expected, reference_seconds = _run_reference(function, entry_point, arguments)
        if stored is not None:
            expected = stored[index]
        elif oracle == "is_match":
            expected = expected is not None
        if not tolerance and _is_floats(expected):
            tolerance = FLOAT_TOLERANCE  # as in EvalPlus, it holds for the later inputs too
        by_digest = oracle == "equal" and _is_huge(expected)
        if by_digest:
            expected = digest(expected)

        limit = min(seconds_left, max(CALL_SECONDS, REFERENCE_FACTOR * reference_seconds))
        try:
            result, seconds = solution(arguments, limit, by_digest)
        except Exception as error:
            raise AssertionError(f"{_call(entry_point, arguments)} raised {type(error).__name__}: {error}") from None
        if not _is_right(result, expected, arguments, oracle, tolerance):
            call = _call(entry_point, arguments)
            raise AssertionError(f"{call} returned {_brief(result)}, and {_brief(expected)} is expected")
        seconds_left -= seconds
        if seconds_left <= 0:
            raise TimeoutError(f"the calls took over {GROUP_SECONDS:g} s of CPU time")


def digest(table: Any) -> str:
    """Hash a sequence's type and rows. A solution can give the right digest only if it has the right rows."""
    import hashlib  # it loads OpenSSL, which few jobs need

    hashed = hashlib.sha256(type(table).__name__.encode())
    for start in range(0, len(table), 1000):
        hashed.update(marshal.dumps(table[start : start + 1000], 2))  # later versions tell shared objects from copies
    return f"the digest {hashed.hexdigest()}"


def _evaluated(source: str) -> Any:
    """Evaluate the task's own list of values, whose integers may be longer than Python reads by default."""
    digits = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)
    try:
        return eval(source, dict(_SPECIAL_NUMBERS))
    finally:
        sys.set_int_max_str_digits(digits)


def _is_huge(value: object) -> bool:
    if not isinstance(value, list | tuple) or not value or not isinstance(value[0], list | tuple):
        return False
    return len(value) * len(value[0]) >= HUGE_TABLE


def _run_reference(function: Callable[..., object], name: str, arguments: Sequence[object]) -> tuple[object, float]:
    own_arguments = copy.deepcopy(arguments)
    start = time.process_time()
    try:
        result = function(*own_arguments)
    except Exception as error:
        raise BrokenReference(f"the reference solution's {_call(name, arguments)} raised {error!r}") from error
    return result, time.process_time() - start


def _is_right(result: Any, expected: Any, arguments: Sequence[Any], oracle: Oracle, tolerance: float) -> bool:
    try:
        if oracle == "same_set":
            return set(result) == set(expected)
        if oracle == "is_match":
            found = result if isinstance(result, bool) else result is not None
            return bool(found == expected)
        if oracle == "root":
            terms = (coefficient * math.pow(result, power) for power, coefficient in enumerate(arguments[0]))
            return bool(abs(sum(terms)) <= tolerance)
        if result == expected:
            return True
        if oracle == "pyramid_area" and abs(result - _area_by_vertical_height(*arguments)) <= tolerance:
            return True
        if oracle == "digit_distance" and result == _distance_of_padded_digits(*arguments):
            return True
        return tolerance > 0 and type(result) is type(expected) and _is_close(result, expected, tolerance)
    except (TypeError, ValueError, ArithmeticError):  # the result is not the kind of thing that the task asks for
        return False


def _is_floats(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, float) for item in value)
    return isinstance(value, float)


def _is_close(result: Any, expected: Any, tolerance: float) -> bool:
    if isinstance(expected, list | tuple):
        if not isinstance(result, list | tuple) or len(result) != len(expected):
            return False
        return all(_is_close(item, wanted, tolerance) for item, wanted in zip(result, expected, strict=True))
    if not all(isinstance(value, int | float | complex) for value in (result, expected)):
        return False
    if not cmath.isfinite(expected):
        return bool(result == expected)
    return bool(abs(result - expected) <= tolerance + RELATIVE_TOLERANCE * abs(expected))


def _area_by_vertical_height(edge: float, height: float) -> int:
    """Compute a square pyramid's surface. The reference of Mbpp/581 reads `height` as the slant, and both count."""
    return round(edge * edge + 2 * edge * math.hypot(edge / 2, height))


def _distance_of_padded_digits(first: int, second: int) -> int:
    """Sum the differences of digits, aligned on the right. The reference of Mbpp/558 aligns left, and both count."""
    distance = 0
    first, second = abs(first), abs(second)
    while first or second:
        distance += abs(first % 10 - second % 10)
        first, second = first // 10, second // 10
    return distance


def _call(name: str, arguments: Sequence[object]) -> str:
    return f"{name}({', '.join(map(_brief, arguments))})"


def _brief(value: object) -> str:
    try:
        return reprlib.repr(value)[:120]
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "a huge number"
