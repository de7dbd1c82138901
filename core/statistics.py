"""pass@k, and every 95% confidence interval that rolltap reports. Pure functions.

An interval takes one value for each task, since a task's episodes are not independent of one another.
"""

import math
from collections.abc import Sequence
from statistics import fmean, pvariance, stdev

Interval = tuple[float, float]

_Z = 1.96
_STUDENT = (12.706, 4.303, 3.182, 2.776, 2.571)  # by degrees of freedom, where the series in `_student` is poor


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """Estimate pass@k without bias: the chance that k of the samples, drawn without replacement, hold a pass."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def wilson(hits: float, n: float) -> Interval | None:
    """Return Wilson's interval for the success rate of n independent trials."""
    if not n:
        return None
    middle = hits + _Z * _Z / 2
    spread = _Z * math.sqrt(hits * (n - hits) / n + _Z * _Z / 4)
    scale = n + _Z * _Z
    return max(0.0, (middle - spread) / scale), min(1.0, (middle + spread) / scale)


def rate_interval(rates: Sequence[float]) -> Interval | None:
    """Return the interval for the mean of values from 0 to 1.

    It is Wilson's if all are 0 or 1, and narrows by as much as they vary less than those. Two imagined tasks at each
    end keep a few that happen to agree from passing for certainty.
    """
    if not rates:
        return None
    mean = fmean(rates)
    padded = [*rates, 0.0, 0.0, 1.0, 1.0]
    effective_n = len(rates) * fmean(padded) * (1 - fmean(padded)) / pvariance(padded)
    low, high = wilson(mean * effective_n, effective_n) or (0.0, 1.0)
    return min(low, mean), max(high, mean)  # at 0 and 1, rounding could leave the mean outside


def gain_interval(gains: Sequence[float]) -> Interval | None:
    """Return the interval for the mean of paired differences of rates, or of differences of those.

    With one imagined win and one loss, it is Bonett and Price's.
    """
    if not gains:
        return None
    bound = max(1.0, *map(abs, gains))  # a difference of differences may pass 1
    padded = [gain / bound for gain in gains] + [-1.0, 1.0]
    middle = fmean(padded)
    margin = _Z * math.sqrt(pvariance(padded) / len(padded))
    return bound * max(-1.0, middle - margin), bound * min(1.0, middle + margin)


def mean_interval(values: Sequence[float]) -> Interval | None:
    """Return Student's interval, for values with no known bounds. None unless two of them differ."""
    if len(set(values)) < 2:
        return None
    margin = _student(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - margin, fmean(values) + margin


def unanimous_interval(value: float, n: int) -> Interval:
    """Return an interval for n equal values, which show no spread. It is as sure as n wins in a row would make it."""
    sure_gain, _ = gain_interval([1.0] * n) or (0.0, 1.0)
    margin = (1 - sure_gain) * abs(value)
    return value - margin, value + margin


def _student(freedom: int) -> float:
    """Return the 97.5th percentile of Student's t, by its series in 1 / freedom."""
    if freedom <= len(_STUDENT):
        return _STUDENT[freedom - 1]
    terms = (
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return math.fsum(term / freedom**power for power, term in enumerate(terms))
