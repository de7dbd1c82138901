"""A few columns of every row of a trace folder, in memory, and from them `summary`: one row for each episode.

A file never changes, so it is read once, and only the episodes in new or vanished files are summed up again. A large
catalog is saved in the folder. The next one starts from that, and forgets each file that is not as it was.
"""

import logging
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from rolltap.core.disk import Listing
from rolltap.traces.query.columns import JournalTail, file_columns, with_numbers, with_places
from rolltap.traces.query.database import Database
from rolltap.traces.query.summary import NARROW, outcomes, summary, work
from rolltap.traces.store.index import Place
from rolltap.traces.store.journal import journals_among
from rolltap.traces.store.parquet import TABLES, schema, table_files
from rolltap.traces.store.saved_index import index_path, is_intact, save_index
from rolltap.traces.store.tombstones import read_tombstones

FILES_AT_ONCE = 32
THREADS = min(8, os.cpu_count() or 1)
WORTH_SAVING = 10_000  # rows of files that the saved index lacks
ANNOTATION_ROWS = 10  # what one annotation counts for

_SUMS = {"outcomes": outcomes, "work": work, "summed": summary}
_SAVED = ("holders", *TABLES, *_SUMS)

log = logging.getLogger(__name__)


def readers() -> ThreadPoolExecutor:
    """Make a pool of low-priority threads, which give way to the browser that is drawing what has been read so far."""
    return ThreadPoolExecutor(THREADS, initializer=os.nice, initargs=(10,))


