"""Read a trace folder: Parquet and journals as one, beside a live gateway or after a crash."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from rolltap.traces.errors import RolltapError, describe
from rolltap.traces.journal import Contents, decode_journal
from rolltap.traces.parquet import TABLES, read_rows, read_table
from rolltap.traces.types import Call, Episode, Row, Score, Trace

EPISODES_AT_ONCE = 500


class TraceReader:
    def __init__(self, folder: Path) -> None:
        if not any((folder / table).is_dir() for table in TABLES):
            hint = f" Did you mean {folder / 'traces'}?" if (folder / "traces").is_dir() else ""
            raise RolltapError(f"{folder} is not a trace folder: it has no calls/ or episodes/.{hint}")
        self.folder = folder
        self.problems: dict[Path, str] = {}  # files that were passed over, in whole or part, and why
        self._journals: dict[Path, Contents] = {}  # as last read, so that only new lines are decoded
        self._hashes: dict[tuple[Path, str], Any] = {}  # for each file and column, 8 bytes a distinct value

    def episode_ids(self) -> list[str]:
        """Oldest first."""
        rows, files = self._snapshot()
        started = {row.episode_id: row.started_at for row in rows if not isinstance(row, Score)}
        for path in files:
            if path.parent.name != "scores":
                with self._noting_damage(path):
                    data = read_table(path, ["episode_id", "started_at"])
                    for key, time in zip(*data.to_pydict().values(), strict=True):
                        started[key] = min(time, started.get(key, time))
        return sorted(started, key=started.__getitem__)

    def __iter__(self) -> Iterator[Trace]:
        ids = self.episode_ids()
        for start in range(0, len(ids), EPISODES_AT_ONCE):
            yield from self.read(ids[start : start + EPISODES_AT_ONCE])

    def read(self, episode_ids: Collection[str]) -> list[Trace]:
        """In the order asked for. An unknown id gives nothing."""
        rows, files = self._snapshot()
        for path in self._holding(files, "episode_id", episode_ids):
            with self._noting_damage(path):
                rows += read_rows(path, episode_ids)
        by_episode = defaultdict(list)
        for row in rows:
            by_episode[row.episode_id].append(row)
        return [_assemble(by_episode[key]) for key in episode_ids if key in by_episode]

    def find(self, start: str | None) -> Trace:
        """The episode whose id starts so, or the latest."""
        ids = self.episode_ids()
        found = ids[-1:] if start is None else [start] if start in ids else [k for k in ids if k.startswith(start)]
        if len(found) != 1 or not (traces := self.read(found)):
            which = "" if start is None else f" whose id starts with {start!r}"
            raise RolltapError(f"{self.folder} has {len(found)} episodes{which}")
        return traces[0]

    def episodes_with_history(self, history_hashes: Collection[str]) -> list[str]:
        """The episodes in which a call ended on one of these histories, latest first."""
        rows, files = self._snapshot()
        found = []
        for path in self._holding([p for p in files if p.parent.name == "calls"], "history_hash", history_hashes):
            with self._noting_damage(path):
                data = read_table(path, ["episode_id", "history_hash"]).to_pylist()
                found += [row["episode_id"] for row in data if row["history_hash"] in history_hashes]
        found += [row.episode_id for row in rows if isinstance(row, Call) and row.history_hash in history_hashes]
        return list(dict.fromkeys(reversed(found)))

    def _snapshot(self) -> tuple[list[Row], list[Path]]:
        """The journals' rows, and the Parquet files of every other segment.

        Journals are read first: one that vanishes meanwhile has become Parquet by the time the tables are listed.
        """
        rows: list[Row] = []
        earlier, self._journals = self._journals, {}
        for path in sorted(self.folder.glob("journal/*.journal")):
            with suppress(FileNotFoundError):
                contents = self._journals[path] = decode_journal(path.read_bytes(), str(path), earlier.get(path))
                rows += contents.rows
                if contents.damaged_lines:
                    self.problems[path] = f"damaged at line {contents.damaged_lines[0]}; its other lines were read"
        for path in self.folder.glob("journal/*.damaged"):
            self.problems[path] = "a damaged journal. Its whole lines are in the tables; delete it to accept the loss"
        segments = {path.stem for path in self._journals}
        files = [path for table in TABLES for path in sorted(self.folder.glob(f"{table}/*.parquet"))]
        return rows, [path for path in files if path.stem not in segments]

    def _holding(self, files: list[Path], column: str, values: Iterable[str]) -> Iterator[Path]:
        wanted = np.array([hash(value) for value in values], dtype=np.int64)
        for path in files:
            if (path, column) not in self._hashes:
                with self._noting_damage(path):
                    distinct = set(read_table(path, [column])[column].to_pylist())
                    self._hashes[path, column] = np.array([hash(value) for value in distinct], dtype=np.int64)
            if np.isin(wanted, self._hashes.get((path, column), ())).any():
                yield path

    @contextmanager
    def _noting_damage(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            self.problems[path] = f"cannot be read: {describe(error)}"


def _assemble(rows: list[Row]) -> Trace:
    """A call keeps the place of its first row and the contents of its last."""
    episode = None
    calls: dict[str, Call] = {}
    scores: dict[tuple[str, str], Score] = {}
    rows.sort(key=lambda row: row.recorded_at)
    for row in rows:
        if isinstance(row, Episode):
            episode = row
        elif isinstance(row, Call):
            calls[row.call_id] = row
        else:
            scores[row.tier, row.name] = row
    episode = episode or Episode(episode_id=rows[0].episode_id, started_at=rows[0].recorded_at)
    return Trace(episode, tuple(calls.values()), tuple(scores.values()))
