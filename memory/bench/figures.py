"""Rates and paired differences, with 95% intervals."""

from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct

from rolltap.traces.statistics import gain_interval, rate_interval


class Figure(Struct, frozen=True):
    value: float
    low: float
    high: float
    n: int
    signed: bool = False

    def __str__(self) -> str:
        shape = "+.1f" if self.signed else ".1f"
        value, low, high = (format(100 * part, shape) for part in (self.value, self.low, self.high))
        return f"{value}{'' if self.signed else '%'} ({low} to {high})"


Table = dict[str, dict[str, object]]  # by row, then by column
Tables = dict[str, Table]  # by title


def rate(outcomes: Sequence[bool]) -> Figure | None:
    interval = rate_interval(list(map(float, outcomes)))
    return interval and Figure(fmean(outcomes), *interval, len(outcomes))


def gain(ours: Sequence[bool], theirs: Sequence[bool]) -> Figure | None:
    gains = [float(one - other) for one, other in zip(ours, theirs, strict=True)]
    interval = gain_interval(gains)
    return interval and Figure(fmean(gains), *interval, len(gains), signed=True)
