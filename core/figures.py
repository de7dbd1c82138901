"""Means and paired differences with their 95% intervals, and tables of them. Each value must be of a different task."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Literal

from msgspec import Struct

from rolltap.core.statistics import gain_interval, mean_interval, rate_interval, unanimous_interval
from rolltap.core.terminal import grid

Values = Mapping[str, float]  # by task
Table = dict[str, dict[str, object]]  # by row, then by column
Tables = dict[str, Table]  # by title


class Figure(Struct, frozen=True):
    """A mean over n tasks, with its interval."""

    value: float
    low: float
    high: float
    n: int
    signed: bool = False  # it is a difference
    share: bool = True  # of values from 0 to 1, so it is shown in percent

    @property
    def sign(self) -> Literal[-1, 0, 1]:
        """0 unless the whole interval lies on one side."""
        if self.low > 0:
            return 1
        return -1 if self.high < 0 else 0

    def __str__(self) -> str:
        unit = "%" if self.share and not self.signed else ""
        return f"{self._shown(self.value)}{unit} ({self._shown(self.low)} to {self._shown(self.high)})"

    def _shown(self, number: float) -> str:
        sign = "+" if self.signed else ""
        return f"{100 * number:{sign}.1f}" if self.share else f"{number:{sign}.3f}"


def rate(values: Sequence[float]) -> Figure | None:
    """Estimate the mean: a success rate, if the values lie from 0 to 1."""
    if not _are_shares(values):
        return _unbounded(values, signed=False)
    interval = rate_interval(list(map(float, values)))
    return interval and Figure(fmean(values), *interval, n=len(values))


def gain(ours: Sequence[float], theirs: Sequence[float]) -> Figure | None:
    """Estimate the mean of `ours` minus `theirs`, which are of the same tasks in the same order."""
    gains = [float(one - other) for one, other in zip(ours, theirs, strict=True)]
    return difference(gains) if _are_shares([*ours, *theirs]) else _unbounded(gains, signed=True)


def difference(gains: Sequence[float]) -> Figure | None:
    """Estimate the mean of differences of shares, or of differences of those."""
    interval = gain_interval(gains)
    return interval and Figure(fmean(gains), *interval, n=len(gains), signed=True)


def paired(ours: Values, theirs: Values) -> Figure | None:
    """Estimate the gain over the tasks that both sides have a value for."""
    both = [task for task in ours if task in theirs]
    return gain([ours[task] for task in both], [theirs[task] for task in both])


def change_in_gain(new: tuple[Values, Values], old: tuple[Values, Values]) -> Figure | None:
    """Estimate a difference of differences. Each pair is one side and the side that it gains over."""
    changes = list(less(less(*new), less(*old)).values())
    values = [value for side in (*new, *old) for value in side.values()]
    return difference(changes) if _are_shares(values) else _unbounded(changes, signed=True)


def less(ours: Values, theirs: Values) -> dict[str, float]:
    """Subtract task by task, where both sides have a value."""
    return {task: value - theirs[task] for task, value in ours.items() if task in theirs}


def table_lines(tables: Tables) -> Iterator[str]:
    for title, table in tables.items():
        columns = list(dict.fromkeys(column for row in table.values() for column in row))
        rows = []
        for name, row in table.items():
            cells = ["-" if row.get(column) is None else row[column] for column in columns]
            rows.append([name, *cells])
        yield ""
        yield title
        yield from grid(["", *columns], rows)


def _are_shares(values: Sequence[float]) -> bool:
    return all(0 <= value <= 1 for value in values)


def _unbounded(values: Sequence[float], signed: bool) -> Figure | None:
    if len(values) < 2:
        return None
    interval = mean_interval(values) or unanimous_interval(values[0], len(values))
    return Figure(fmean(values), *interval, n=len(values), signed=signed, share=False)
