"""Read a trace folder: Parquet and journals as one, beside live gateways or after a crash."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import groupby, repeat
from operator import itemgetter
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from rolltap.core.errors import RolltapError
from rolltap.traces.query.batching import batches
from rolltap.traces.store.index import Index, Locator, Place
from rolltap.traces.store.journal import read_row
from rolltap.traces.store.parquet import (
    HISTORY_TABLES,
    TABLES,
    Damaged,
    blaming,
    hiding_rows,
    mean_row_bytes,
    read_columns,
    read_rows,
    reading,
)
from rolltap.traces.types import Call, Confession, Episode, Finding, Message, Row, Score, StoredAttempt, Trace

EPISODES_AT_ONCE = 500  # for callers that work on many traces together

T = TypeVar("T")
_OfRow = Callable[[Row, int], Iterable[T]]  # takes a journal's row, and its bytes there
_OfGroup = Callable[[Any, int, str], Iterable[T]]  # takes a Parquet file, a row group's number, and the table's name

log = logging.getLogger(__name__)


class RowStamp(NamedTuple):
    episode_id: str
    recorded_at: datetime
    is_call: bool


def trace_folder(path: Path) -> Path:
    """Find the trace folder: the path itself, or `traces/` in a run's folder."""
    for folder in (path, path / "traces"):
        if any((folder / table).is_dir() for table in TABLES):
            return folder
    raise RolltapError(f"{path} is not a trace folder or a run's: it has no calls/, episodes/ or traces/.")


class TraceReader:
    """Each method sees every row that was acknowledged before it was called. Threads may share one."""

    def __init__(self, folder: Path, locator: Locator | None = None) -> None:
        """Open a folder. Files that hide rows are logged once, unless the caller gives a locator and reports them."""
        self.folder = trace_folder(folder)
        self._logs_problems = locator is None
        self._logged: set[Path] = set()
        self._index = locator or Index(self.folder)
        self._indexing = Lock()
        self.problems = self._index.problems

    def tombstones(self) -> set[str]:
        """Give the ids of the episodes that are being deleted. All other methods skip them."""
        with self._indexing:
            return self._index.tombstones()

    def episode_ids(self) -> list[str]:
        """List the episodes, oldest first."""
        return list(self._stored_bytes())

    def __iter__(self) -> Iterator[Trace]:
        sizes = ({"episode_id": key, "stored_bytes": size} for key, size in self._stored_bytes().items())
        for batch in batches(sizes):
            yield from self.read([row["episode_id"] for row in batch])

    def _stored_bytes(self) -> dict[str, int]:
        """Measure each episode's calls and episode rows, oldest episode first."""

        def of_row(row: Row, size: int) -> list[tuple[str, datetime, int]]:
            return [(row.episode_id, row.started_at, size)] if isinstance(row, Call | Episode) else []

        def of_group(file: Any, group: int, table: str) -> Iterable[tuple[str, datetime, int]]:
            if table not in HISTORY_TABLES:
                return []
            keys, times = read_columns(file, group, ["episode_id", "started_at"])
            return zip(keys, times, repeat(mean_row_bytes(file, group)))

        started: dict[str, datetime] = {}
        sizes: Counter[str] = Counter()
        tombstones = self.tombstones()
        for key, time, size in self._gather("episode_id", None, of_row, of_group):
            started[key] = min(time, started.get(key, time))
            sizes[key] += size
        return {key: sizes[key] for key in sorted(started, key=started.__getitem__) if key not in tombstones}

    def read(self, episode_ids: Collection[str], ids: bool = True) -> list[Trace]:
        """Read episodes in the order given, skipping unknown ids. With `ids` off, calls may lack their token ids."""
        wanted = set(episode_ids) - self.tombstones()

        def of_group(file: Any, group: int, table: str) -> list[Row]:
            return read_rows(file, group, table, wanted, ids)

        by_episode = defaultdict(list)
        messages: dict[Message, Message] = {}
        for row in self._gather("episode_id", wanted, lambda row, _: [row], of_group):
            by_episode[row.episode_id].append(_sharing_messages(row, messages))
        whole = by_episode.keys() - self.tombstones()  # a deletion may have begun meanwhile
        return [_assemble(by_episode[key]) for key in episode_ids if key in whole]

    def find(self, start: str | None, among: list[str] | None = None) -> Trace:
        """Read the episode whose id has this prefix, or the latest. `among` is all ids, oldest first, if known."""
        if start is not None and (traces := self.read([start])):
            return traces[0]
        ids = self.episode_ids() if among is None else among
        if start is None:
            matches = ids[-1:]
            which = ""
        else:
            matches = [key for key in ids if key.startswith(start)]
            which = f" whose id starts with {start!r}"
        if len(matches) == 1 and (traces := self.read(matches)):
            return traces[0]
        raise RolltapError(f"{self.folder} has {len(matches)} episodes{which}")

    def episodes_with_history(self, history_hashes: Collection[str]) -> list[str]:
        """List the episodes in which a call ended on one of these histories, latest first."""
        wanted = set(history_hashes)

        def of_group(file: Any, group: int, _: str) -> list[tuple[datetime, str]]:
            columns = read_columns(file, group, ["recorded_at", "episode_id", "history_hash"])
            return [(time, key) for time, key, history in zip(*columns, strict=True) if history in wanted]

        def of_row(row: Row, _: int) -> list[tuple[datetime, str]]:
            return [(row.recorded_at, row.episode_id)]

        found = self._gather("history_hash", wanted, of_row, of_group)
        return list(dict.fromkeys(key for _, key in sorted(found, reverse=True)))

    def news(self, seen: set[Place]) -> Iterator[RowStamp]:
        """Tell of each row in the places that are not yet `seen`, and add those places to it.

        A row that moves to another file is told of again, so the caller must compare the times.
        """

        def of_row(row: Row, _: int) -> list[RowStamp]:
            return [RowStamp(row.episode_id, row.recorded_at, is_call=isinstance(row, Call))]

        def of_group(file: Any, group: int, table: str) -> list[RowStamp]:
            keys, times = read_columns(file, group, ["episode_id", "recorded_at"])
            return [RowStamp(key, time, is_call=table == "calls") for key, time in zip(keys, times, strict=True)]

        with self._indexing:
            seen.intersection_update(self._index.find("episode_id", None))  # forget the files that have gone
        return self._gather("episode_id", None, of_row, of_group, seen)

    def _gather(
        self,
        column: str,
        values: Collection[str] | None,
        of_row: _OfRow[T],
        of_group: _OfGroup[T],
        seen: set[Place] | None = None,
    ) -> Iterator[T]:
        """Read every place that may hold these values of a column, until the index names no new place.

        So rows that were rolled or merged meanwhile are found in their new file, and a call comes with its parent even
        if two gateways wrote them. Such rows may come twice.
        """
        if seen is None:
            seen = set()
        while True:
            with self._indexing:
                places = [place for place in self._index.find(column, values) if place not in seen]
            if not places:
                break
            seen.update(places)
            for path, in_file in groupby(places, itemgetter(0)):
                parts = [part for _, part in in_file]
                try:
                    yield from _read(path, parts, of_row, of_group)
                except Damaged as damage:
                    with self._indexing:
                        self.problems[path] = str(damage)
            if values is None and all(path.exists() for path in {path for path, _ in places}):
                break  # a busy gateway always has a newer row, and a listing needs only those that moved
        if self.problems and self._logs_problems:
            self._log_problems()

    def _log_problems(self) -> None:
        with self._indexing:
            for path, problem in hiding_rows(self.problems).items():
                if path not in self._logged:
                    self._logged.add(path)
                    log.warning("%s: %s", path, problem)


