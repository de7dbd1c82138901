"""Erase records and events, with all that was made of them, and leave none of it in the file."""

import re
import time
from collections.abc import Collection

from msgspec.structs import replace

from rolltap.memory.database import AMONG, Database, folded, listed
from rolltap.memory.sentences import as_correction
from rolltap.memory.store import Space
from rolltap.memory.types import STATEMENTS, Erased, Record
from rolltap.traces.errors import RolltapError

GONE = "(forgotten)"  # stands for a correction that was erased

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
            records.update(db.column(corrected, number, sought), _overlapping(space, events, sought))
        said = _with_repeats(space, records)
        events.update(db.column(f"SELECT event FROM sources WHERE record {AMONG}", listed(said)))
        for event in space.events("id IN (SELECT item FROM chores WHERE chore = 'draw' AND space = ?)", number):
            if any(folded(record.text) in folded(event.text) for record in said.values()):  # a dream would restore it
                events.add(event.id)
        erased = _erase(space, *_with_derived(space, said, events))
        for table in ("snapshots", "uses", "choices", "outcomes", "arms") * everything:
            db.run(f"DELETE FROM {table} WHERE space = ?", number)
    scrub(db)
    return erased


def expire(space: Space) -> None:
    """What is drawn from an event expires with it. A record that was written outright takes what was made of it."""
    now = time.time()
    ids = space.db.column("SELECT id FROM records WHERE space = ? AND expires <= ?", space.number, now)
    events = space.db.column("SELECT id FROM events WHERE space = ? AND expires <= ?", space.number, now)
    if ids or events:
        with space.db.writing():
            records = space.get(ids)
            made, replies = _with_derived(space, {key: r for key, r in records.items() if not r.episode_id}, set())
            _erase(space, records | made, {*events, *replies})


def expiring(db: Database) -> list[int]:
    """The namespaces that hold something past its time."""
    past = "SELECT space FROM {0} INDEXED BY {0}_by_expiry WHERE expires <= ?1".format
    return db.column(f"{past('records')} UNION {past('events')}", time.time())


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


def _overlapping(space: Space, events: set[int], sought: str) -> list[int]:
    """The statements that a text reaches into, as when it spans two sentences."""
    found = []
    for event in space.events(f"id {AMONG}", listed(events)) if sought else ():
        whole = folded(event.text)
        spans = [match.span() for match in re.finditer(re.escape(sought), whole)]
        for record in space.drawn_from([event.id]):
            at = whole.find(own := folded(record.text))
            found += [record.id] * (at >= 0 and any(at < end and start < at + len(own) for start, end in spans))
    return found


def _with_repeats(space: Space, ids: set[int]) -> dict[int, Record]:
    records, fresh = dict[int, Record](), space.get(ids)
    while fresh:
        records |= fresh
        earlier = [r for r in space.predecessors(list(fresh)) if r.merged or r.state == "transition"]
        later = space.get(r.successor for r in fresh.values() if r.merged and r.successor).values()
        fresh = {record.id: record for record in (*earlier, *later) if record.id not in records}
    return records


def _with_derived(space: Space, records: dict[int, Record], events: set[int]) -> tuple[dict[int, Record], set[int]]:
    """A reply may repeat, in any words, what its episode was told or shown, and its lesson passes that on.

    Other statements that were drawn from the same message stay.
    """
    db, told, fresh = space.db, set[str](), records
    reached = [event.episode_id for event in space.events(f"id {AMONG}", listed(events))]
    answers = db.column(f"SELECT id FROM events WHERE answers {AMONG}", listed(events))
    fresh = fresh | {record.id: record for record in space.drawn_from(answers)}
    while fresh or reached:
        records = records | fresh
        reached += [record.episode_id for record in fresh.values()]
        reached += db.column(f"SELECT episode FROM uses WHERE record {AMONG}", listed(fresh))
        told |= (new := {episode for episode in reached if episode} - told)
        made = space.get(space.ids(f"episode {AMONG} AND kind NOT {AMONG}", listed(new), listed(STATEMENTS)))
        fresh, reached = {key: record for key, record in made.items() if key not in records}, []
    db.run("INSERT OR IGNORE INTO forgotten SELECT ?, value FROM json_each(?)", space.number, listed(told))
    replies = f"SELECT id FROM events WHERE space = ? AND episode {AMONG} AND role = 'assistant'"
    return records, {*events, *answers, *db.column(replies, space.number, listed(told))}


def _erase(space: Space, found: dict[int, Record], events: set[int]) -> Erased:
    db, records, ids, going = space.db, list(found.values()), listed(found), listed(events)
    episodes = db.column(f"SELECT episode FROM uses WHERE record {AMONG}", ids)
    episodes += db.column(f"SELECT episode FROM events WHERE id {AMONG}", going)
    episodes += [record.episode_id for record in records]
    if replies := [as_correction(reply.text) for reply in space.events(f"id {AMONG} AND answers", going)]:
        query = f"UPDATE standings SET correction = ? WHERE space = ? AND correction {AMONG}"
        db.run(query, GONE, space.number, listed(replies))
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