class Catalog:
    """For one thread at a time. It is a `Locator` by episode id."""

    def __init__(self, folder: Path, use_index: bool = True) -> None:
        self.folder = folder
        self.problems: dict[Path, str] = {}
        self.database = _empty_database()
        self.has_calls = False  # until then, `summary` counts none
        self._listings = {name: Listing(folder / name) for name in ("journal", *TABLES)}
        self._listed: dict[str, set[str]] = {}
        self._numbers = count()
        self._files: dict[str, dict[str, int]] = {table: {} for table in TABLES}  # each with its number
        self._journals: dict[str, tuple[int, JournalTail]] = {}
        self._holders: dict[int, Path | JournalTail] = {}
        self._tombstones: set[str] = set()
        self._states: dict[int, str | None] = {}  # of each file, when it was read
        self._damaged: dict[Path, str | None] = {}  # likewise
        self._stale = dict.fromkeys(_SUMS, False)
        self._summed: set[str] = set()
        self._last_found: tuple[set[str], list[Place]] | None = None
        self._unsaved = 0
        self._index = index_path(folder, engine=duckdb.__version__) if use_index else None
        if self._index and is_intact(self._index):
            self._restore(self._index)
        self._show(f"({summary('true')})")  # a first look need not wait for the table

    def refresh(self, seconds: float | None = None) -> float:
        """Update `summary`, spending about `seconds` on the files of `calls`. Returns the share of them left."""
        with self._changing():
            left = self._read(None if seconds is None else time.monotonic() + seconds)
            self._sum_up("outcomes")
            if not left:
                self._sum_up("work")
                self._sum_up("summed")
                if not self.has_calls:
                    self._show("summed")
                    self.has_calls = True
        return left

    def save(self) -> None:
        """Save the index, if enough is new. It only saves time, so a folder that cannot take it is no error."""
        if not self._index or not self.has_calls or self._unsaved < WORTH_SAVING:
            return
        self._unsaved = 0
        try:
            self.refresh()
            self.database.own()
            paths = {
                number: holder if isinstance(holder, Path) else holder.path for number, holder in self._holders.items()
            }
            # A journal or a damaged file gets no state, so that the next catalog reads it again.
            states = [None if path in self.problems else self._states.get(number) for number, path in paths.items()]
            self.database.run("TRUNCATE holders")
            self.database.run(
                "INSERT INTO holders SELECT unnest(?::INTEGER[]), unnest(?::BLOB[]), unnest(?::VARCHAR[])",
                list(paths),
                [os.fsencode(path.relative_to(self.folder)) for path in paths.values()],
                states,
            )
            save_index(self._index, sources=paths.values(), write=partial(self.database.save, tables=_SAVED))
        except (OSError, UnicodeError, duckdb.Error) as error:
            log.debug("cannot save the index of %s: %s", self.folder, error)

    def find(self, column: str, values: Collection[str] | None) -> list[Place]:
        assert column == "episode_id" and values is not None
        with self._changing():
            self._read(None)
        # A reader asks twice, to see whether the rows moved while it read them.
        if not self._last_found or self._last_found[0] != set(values):
            self._last_found = set(values), self._places(values)
        return self._last_found[1]

    def holders(self, table: str) -> dict[int, Path | JournalTail]:
        """Give the files and journals that may hold a table's rows, by numbers that are never used again."""
        numbers = [*self._files[table].values(), *(number for number, _ in self._journals.values())]
        return {number: self._holders[number] for number in numbers}

    def tombstones(self) -> set[str]:
        listing = self._listings["journal"]
        return read_tombstones(listing.path, listing.names(), self.problems)

    def annotate(self, rows: Sequence[Mapping[str, str | None]]) -> None:
        """Set columns of `summary`, by `episode_id`. Each row has the same names."""
        if not rows:
            return
        with self._changing():
            self.database.own()
        names = list(rows[0])
        columns = ", ".join(f"unnest(?::VARCHAR[]) AS {name}" for name in names)
        settings = ", ".join(f"{name} = new.{name}" for name in names if name != "episode_id")
        self.database.run(
            f"UPDATE summed SET {settings} FROM (SELECT {columns}) AS new WHERE summed.episode_id = new.episode_id",
            *([row[name] for row in rows] for name in names),
        )
        self._unsaved += ANNOTATION_ROWS * len(rows)

    def _places(self, episode_ids: Collection[str]) -> list[Place]:
        parts = " UNION ALL ".join(f"SELECT holder, part, episode_id FROM {table}" for table in TABLES)
        query = f"SELECT DISTINCT holder, part FROM ({parts}) WHERE episode_id IN (SELECT unnest(?::VARCHAR[]))"
        places: list[Place] = []
        for number, part in sorted(self.database.rows(query, list(episode_ids))):
            holder = self._holders[number]
            if isinstance(holder, Path):
                places.append((holder, part))
            else:
                places.append((holder.path, holder.entries[part]))
        return places

    def _restore(self, index: Path) -> None:
        try:
            self.database.borrow(index, _SAVED)
        except (UnicodeError, duckdb.Error) as error:
            log.debug("cannot read %s: %s", index, error)
            self.database.close()
            self.database = _empty_database()
            return
        self._summed = set(_SUMS)
        changed = []
        for number, name, state in self.database.rows("FROM holders"):
            path = self.folder / os.fsdecode(name)
            self._holders[number] = path
            if state and state == _state(path):
                self._files[path.parent.name][path.name] = number
                self._states[number] = state
            else:
                changed.append(number)
        self._numbers = count(max(self._holders, default=0) + 1)
        self._forget(TABLES, changed)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Never save a catalog that an error or Ctrl-C may have left half changed."""
        try:
            yield
        except BaseException:
            self._index = None
            raise

    def _show(self, rows: str) -> None:
        self.database.run(f"CREATE OR REPLACE VIEW summary AS FROM {rows} ANTI JOIN tombstones USING (episode_id)")

    def _read(self, deadline: float | None) -> float:
        """Rows move only from journals to tables, so the journals come first."""
        self._forget_mended()
        self._read_journals()
        for table in reversed(TABLES):
            if left := self._read_table(table, deadline if table == "calls" else None):
                break
        tombstones = self.tombstones()
        if tombstones != self._tombstones:
            self._tombstones = tombstones
            self.database.run(
                "CREATE OR REPLACE TABLE tombstones AS SELECT unnest(?::VARCHAR[]) AS episode_id", [*tombstones]
            )
        for path in [path for path in self.problems if not os.path.lexists(path)]:
            del self.problems[path]
        return left

    def _forget_mended(self) -> None:
        """Forget damaged files that have changed, as by a copy in progress or a restore, so as to read them again."""
        for path in [path for path, state in self._damaged.items() if _state(path) != state]:
            del self._damaged[path]
            self.problems.pop(path, None)
            table = path.parent.name
            self._listed.pop(table, None)
            if path.name in self._files[table]:
                self._forget([table], [self._files[table].pop(path.name)])

    def _read_journals(self) -> None:
        listing = self._listings["journal"]
        names = journals_among(listing.path, listing.names(), self.problems)
        for name in {*names, *self._journals}:
            try:
                if name in self._journals and self._journals[name][1].has_shrunk():
                    self._forget(TABLES, [self._journals.pop(name)[0]])
                if name not in self._journals:
                    number = next(self._numbers)
                    tail = JournalTail(listing.path / name)
                    self._journals[name] = number, tail
                    self._holders[number] = tail
                number, tail = self._journals[name]
                for table, data in tail.new_rows(self.problems).items():
                    self._add(table, [(number, data)])
            except FileNotFoundError:
                self._forget(TABLES, [self._journals.pop(name)[0]])

    def _read_table(self, table: str, deadline: float | None) -> float:
        """Read new files until a listing has no more: a file that vanished unread has left its rows in another."""
        listing = self._listings[table]
        files = self._files[table]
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
        """Read and number a table's new files. Yields their rows, each piece with its file's number."""
        columns = ["episode_id", *NARROW[table].read.split()]

        def read(path: Path) -> list[Any] | None:
            try:
                return file_columns(path, columns, self.problems)
            except FileNotFoundError:
                return None

        paths = [self.folder / table / name for name in names]
        states = list(map(_state, paths))
        with readers() as pool:
            results = list(pool.map(read, paths))
        for path, state, pieces in zip(paths, states, results, strict=True):
            if path in self.problems:
                self._damaged[path] = state
            if pieces is not None:
                number = next(self._numbers)
                self._files[table][path.name] = number
                self._holders[number] = path
                self._states[number] = state
                self._unsaved += sum(map(len, pieces))
                yield from ((number, piece) for piece in pieces)

    def _add(self, table: str, pieces: list[tuple[int, Any]]) -> None:
        if pieces:
            self.database.own()
            data = pa.concat_tables(with_numbers(rows, "holder", np.full(len(rows), at)) for at, rows in pieces)
            with self.database.holding("arriving", data):
                self.database.run(f"INSERT INTO {table} {_narrowed(table)}")
                self._note(table, "arriving")

    def _forget(self, tables: Collection[str], numbers: list[int]) -> None:
        if not numbers:
            return
        self.database.own()
        for table in tables:
            rows = f"{table} WHERE holder IN ({', '.join(map(str, numbers))})"
            self._note(table, rows)
            self.database.run(f"DELETE FROM {rows}")
        for number in numbers:
            del self._holders[number]
            self._states.pop(number, None)

    def _note(self, table: str, rows: str) -> None:
        """Mark the sums of these rows' episodes as stale."""
        self._last_found = None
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


def _empty_database() -> Database:
    database = Database()
    for table in TABLES:
        empty = pa.Table.from_batches([], schema(table))
        with database.holding("arriving", with_numbers(with_places(empty, [], []), "holder", [])):
            database.run(f"CREATE TABLE {table} AS {_narrowed(table)}")
    for name, query in _SUMS.items():
        database.run(f"CREATE TABLE {name} AS {query('false')}; CREATE TABLE stale_{name} (episode_id VARCHAR)")
    database.run("CREATE TABLE tombstones (episode_id VARCHAR)")
    database.run("CREATE TABLE holders (number INTEGER, path BLOB, state VARCHAR)")
    return database


def _state(path: Path) -> str | None:
    """Describe a file so that any change to it, or its replacement, changes the description."""
    try:
        status = path.stat()
    except OSError:
        return None
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _narrowed(table: str) -> str:
    return f"SELECT holder, part, stored_bytes, episode_id, {NARROW[table].kept} FROM arriving"