def _read(path: Path, parts: list[Any], of_row: _OfRow[T], of_group: _OfGroup[T]) -> Iterator[T]:
    """Read a journal's rows or a Parquet file's row groups. Damage to one spares the others, and is raised last."""
    damage = None
    is_journal = path.suffix == ".journal"
    with suppress(FileNotFoundError), blaming(path), path.open("rb") if is_journal else reading(path) as file:
        for part in parts:
            try:
                with suppress(EOFError), blaming(path):
                    if is_journal:
                        yield from of_row(read_row(file, part), part.size)
                    else:
                        yield from of_group(file, part, path.parent.name)
            except Damaged as error:
                damage = error
    if damage:
        raise damage


def _sharing_messages(row: Row, known: dict[Message, Message]) -> Row:
    """Keep one copy of each message. An agent that drops its oldest turn stores all the others again with each call."""
    if not (isinstance(row, Call) and row.new_chain):
        return row
    return replace(row, messages=tuple(known.setdefault(message, message) for message in row.messages))


def _assemble(rows: list[Row]) -> Trace:
    """Build an episode's trace from its rows. A call has its first row's position and its last row's content."""
    episode: Episode | None = None
    attempt = None
    calls: dict[str, Call] = {}
    scores: dict[object, Score] = {}
    findings: dict[object, Finding] = {}
    confessions: dict[str, Confession] = {}
    rows.sort(key=lambda row: row.recorded_at)
    for row in rows:
        if isinstance(row, Episode):
            # A gateway that has not heard of the episode's end may write an "open" row after it.
            reopens = episode and episode.status != "open" and row.status == "open"
            if not reopens:
                episode = row
        elif isinstance(row, Call):
            calls[row.call_id] = row
        elif isinstance(row, Finding):
            findings[row.kind, row.source, row.path, row.call_id] = row
        elif isinstance(row, Confession):
            confessions[row.call_id] = row
        elif isinstance(row, StoredAttempt):
            attempt = row
        else:
            scores[row.key] = row
    first = rows[0]
    return Trace(
        episode=episode
        or Episode(episode_id=first.episode_id, started_at=first.recorded_at, recorded_at=first.recorded_at),
        calls=tuple(calls.values()),
        scores=tuple(scores.values()),
        findings=tuple(findings.values()),
        attempt=attempt,
        confessions=tuple(confessions.values()),
    )
