"""One namespace's rows. Every statement here names the namespace, so no id reaches into another.

Events and records are never edited. What changes about a record is a new row in `standings`, and the latest row at
or before a version is how the record stood then.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolltap.memory.store.database import AMONG, Database, listed
from rolltap.memory.types import Event, Kind, Record, Snapshot, moment_of

Vector = NDArray[np.float32]

LATEST = Snapshot(2**62, 2**40 - 1)
PAUSE = 3600  # seconds, after which a record no longer follows on from the one before it
NEIGHBOURHOOD = 16  # records on each side, among which one of the same episode is sought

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
        vectors: Vector,
        source: Event,
        task: str | None = None,
        reward: float | None = None,
    ) -> int:
        """Store a record, with its speaker, times and episode from the event. Its first vector is of its whole text."""
        row = kind, source.role, text, source.at, source.expires, source.episode_id, task, reward
        with self.db.writing():
            key = self.db.insert("records", None, self.number, *row, packed(vectors))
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

    def successors(self, record: Record, snapshot: Snapshot) -> list[Record]:
        """List the record that superseded this one, the one that superseded that, and so on."""
        found = []
        while record.successor and (later := self.get([record.successor], snapshot)):
            record = later[record.successor]
            found.append(record)
        return found

    def neighbours(self, record: Record, snapshot: Snapshot) -> list[int]:
        """Find what was said just before and after a record: in its own episode, or else in any."""
        if record.kind == "lesson":
            return []
        found = []
        for side in ("id < ? ORDER BY id DESC", "id > ? ORDER BY id"):
            query = f"SELECT id, episode, at, kind FROM records WHERE space = ? AND id <= ? AND {side} LIMIT ?"
            rows = self.db.run(query, self.number, snapshot.last_record, record.id, NEIGHBOURHOOD)
            near = [
                (key, episode_id)
                for key, episode_id, at, kind in rows
                if kind != "lesson" and abs(at - record.at.timestamp()) <= PAUSE
            ]
            same_episode = [(key, episode_id) for key, episode_id in near if episode_id == record.episode_id]
            found += [key for key, _ in (same_episode or near)[:1]]
        return found

    def flat_vectors(self, record_id: int) -> Vector:
        """Give a record's vectors, end to end."""
        data = self.db.value("SELECT vector FROM records WHERE id = ? AND space = ?", record_id, self.number)
        return np.frombuffer(data, "<f2").astype(np.float32)

    def now(self) -> Snapshot:
        newest = "SELECT coalesce(max(version), 0), (SELECT coalesce(max(id), 0) FROM records WHERE space = ?1)"
        return Snapshot(*self.db.run(f"{newest} FROM standings WHERE space = ?1", self.number)[0])

    def is_forgotten(self, episode_id: str) -> bool:
        """It said, or was shown, something that was erased. Its later replies and its lesson could repeat that."""
        return bool(self.db.value("SELECT 1 FROM forgotten WHERE space = ? AND episode = ?", self.number, episode_id))

    def queue(self, event_id: int) -> None:
        """Have a dream draw records from an event."""
        self.db.run("INSERT OR IGNORE INTO chores VALUES ('draw', ?, ?)", self.number, event_id)

    def waiting(self, limit: int, newest: bool = False) -> list[int]:
        """List the oldest or the newest of the queued events, in the order in which they came."""
        order = "DESC" if newest else "ASC"
        query = f"SELECT item FROM chores WHERE chore = 'draw' AND space = ? ORDER BY item {order} LIMIT ?"
        return sorted(self.db.column(query, self.number, limit))

    def finish(self, event_id: int) -> bool:
        """Take an event off the queue, in the transaction that stores its records. False if it was no longer there."""
        self.db.run("DELETE FROM chores WHERE chore = 'draw' AND space = ? AND item = ?", self.number, event_id)
        return bool(self.db.value("SELECT changes()"))


def packed(vectors: Vector) -> bytes:
    return vectors.astype("<f2").tobytes()


def _record(row: Sequence[Any]) -> Record:
    fields = dict(zip(Record.__struct_fields__, row, strict=True))
    fields |= {name: bool(fields[name]) for name in ("shelved", "merged")}
    fields |= {name: moment_of(fields[name]) for name in ("at", "expires") if fields[name] is not None}
    return Record(**fields)
