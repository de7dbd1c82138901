"""A few columns of every row of a trace folder, in memory, and from them `summary`: one row for each episode.

A file never changes, so it is read once, and only the episodes in new or vanished files are summed up again. Nothing is
written to the folder.
"""

import os
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rolltap.core.disk import Listing
from rolltap.traces.query.columns import JournalTail, file_columns, with_numbers, with_places
from rolltap.traces.query.database import Database
from rolltap.traces.query.summary import NARROW, outcomes, summary, work
from rolltap.traces.store.index import Place
from rolltap.traces.store.journal import journals_among
from rolltap.traces.store.parquet import TABLES, schema, table_files
from rolltap.traces.store.tombstones import read_tombstones

FILES_AT_ONCE = 32
THREADS = min(8, os.cpu_count() or 1)

_SUMS = {"outcomes": outcomes, "work": work, "summed": summary}


def readers() -> ThreadPoolExecutor:
    """Its threads give way to other programs, such as the browser that is drawing what has been read so far."""
    return ThreadPoolExecutor(THREADS, initializer=os.nice, initargs=(10,))


class Catalog:
    """For one thread at a time. It is a `Locator` by episode id."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.problems: dict[Path, str] = {}
        self.database = database = Database()
        self.has_calls = False  # until then, `summary` counts none
        self._listings = {name: Listing(folder / name) for name in ("journal", *TABLES)}
        self._listed: dict[str, set[str]] = {}
        self._numbers = count()
        self._files: dict[str, dict[str, int]] = {table: {} for table in TABLES}  # each with its number
        self._journals: dict[str, tuple[int, JournalTail]] = {}
        self._holders: dict[int, Path | JournalTail] = {}
        self._tombstones: set[str] = set()
        self._damaged: dict[Path, object] = {}  # as each was when it was read
        self._stale = dict.fromkeys(_SUMS, False)
        self._summed: set[str] = set()
        for table in TABLES:
            empty = pa.Table.from_batches([], schema(table))
            with database.holding("arriving", with_numbers(with_places(empty, [], []), "holder", [])):
                database.run(f"CREATE TABLE {table} AS {_narrowed(table)}")
        for name, query in _SUMS.items():
            database.run(f"CREATE TABLE {name} AS {query('false')}; CREATE TABLE stale_{name} (episode_id VARCHAR)")
        database.run("CREATE TABLE doomed (episode_id VARCHAR)")
        self._show(f"({summary('true')})")  # a first look need not wait for the table

    def refresh(self, seconds: float | None = None) -> float:
        """Bring `summary` up to date. The files of `calls` get about so long; the result is the share that is left."""
        left = self._read(None if seconds is None else time.monotonic() + seconds)
        self._sum_up("outcomes")
        if not left:
            self._sum_up("work")
            self._sum_up("summed")
            if not self.has_calls:
                self._show("summed")
                self.has_calls = True
        return left

    def find(self, column: str, values: Collection[str] | None) -> list[Place]:
        assert column == "episode_id" and values is not None
        self._read(None)
        parts = " UNION ALL ".join(f"SELECT holder, part, episode_id FROM {table}" for table in TABLES)
        query = f"SELECT DISTINCT holder, part FROM ({parts}) WHERE episode_id IN (SELECT unnest(?::VARCHAR[]))"
        found = ((self._holders[holder], part) for holder, part in sorted(self.database.rows(query, list(values))))
        return [(at, part) if isinstance(at, Path) else (at.path, at.entries[part]) for at, part in found]

    def holders(self, table: str) -> dict[int, Path | JournalTail]:
        """The files and journals that may have rows of it, by numbers that are never used again."""
        numbers = [*self._files[table].values(), *(number for number, _ in self._journals.values())]
        return {number: self._holders[number] for number in numbers}

    def tombstones(self) -> set[str]:
        listing = self._listings["journal"]
        return read_tombstones(listing.path, listing.names(), self.problems)

    def _show(self, rows: str) -> None:
        self.database.run(f"CREATE OR REPLACE VIEW summary AS FROM {rows} ANTI JOIN doomed USING (episode_id)")

    def _read(self, deadline: float | None) -> float:
        """Rows move only from journals to tables, so the journals come first."""
        self._forget_mended()
        self._read_journals()
        for table in reversed(TABLES):
            if left := self._read_table(table, deadline if table == "calls" else None):
                break
        if (tombstones := self.tombstones()) != self._tombstones:
            self._tombstones = tombstones
            self.database.run(
                "CREATE OR REPLACE TABLE doomed AS SELECT unnest(?::VARCHAR[]) AS episode_id", [*tombstones]
            )
        for path in [path for path in self.problems if not os.path.lexists(path)]:
            del self.problems[path]
        return left

    def _forget_mended(self) -> None:
        """A damaged file is the one kind that changes: it may be being copied, or be put back from a backup."""
        for path in [path for path, state in self._damaged.items() if _state(path) != state]:
            del self._damaged[path]
            self.problems.pop(path, None)
            self._listed.pop(table := path.parent.name, None)
            self._forget([table], [self._files[table].pop(path.name)] if path.name in self._files[table] else [])

    def _read_journals(self) -> None:
        listing = self._listings["journal"]
        names = journals_among(listing.path, listing.names(), self.problems)
        for name in {*names, *self._journals}:
            try:
                if name in self._journals and self._journals[name][1].has_shrunk():
                    self._forget(TABLES, [self._journals.pop(name)[0]])
                if name not in self._journals:
                    self._journals[name] = number, tail = next(self._numbers), JournalTail(listing.path / name)
                    self._holders[number] = tail
                number, tail = self._journals[name]
                for table, data in tail.new_rows(self.problems).items():
                    self._add(table, [(number, data)])
            except FileNotFoundError:
                self._forget(TABLES, [self._journals.pop(name)[0]])

    def _read_table(self, table: str, deadline: float | None) -> float:
        """Goes on until a listing holds nothing new: a file that vanished unread has left its rows in another."""
        listing, files = self._listings[table], self._files[table]
        while (names := listing.names()) is not self._listed.get(table):
            self._forget([table], [files.pop(name) for name in files.keys() - names])
            new = table_files(listing.path, names - files.keys(), self.problems)
            for start in range(0, len(new), FILES_AT_ONCE):
                if deadline is not None and time.monotonic() > deadline:
                    return (len(new) - start) / len(names)
                self._add(table, list(self._pieces(table, new[start : start + FILES_AT_ONCE])))
            self._listed[table] = names
        return 0

    def _pieces(self, table: str, names: list[str]) -> Iterator[tuple[int, Any]]:
        def read(name: str) -> list[Any] | None:
            try:
                return file_columns(
                    self.folder / table / name, ["episode_id", *NARROW[table].read.split()], self.problems
                )
            except FileNotFoundError:
                return None

        with readers() as pool:
            states = [_state(self.folder / table / name) for name in names]
            results = list(pool.map(read, names))
        paths = zip((self.folder / table / name for name in names), states, strict=True)
        self._damaged |= {path: state for path, state in paths if path in self.problems}
        for name, pieces in zip(names, results, strict=True):
            if pieces is not None:
                self._files[table][name] = number = next(self._numbers)
                self._holders[number] = self.folder / table / name
                yield from ((number, piece) for piece in pieces)

    def _add(self, table: str, pieces: list[tuple[int, Any]]) -> None:
        if pieces:
            data = pa.concat_tables(with_numbers(rows, "holder", np.full(len(rows), at)) for at, rows in pieces)
            with self.database.holding("arriving", data):
                self.database.run(f"INSERT INTO {table} {_narrowed(table)}")
                self._note(table, "arriving")

    def _forget(self, tables: Collection[str], numbers: list[int]) -> None:
        for table in tables if numbers else ():
            rows = f"{table} WHERE holder IN ({', '.join(map(str, numbers))})"
            self._note(table, rows)
            self.database.run(f"DELETE FROM {rows}")
        for number in numbers:
            del self._holders[number]

    def _note(self, table: str, rows: str) -> None:
        for name in ("work" if table == "calls" else "outcomes", "summed"):
            self._stale[name] = True
            if name in self._summed:
                self.database.run(f"INSERT INTO stale_{name} SELECT DISTINCT episode_id FROM {rows}")

    def _sum_up(self, name: str) -> None:
        if self._stale[name]:
            which = f"episode_id IN (SELECT episode_id FROM stale_{name})" if name in self._summed else "true"
            self.database.run(f"DELETE FROM {name} WHERE {which}; INSERT INTO {name} {_SUMS[name](which)}")
            self.database.run(f"TRUNCATE stale_{name}")
            self._stale[name] = False
            self._summed.add(name)


def _state(path: Path) -> object:
    try:
        return (status := path.stat()).st_size, status.st_ctime_ns
    except OSError:
        return None


def _narrowed(table: str) -> str:
    return f"SELECT holder, part, stored_bytes, episode_id, {NARROW[table].kept} FROM arriving"
