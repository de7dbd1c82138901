"""Means and paired differences with 95% intervals, and tables of them. Each value must be of a task of its own."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Literal

from msgspec import Struct

from rolltap.core.statistics import gain_interval, mean_interval, rate_interval
from rolltap.core.terminal import grid

Values = Mapping[str, float]  # by task
Table = dict[str, dict[str, object]]  # by row, then by column
Tables = dict[str, Table]  # by title


class Figure(Struct, frozen=True):
    value: float
    low: float
    high: float
    n: int
    signed: bool = False
    share: bool = True  # of values from 0 to 1, so it is shown in percent

    @property
    def sign(self) -> Literal[-1, 0, 1]:
        """0 unless the whole interval lies on one side."""
        return 1 if self.low > 0 else -1 if self.high < 0 else 0

    def __str__(self) -> str:
        shape, scale = "+" * self.signed + (".1f" if self.share else ".3f"), 100 if self.share else 1
        value, low, high = (format(scale * part, shape) for part in (self.value, self.low, self.high))
        return f"{value}{'%' * (self.share and not self.signed)} ({low} to {high})"


def rate(values: Sequence[float]) -> Figure | None:
    if not _are_shares(values):
        return _unbounded(values, signed=False)
    interval = rate_interval(list(map(float, values)))
    return interval and Figure(fmean(values), *interval, len(values))


def gain(ours: Sequence[float], theirs: Sequence[float]) -> Figure | None:
    gains = [float(one - other) for one, other in zip(ours, theirs, strict=True)]
    return difference(gains) if _are_shares([*ours, *theirs]) else _unbounded(gains, signed=True)


def difference(gains: Sequence[float]) -> Figure | None:
    """Of shares, or of their differences."""
    bound = max([1.0, *map(abs, gains)])
    interval = gain_interval([value / bound for value in gains])
    return interval and Figure(fmean(gains), bound * interval[0], bound * interval[1], len(gains), signed=True)


def paired(ours: Values, theirs: Values) -> Figure | None:
    """Over the tasks that both have a value for."""
    both = [task for task in ours if task in theirs]
    return gain([ours[task] for task in both], [theirs[task] for task in both])


def change_in_gain(new: tuple[Values, Values], old: tuple[Values, Values]) -> Figure | None:
    """Each pair is one side and the side that it gains over."""
    changes = list(less(less(*new), less(*old)).values())
    shares = _are_shares([value for side in (*new, *old) for value in side.values()])
    return difference(changes) if shares else _unbounded(changes, signed=True)


def less(ours: Values, theirs: Values) -> dict[str, float]:
    return {task: value - theirs[task] for task, value in ours.items() if task in theirs}


def table_lines(tables: Tables) -> Iterator[str]:
    for title, table in tables.items():
        columns = list(dict.fromkeys(column for row in table.values() for column in row))
        rows = ([name, *("-" if row.get(key) is None else row[key] for key in columns)] for name, row in table.items())
        yield from ("", title, *grid(["", *columns], rows))


def _are_shares(values: Sequence[float]) -> bool:
    return all(0 <= value <= 1 for value in values)


def _unbounded(values: Sequence[float], signed: bool) -> Figure | None:
    if len(values) < 2:
        return None
    size, agreeing = abs(values[0]), gain_interval([1.0] * len(values))
    assert agreeing
    alike = (
        values[0] - (1 - agreeing[0]) * size,
        values[0] + (1 - agreeing[0]) * size,
    )  # as sure as so many wins make it
    return Figure(fmean(values), *(mean_interval(values) or alike), len(values), signed, share=False)
