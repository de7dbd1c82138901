"""pass@k, and 95% intervals. Pure functions.

An interval takes one value for each task, since a task's episodes are not independent of one another.
"""

import math
from collections.abc import Sequence
from statistics import fmean, pvariance, stdev

Z = 1.96

Interval = tuple[float, float]

_STUDENT = (12.706, 4.303, 3.182, 2.776, 2.571)  # by degrees of freedom, where the series in `_student` is poor


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a pass. It is unbiased for k fresh ones."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def wilson(hits: float, n: float) -> list[float] | None:
    if not n:
        return None
    middle, spread = hits + Z * Z / 2, Z * math.sqrt(hits * (n - hits) / n + Z * Z / 4)
    return [max(0.0, (middle - spread) / (n + Z * Z)), min(1.0, (middle + spread) / (n + Z * Z))]


def rate_interval(rates: Sequence[float]) -> Interval | None:
    """For values from 0 to 1. It is Wilson's if all are 0 or 1, and narrows by as much as they vary less than those.

    Two imagined tasks at each end keep a few that happen to agree from passing for certainty.
    """
    if not rates:
        return None
    padded = [*rates, 0.0, 0.0, 1.0, 1.0]
    effective = len(rates) * fmean(padded) * (1 - fmean(padded)) / pvariance(padded)
    low, high = wilson((mean := fmean(rates)) * effective, effective) or (0.0, 1.0)
    return min(low, mean), max(high, mean)  # at 0 and 1, rounding could leave the mean outside


def gain_interval(gains: Sequence[float]) -> Interval | None:
    """For differences of two rates on the same tasks. With one imagined win and one loss, it is Bonett and Price's."""
    if not gains:
        return None
    padded = [*gains, -1.0, 1.0]
    margin = Z * math.sqrt(pvariance(padded) / len(padded))
    return max(-1.0, fmean(padded) - margin), min(1.0, fmean(padded) + margin)


def mean_interval(values: Sequence[float]) -> Interval | None:
    """Student's, for values with no known bounds. Unless two of them differ, nothing is known of their spread."""
    if len(set(values)) < 2:
        return None
    margin = _student(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - margin, fmean(values) + margin


def _student(freedom: int) -> float:
    if freedom <= len(_STUDENT):
        return _STUDENT[freedom - 1]
    terms = Z, (Z**3 + Z) / 4, (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96, (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / 384
    return math.fsum(term / freedom**power for power, term in enumerate(terms))
