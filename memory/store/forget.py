"""Erase records and events, with all that was made of them, and leave none of it in the file."""

import time
from collections.abc import Collection

from msgspec.structs import replace

from rolltap.core.errors import RolltapError
from rolltap.memory.consolidation.sentences import as_correction
from rolltap.memory.store.database import AMONG, Database, listed
from rolltap.memory.store.namespace import Namespace
from rolltap.memory.store.phrases import Phrases, reaches_into
from rolltap.memory.types import STATEMENTS, Erased, Record

GONE = "(forgotten)"  # stands for a correction that was erased

_UNSCRUBBED = "unscrubbed"


def forget(
    space: Namespace,
    ids: Collection[int] = (),
    text: str | None = None,
    everything: bool = False,
    dry_run: bool = False,
) -> Erased:
    """Erase these records, or all that holds the text as whole words, or everything. A dry run changes nothing."""
    db, number = space.db, space.number
    with db.writing(dry_run=dry_run):
        records, events = set(ids), set[int]()
        if everything:
            records = set(space.ids())
            events = set(db.column("SELECT id FROM events WHERE space = ?", number))
        elif text:
            records, events = _holding(space, text)
        said = _with_repeats(space, records)
        events.update(db.column(f"SELECT event FROM sources WHERE record {AMONG}", listed(said)))
        statements = Phrases(record.text for record in said.values())
        for event in space.events("id IN (SELECT item FROM chores WHERE chore = 'draw' AND space = ?)", number):
            if statements.found_in(event.text):  # a dream would restore it
                events.add(event.id)
        erased = _erase(space, *_with_derived(space, said, events))
        if everything:
            for table in ("snapshots", "uses", "choices", "outcomes", "arms"):
                db.run(f"DELETE FROM {table} WHERE space = ?", number)
    if not dry_run:
        scrub(db)
    return erased


def expire(space: Namespace) -> None:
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


def _holding(space: Namespace, text: str) -> tuple[set[int], set[int]]:
    """Find the ids of the records and of the events that hold the text as whole words."""
    sought = Phrases([text])

    def matching(query: str) -> set[int]:
        return {key for key, own in space.db.run(query, space.number) if sought.found_in(own)}

    records = matching("SELECT id, text FROM records WHERE space = ?")
    records |= matching("SELECT record, correction FROM standings WHERE space = ?")
    events = matching("SELECT id, text FROM events WHERE space = ?")
    for event in space.events(f"id {AMONG}", listed(events)):  # the text may span two sentences
        for record in space.drawn_from([event.id]):
            if reaches_into(text, part=record.text, whole=event.text):
                records.add(record.id)
    return records, events


def _with_repeats(space: Namespace, ids: set[int]) -> dict[int, Record]:
    records, fresh = dict[int, Record](), space.get(ids)
    while fresh:
        records |= fresh
        earlier = [r for r in space.predecessors(list(fresh)) if r.merged or r.state == "transition"]
        later = space.get(r.successor for r in fresh.values() if r.merged and r.successor).values()
        fresh = {record.id: record for record in (*earlier, *later) if record.id not in records}
    return records


def _with_derived(space: Namespace, records: dict[int, Record], events: set[int]) -> tuple[dict[int, Record], set[int]]:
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


def _erase(space: Namespace, found: dict[int, Record], events: set[int]) -> Erased:
    db, records, ids, going = space.db, list(found.values()), listed(found), listed(events)
    episodes = db.column(f"SELECT episode FROM uses WHERE record {AMONG}", ids)
    messages = tuple(event.text for event in space.events(f"id {AMONG} ORDER BY id", going))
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
    return Erased(
        records=tuple(sorted(found)),
        events=len(events),
        texts=tuple(dict.fromkeys(found[key].text for key in sorted(found))),
        episode_ids=tuple(sorted(filter(None, set(episodes)))),
        messages=messages,
    )


def _erase_record(space: Namespace, record: Record) -> None:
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
