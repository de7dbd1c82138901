"""Read task rows from Python: a list, a generator, a `datasets.Dataset` or `DatasetDict`, or a pandas DataFrame."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.base import Split, Task
from rolltap.harness.tasks.readers.names import split_named
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.harness.tasks.splits import split_tasks

Rows = Iterable[Mapping[str, Any]] | Mapping[str, Iterable[Mapping[str, Any]]]
"""Rows, or rows by the name of their split."""

MAX_STREAMED_ROWS = 100_000


class Record(NamedTuple):
    place: str
    data: dict[str, Any]
    split: Split | None = None  # where its data set puts it


def split_of_part(name: str) -> Split | None:
    """Give the split for a part of a data set. Its training rows get none, as they also fill the splits it lacks."""
    split = split_named(name)
    return None if split == "train" else split


def records_of(rows: Rows, name: str = "tasks") -> Iterator[Record]:
    """Yield each row with its place, such as `tasks[17]`."""
    if not isinstance(rows, Mapping):
        yield from _records(rows, name, split=None)
        return
    for key in rows:
        if not split_named(key):
            raise RolltapError(
                f"{name}: {key!r} is not the name of a split. Give a list of rows, or rows by split under the names "
                "train, validation and test."
            )
    for key, part in rows.items():
        yield from _records(part, f"{name}[{key!r}]", split_of_part(key))


def _records(rows: Any, name: str, split: Split | None) -> Iterator[Record]:
    if isinstance(rows, str | bytes | os.PathLike):
        raise RolltapError(f"{name}: expected rows, found {rows!r:.80}. A file or a data set is named in tasks.source.")
    if hasattr(rows, "iterrows"):  # a pandas DataFrame iterates over its column names, and has NaN for no value
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    try:
        iterator = iter(rows)
    except TypeError:
        raise RolltapError(f"{name}: expected an iterable of rows, found {type(rows).__name__}") from None
    for index, row in enumerate(iterator):
        place = f"{name}[{index}]"
        if not isinstance(row, Mapping):
            raise RolltapError(f"{place}: a row is a dict of columns, but this is {type(row).__name__}: {row!r:.80}")
        yield Record(place, dict(row), split)


def may_be_endless(rows: Rows) -> bool:
    if isinstance(rows, Mapping):
        return not all(isinstance(part, Sized) for part in rows.values())
    return not isinstance(rows, Sized)


def take_enough(stream: Iterable[Task], settings: TaskSettings) -> list[Task]:
    """Read tasks until the stream ends or fills the caps of the splits. Raises if it seems endless and does neither."""
    capped = (settings.train or 0) + (settings.validation or 0) + (settings.heldout or 0)
    limit = max(MAX_STREAMED_ROWS, 20 * capped)
    tasks: list[Task] = []
    next_check = max(1, capped)
    for task in stream:
        tasks.append(task)
        if len(tasks) >= next_check:
            if _fill_caps(tasks, settings):
                break
            next_check *= 2
        if len(tasks) > limit:
            raise RolltapError(
                f"tasks: there is no end after {limit:,} rows. Set tasks.train, tasks.validation and tasks.heldout "
                "to numbers that its distinct rows can fill, or pass a list."
            )
    return tasks


def _fill_caps(tasks: list[Task], settings: TaskSettings) -> bool:
    if settings.train is None or settings.heldout is None:
        return False
    if settings.validation is None and any(task.split for task in tasks):
        return False  # rows that name validation may be still to come
    splits = split_tasks(tasks)
    return (
        len(splits["train"]) >= settings.train
        and len(splits["validation"]) >= (settings.validation or 0)
        and len(splits["heldout"]) >= settings.heldout
    )
