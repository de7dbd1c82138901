"""One namespace's rows. Every statement here names the namespace, so no id reaches into another.

Events and records are never edited. What changes about a record is a new row in `standings`, and the latest row at
or before a version is how the record stood then.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rolltap.memory.store.database import AMONG, Database, listed
from rolltap.memory.types import Event, Kind, Record, Snapshot, moment_of
from rolltap.traces.types import Role

Vector = NDArray[np.float32]
Job = Literal["draw", "link", "summarise"]  # the item is an event, a record, an event

LATEST = Snapshot(2**62, 2**40 - 1)

_RECORDS = """SELECT r.id, text, state, at, kind, role, successor, correction, reward, expires, episode, shelved, merged
    FROM records r JOIN standings s ON s.version =
    (SELECT max(version) FROM standings WHERE record = r.id AND version <= ?) WHERE +r.space = ? AND r.id """


class Namespace:
    def __init__(self, database: Database, number: int) -> None:
        self.db = database
        self.number = number

    def word_row(self, record_id: int) -> int:
        """A namespace's rows lie together in the full-text index, so that a search reads no other's."""
        return (self.number << 40) + record_id

    def add_event(self, event: Event) -> int:
        row = event.role, event.text, event.at, event.expires, event.episode_id, event.answers
        return self.db.insert("events", None, self.number, *row)

    def events(self, where: str, *values: object) -> list[Event]:
        columns = "id, role, text, at, expires, episode, answers"
        rows = self.db.run(f"SELECT {columns} FROM events WHERE +space = ? AND {where}", self.number, *values)
        return [Event(**dict(zip(Event.__struct_fields__, row, strict=True))) for row in rows]

    def add_record(
        self,
        kind: Kind,
        text: str,
        vector: Vector,
        source: Event,
        role: Role | None = None,
        task: str | None = None,
        reward: float | None = None,
    ) -> int:
        """It takes its speaker, times and episode from the event."""
        row = kind, role or source.role, text, source.at, source.expires, source.episode_id, task, reward
        with self.db.writing():
            key = self.db.insert("records", None, self.number, *row, packed(vector))
            self.db.run("INSERT INTO words (rowid, text) VALUES (?, ?)", self.word_row(key), text)
            self.db.insert("standings", None, self.number, key, "current", None, False, False, None)
            if source.id:
                self.db.insert("sources", key, source.id)
        return key

    def stand(self, record: Record) -> None:
        row = record.state, record.successor, record.shelved, record.merged, record.correction
        self.db.insert("standings", None, self.number, record.id, *row)

    def get(self, ids: Iterable[int], snapshot: Snapshot = LATEST) -> dict[int, Record]:
        rows = self.db.run(_RECORDS + AMONG, snapshot.version, self.number, listed(ids))
        return {row[0]: _record(row) for row in rows}

    def one(self, record_id: int) -> Record | None:
        return self.get([record_id]).get(record_id)

    def ids(self, where: str = "1", *values: object) -> list[int]:
        return self.db.column(f"SELECT id FROM records WHERE space = ? AND {where} ORDER BY id", self.number, *values)

    def drawn_from(self, events: Iterable[int]) -> list[Record]:
        return list(
            self.get(self.db.column(f"SELECT record FROM sources WHERE event {AMONG}", listed(events))).values()
        )

    def predecessors(self, ids: Sequence[int], snapshot: Snapshot = LATEST) -> list[Record]:
        ever = self.db.column(f"SELECT record FROM standings WHERE successor {AMONG}", listed(ids))
        return [record for record in self.get(ever, snapshot).values() if record.successor in ids]

    def vector(self, record_id: int) -> Vector | None:
        data = self.db.value("SELECT vector FROM records WHERE id = ? AND space = ?", record_id, self.number)
        return None if data is None else np.frombuffer(data, "<f2").astype(np.float32)

    def now(self) -> Snapshot:
        newest = "SELECT coalesce(max(version), 0), (SELECT coalesce(max(id), 0) FROM records WHERE space = ?1)"
        return Snapshot(*self.db.run(f"{newest} FROM standings WHERE space = ?1", self.number)[0])

    def is_forgotten(self, episode_id: str) -> bool:
        """It said, or was shown, something that was erased. Its later replies and its lesson could repeat that."""
        return bool(self.db.value("SELECT 1 FROM forgotten WHERE space = ? AND episode = ?", self.number, episode_id))

    def assign(self, job: Job, item: int) -> None:
        self.db.run("INSERT OR IGNORE INTO chores VALUES (?, ?, ?)", job, self.number, item)

    def jobs(self, job: Job, limit: int, newest: bool = False) -> list[int]:
        query = f"SELECT item FROM chores WHERE chore = ? AND space = ? ORDER BY item {'DESC' * newest} LIMIT ?"
        return sorted(self.db.column(query, job, self.number, limit))

    def awaiting(self, job: Job, items: Iterable[int]) -> list[int]:
        query = f"SELECT item FROM chores WHERE chore = ? AND space = ? AND item {AMONG} ORDER BY item"
        return self.db.column(query, job, self.number, listed(items))

    def finish(self, job: Job, item: int) -> bool:
        """In the transaction that stores its result. False if it was done elsewhere, or its item erased, meanwhile."""
        self.db.run("DELETE FROM chores WHERE chore = ? AND space = ? AND item = ?", job, self.number, item)
        return bool(self.db.value("SELECT changes()"))


def packed(vector: Vector) -> bytes:
    return vector.astype("<f2").tobytes()


def _record(row: Sequence[Any]) -> Record:
    fields = dict(zip(Record.__struct_fields__, row, strict=True))
    fields |= {name: bool(fields[name]) for name in ("shelved", "merged")}
    fields |= {name: moment_of(fields[name]) for name in ("at", "expires") if fields[name] is not None}
    return Record(**fields)
