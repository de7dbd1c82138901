"""Know where in a trace folder an episode's or a history's rows lie, and keep up as the files change."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rolltap.core.disk import Listing
from rolltap.traces.store.journal import Entry, Scan, journals_among
from rolltap.traces.store.parquet import TABLES, Damaged, blaming, read_columns, reading, table_files
from rolltap.traces.store.tombstones import read_tombstones

Place = tuple[Path, Entry | int]
"""A journal's row, or a Parquet file's row group."""

COLUMNS = {"episode_id": tuple(TABLES), "history_hash": ("calls",)}  # what can be looked up, and in which tables

_HALF = 32
_LOW = (1 << _HALF) - 1


class Locator(Protocol):
    problems: dict[Path, str]  # files that were passed over, in whole or part, and why

    def find(self, column: str, values: Collection[str] | None) -> list[Place]:
        """List the places that may hold these values, or all places. A row that is being moved may be in two."""

    def tombstones(self) -> set[str]:
        """Give the ids of the episodes that are being deleted."""


class _JournalKeys:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._start()

    def _start(self) -> None:
        self.scan = Scan()
        self.entries: dict[str, dict[str, list[Entry]]] = {column: defaultdict(list) for column in COLUMNS}

    def catch_up(self) -> None:
        size = os.stat(self.path).st_size
        if size < self.scan.offset:  # a failed commit was rolled back
            self._start()
        if size > self.scan.offset:
            with blaming(self.path), open(self.path, "rb", buffering=1 << 16) as file:
                for entry in self.scan.advance(file):
                    self.entries["episode_id"][entry.episode_id].append(entry)
                    if entry.table == "calls":
                        self.entries["history_hash"][entry.history_hash].append(entry)


class _ParquetKeys:
    """One column of every file, as a sorted array: 8 bytes for each distinct value of each row group.

    The upper half of an item is the value's hash and the lower is the group's number, so a match is only likely.
    """

    def __init__(self, column: str, problems: dict[Path, str]) -> None:
        self._column = column
        self._problems = problems
        self._listed: dict[Path, set[str]] = {}
        self._files: dict[Path, dict[str, range]] = defaultdict(dict)  # by folder and name, its groups' numbers
        self._next = 0
        self.places: dict[int, Place] = {}
        self._items = np.empty(0, np.uint64)

    def catch_up(self, listing: Listing) -> None:
        """Index new files until a listing has no more: a file that vanished unread has left its rows in another."""
        while (names := listing.names()) is not self._listed.get(listing.path):
            files = self._files[listing.path]
            vanished = files.keys() - names
            self._forget([number for name in vanished for number in files.pop(name)])
            added = []
            try:
                for name in table_files(listing.path, names - files.keys(), self._problems):
                    groups = self._read(listing.path / name)
                    files[name] = range(self._next, self._next + len(groups))
                    self._next += len(groups)
                    for group, number in enumerate(files[name]):
                        self.places[number] = listing.path / name, group
                        added.append(groups[group] | np.uint64(number))
                self._listed[listing.path] = names
            except FileNotFoundError:
                pass
            finally:
                if added:
                    self._items = np.concatenate([self._items, *added])
                    self._items.sort(kind="stable")  # takes linear time over the part that is in order

    def find(self, values: Collection[str]) -> list[Place]:
        hashes = _hashes(values)
        starts = self._items.searchsorted(hashes).tolist()
        ends = self._items.searchsorted(hashes | np.uint64(_LOW), side="right").tolist()
        numbers: set[int] = set()
        for start, end in zip(starts, ends, strict=True):
            if start < end:
                numbers.update(item & _LOW for item in self._items[start:end].tolist())
        return [self.places[number] for number in sorted(numbers)]

    def _read(self, path: Path) -> list[NDArray[np.uint64]]:
        try:
            with reading(path) as file:
                columns = (read_columns(file, group, [self._column])[0] for group in range(file.num_row_groups))
                return [_hashes(set(values)) for values in columns]
        except Damaged as damage:
            self._problems[path] = str(damage)
            return []

    def _forget(self, numbers: list[int]) -> None:
        if numbers:
            lower_halves = self._items.astype(np.uint32)
            self._items = self._items[~np.isin(lower_halves, np.array(numbers, np.uint32))]
            for number in numbers:
                del self.places[number]


def _hashes(values: Collection[str]) -> NDArray[np.uint64]:
    return np.array([(hash(value) & _LOW) << _HALF for value in values], np.uint64)


class Index:
    """The `Locator` that a reader uses by default. It reads a column's Parquet keys at the first lookup."""

    def __init__(self, folder: Path) -> None:
        self.problems: dict[Path, str] = {}
        self._listings = {name: Listing(folder / name) for name in ("journal", *TABLES)}
        self._journals: dict[str, _JournalKeys] = {}
        self._parquet = {column: _ParquetKeys(column, self.problems) for column in COLUMNS}

    def find(self, column: str, values: Collection[str] | None) -> list[Place]:
        """List the places of these values. Rows move only from journals to tables, so it reads journals first."""
        places: list[Place] = []
        for journal in self._live_journals():
            entries = journal.entries[column]
            keys = entries if values is None else (value for value in values if value in entries)
            places += [(journal.path, entry) for key in keys for entry in entries[key]]
        parquet = self._parquet[column]
        for table in COLUMNS[column]:
            parquet.catch_up(self._listings[table])
        groups = parquet.places.values() if values is None else parquet.find(values)
        return [*groups, *places]

    def tombstones(self) -> set[str]:
        listing = self._listings["journal"]
        return read_tombstones(listing.path, listing.names(), self.problems)

    def _live_journals(self) -> Iterator[_JournalKeys]:
        listing = self._listings["journal"]
        names = listing.names()
        for name in self._journals.keys() - names:
            del self._journals[name]
        for name in journals_among(listing.path, names, self.problems):
            if name not in self._journals:
                self._journals[name] = _JournalKeys(listing.path / name)
            journal = self._journals[name]
            try:
                journal.catch_up()
            except FileNotFoundError:
                continue
            except Damaged as damage:
                self.problems[journal.path] = str(damage)
            if journal.scan.problem:
                self.problems[journal.path] = journal.scan.problem
            yield journal
