"""Erase records and events, with all that was made of them, and leave none of it in the file."""

import time
from collections.abc import Collection

from msgspec.structs import replace

from rolltap.memory.database import AMONG, Database, folded, listed
from rolltap.memory.store import Space
from rolltap.memory.types import Erased, Record
from rolltap.traces.errors import RolltapError

_UNSCRUBBED = "unscrubbed"


def forget(space: Space, ids: Collection[int] = (), text: str | None = None, everything: bool = False) -> Erased:
    db, number = space.db, space.number
    with db.writing():
        records, events = set(ids), set[int]()
        if text or everything:
            holds, sought = "instr(folded({}), ?)".format, folded(text or "")
            records.update(space.ids(holds("text"), sought))
            events.update(db.column(f"SELECT id FROM events WHERE space = ? AND {holds('text')}", number, sought))
            corrected = f"SELECT record FROM standings WHERE space = ? AND {holds('coalesce(correction, char())')}"
            records.update(db.column(corrected, number, sought))
        erased = _erase(space, *_with_derived(space, records, events))
        for table in ("snapshots", "uses", "choices", "outcomes", "arms") * everything:
            db.run(f"DELETE FROM {table} WHERE space = ?", number)
    scrub(db)
    return erased


def expire(space: Space) -> None:
    """What is drawn from an event expires with it."""
    now = time.time()
    records = space.db.column("SELECT id FROM records WHERE space = ? AND expires <= ?", space.number, now)
    events = space.db.column("SELECT id FROM events WHERE space = ? AND expires <= ?", space.number, now)
    if records or events:
        with space.db.writing():
            _erase(space, list(space.get(records).values()), set(events))


def expiring(db: Database) -> list[int]:
    """The namespaces that hold something past its time."""
    past = "SELECT space FROM {0} INDEXED BY {0}_by_expiry WHERE expires <= ?1".format
    return db.column(f"{past('records')} UNION {past('events')}", time.time())


def discard(space: Space, ids: Collection[int]) -> None:
    """Records that memory made itself, and has bettered."""
    for record in space.get(ids).values():
        _erase_record(space, record)
    space.db.set_note(_UNSCRUBBED, "1")


def scrub(db: Database) -> None:
    """The full-text index, free pages and the write-ahead log all keep what was deleted, until they are rewritten."""
    with db.lock:
        if not is_unscrubbed(db):
            return
        db.run("INSERT INTO words (words) VALUES ('optimize')")
        db.run("VACUUM")
        if db.value("PRAGMA wal_checkpoint(TRUNCATE)"):
            raise RolltapError(f"it is erased, but a program that reads {db.path} keeps it in the log. Forget it again")
        db.run("DELETE FROM notes WHERE name = ?", _UNSCRUBBED)


def is_unscrubbed(db: Database) -> bool:
    return bool(db.note(_UNSCRUBBED))


def _with_derived(space: Space, ids: set[int], events: set[int]) -> tuple[list[Record], set[int]]:
    """Other statements that were drawn from the same message stay."""
    db, records, fresh = space.db, dict[int, Record](), space.get(ids)
    while fresh:  # those that say the same
        records |= fresh
        earlier = [r for r in space.predecessors(list(fresh)) if r.merged or r.state == "transition"]
        later = space.get(r.successor for r in fresh.values() if r.merged and r.successor).values()
        fresh = {record.id: record for record in (*earlier, *later) if record.id not in records}
    events |= set(db.column(f"SELECT event FROM sources WHERE record {AMONG}", listed(records)))
    told = {record.episode_id for record in records.values() if record.episode_id}
    told.update(event.episode_id for event in space.events(f"id {AMONG}", listed(events)) if event.episode_id)
    told.update(db.column(f"SELECT episode FROM uses WHERE record {AMONG}", listed(records)))
    # A reply may repeat, in any words, what its episode was told or shown.
    replies = f"SELECT id FROM events WHERE space = ? AND episode {AMONG} AND role = 'assistant'"
    events.update(db.column(replies, space.number, listed(told)))
    answers = db.column(f"SELECT id FROM events WHERE answers {AMONG}", listed(events))
    made = db.column(f"SELECT record FROM sources WHERE event {AMONG}", listed(answers))
    made += space.ids(f"episode {AMONG} AND kind IN ('summary', 'lesson')", listed(told))
    return list((records | space.get(made)).values()), events | set(answers)


def _erase(space: Space, records: list[Record], events: set[int]) -> Erased:
    db, ids, going = space.db, listed(record.id for record in records), listed(events)
    episodes = db.column(f"SELECT episode FROM uses WHERE record {AMONG}", ids)
    episodes += db.column(f"SELECT episode FROM events WHERE id {AMONG}", going)
    episodes += [record.episode_id for record in records]
    for record in sorted(records, key=lambda record: record.id):
        _erase_record(space, space.one(record.id) or record)
    db.run(f"DELETE FROM events WHERE id {AMONG}", going)
    db.run(f"DELETE FROM sources WHERE event {AMONG}", going)
    db.run(f"DELETE FROM chores WHERE chore != 'link' AND space = ? AND item {AMONG}", space.number, going)
    if records or events:
        db.set_note(_UNSCRUBBED, "1")
    texts = tuple(dict.fromkeys(record.text for record in records))
    return Erased(tuple(sorted(r.id for r in records)), len(events), texts, tuple(sorted(filter(None, set(episodes)))))


def _erase_record(space: Space, record: Record) -> None:
    """What it replaced now leads to its successor, or, with none, is current again."""
    db = space.db
    for earlier in space.predecessors([record.id]):
        state = earlier.state if record.successor else "current"
        space.stand(replace(earlier, state=state, successor=record.successor, merged=earlier.merged and record.merged))
    db.run("INSERT INTO words (words, rowid, text) VALUES ('delete', ?, ?)", space.word_row(record.id), record.text)
    for table, column in (("records", "id"), ("standings", "record"), ("sources", "record"), ("uses", "record")):
        db.run(f"DELETE FROM {table} WHERE {column} = ?", record.id)
    space.finish("link", record.id)
    db.insert("standings", None, space.number, record.id, "erased", None, False, False, None)  # for the indexes in RAM
