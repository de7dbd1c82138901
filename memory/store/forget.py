"""Erase records and events, with all that was made of them, and leave none of it in the file.

Namespaces' names and episodes' ids are not erased.
"""

import time
from collections.abc import Collection

import numpy as np
from msgspec.structs import replace

from rolltap.core.errors import RolltapError
from rolltap.memory.consolidation.passages import MAX_SENTENCES, sentences
from rolltap.memory.store.database import AMONG, Database, listed
from rolltap.memory.store.namespace import Namespace
from rolltap.memory.store.phrases import Phrases, reaches_into
from rolltap.memory.types import STATEMENTS, Erased, Event, Record

GONE = "(forgotten)"  # stands for a correction that was erased

_UNSCRUBBED = "unscrubbed"


def forget(
    namespace: Namespace,
    ids: Collection[int] = (),
    text: str | None = None,
    everything: bool = False,
    dry_run: bool = False,
) -> Erased:
    """Erase these records, or all that holds the text as whole words, or everything. A dry run changes nothing."""
    db, number = namespace.db, namespace.number
    with db.writing(dry_run=dry_run):
        records, events = set(ids), set[int]()
        if everything:
            records = set(namespace.ids())
            events = set(db.column("SELECT id FROM events WHERE space = ?", number))
        elif text:
            records, events = _holding(namespace, text)
        said = _with_repeats(namespace, records)
        if text:
            for record in namespace.get(records).values():
                _keep_other_sentences(namespace, record, text)
        events.update(db.column(f"SELECT event FROM sources WHERE record {AMONG}", listed(said)))
        statements = Phrases(record.text for record in said.values())
        for event in namespace.events("id IN (SELECT item FROM chores WHERE chore = 'draw' AND space = ?)", number):
            if statements.found_in(event.text):  # a dream would restore it
                events.add(event.id)
        erased = _erase(namespace, *_with_derived(namespace, said, events))
        if everything:
            for table in ("snapshots", "uses", "choices", "outcomes", "arms"):
                db.run(f"DELETE FROM {table} WHERE space = ?", number)
    if not dry_run:
        scrub(db)
    return erased


def expire(namespace: Namespace) -> None:
    """What is drawn from an event expires with it. A record that was written outright takes what was made of it."""
    now = time.time()
    ids = namespace.db.column("SELECT id FROM records WHERE space = ? AND expires <= ?", namespace.number, now)
    events = namespace.db.column("SELECT id FROM events WHERE space = ? AND expires <= ?", namespace.number, now)
    if ids or events:
        with namespace.db.writing():
            records = namespace.get(ids)
            made, replies = _with_derived(namespace, {key: r for key, r in records.items() if not r.episode_id}, set())
            _erase(namespace, records | made, {*events, *replies})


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


def _holding(namespace: Namespace, text: str) -> tuple[set[int], set[int]]:
    """Find the ids of the records and of the events that hold the text as whole words."""
    sought = Phrases([text])

    def matching(query: str) -> set[int]:
        return {key for key, own in namespace.db.run(query, namespace.number) if sought.found_in(own)}

    records = matching("SELECT id, text FROM records WHERE space = ?")
    records |= matching("SELECT record, correction FROM standings WHERE space = ?")
    events = matching("SELECT id, text FROM events WHERE space = ?")
    for event in namespace.events(f"id {AMONG}", listed(events)):  # the text may span two sentences
        for record in namespace.drawn_from([event.id]):
            if reaches_into(text, part=record.text, whole=event.text):
                records.add(record.id)
    return records, events


def _keep_other_sentences(namespace: Namespace, record: Record, text: str) -> None:
    """Store again the sentences of a conversation's passage that the forgotten text does not reach into."""
    parts = sentences(record.text)
    if record.kind != "message" or record.state != "current" or len(parts) < 2:
        return
    sources = namespace.events("id IN (SELECT event FROM sources WHERE record = ?)", record.id)
    whole = sources[0].text if sources else record.text
    sought = Phrases([text])
    kept = [
        at
        for at, part in enumerate(parts[:MAX_SENTENCES])
        if not (sought.found_in(part) or reaches_into(text, part=part, whole=whole))
    ]
    rest = " ".join(parts[at] for at in kept)
    if not rest or sought.found_in(rest):
        return

    # Forgetting loads no model, so the mean of the sentences' vectors stands for their whole.
    vectors = namespace.flat_vectors(record.id).reshape(1 + len(parts[:MAX_SENTENCES]), -1)[1:][kept]
    if len(kept) > 1:
        vectors = np.vstack([vectors.sum(axis=0) / np.linalg.norm(vectors.sum(axis=0)), vectors])
    expires = record.expires.timestamp() if record.expires else None
    source = Event(role=record.role, text=rest, at=record.at.timestamp(), expires=expires, episode_id=record.episode_id)
    namespace.add_record("message", rest, vectors, source)


def _with_repeats(namespace: Namespace, ids: set[int]) -> dict[int, Record]:
    records, fresh = dict[int, Record](), namespace.get(ids)
    while fresh:
        records |= fresh
        earlier = [r for r in namespace.predecessors(list(fresh)) if r.merged]
        later = namespace.get(r.successor for r in fresh.values() if r.merged and r.successor).values()
        fresh = {record.id: record for record in (*earlier, *later) if record.id not in records}
    return records


def _with_derived(
    namespace: Namespace, records: dict[int, Record], events: set[int]
) -> tuple[dict[int, Record], set[int]]:
    """A reply may repeat, in any words, what its episode was told or shown, and its lesson passes that on.

    Other statements that were drawn from the same message stay.
    """
    db, told, fresh = namespace.db, set[str](), records
    reached = [event.episode_id for event in namespace.events(f"id {AMONG}", listed(events))]
    answers = db.column(f"SELECT id FROM events WHERE answers {AMONG}", listed(events))
    fresh = fresh | {record.id: record for record in namespace.drawn_from(answers)}
    while fresh or reached:
        records = records | fresh
        reached += [record.episode_id for record in fresh.values()]
        reached += db.column(f"SELECT episode FROM uses WHERE record {AMONG}", listed(fresh))
        told |= (new := {episode for episode in reached if episode} - told)
        made = namespace.get(namespace.ids(f"episode {AMONG} AND kind NOT {AMONG}", listed(new), listed(STATEMENTS)))
        fresh, reached = {key: record for key, record in made.items() if key not in records}, []
    db.run("INSERT OR IGNORE INTO forgotten SELECT ?, value FROM json_each(?)", namespace.number, listed(told))
    replies = f"SELECT id FROM events WHERE space = ? AND episode {AMONG} AND role = 'assistant'"
    return records, {*events, *answers, *db.column(replies, namespace.number, listed(told))}


def _erase(namespace: Namespace, found: dict[int, Record], events: set[int]) -> Erased:
    db, records, ids, going = namespace.db, list(found.values()), listed(found), listed(events)
    episodes = db.column(f"SELECT episode FROM uses WHERE record {AMONG}", ids)
    messages = tuple(event.text for event in namespace.events(f"id {AMONG} ORDER BY id", going))
    episodes += db.column(f"SELECT episode FROM events WHERE id {AMONG}", going)
    episodes += [record.episode_id for record in records]
    _erase_corrections(namespace, replies=namespace.events(f"id {AMONG} AND answers", going))
    for record in sorted(records, key=lambda record: record.id):
        _erase_record(namespace, namespace.one(record.id) or record)
    db.run(f"DELETE FROM events WHERE id {AMONG}", going)
    db.run(f"DELETE FROM sources WHERE event {AMONG}", going)
    db.run(f"DELETE FROM chores WHERE space = ? AND item {AMONG}", namespace.number, going)
    if records or events:
        db.set_note(_UNSCRUBBED, "1")
    return Erased(
        records=tuple(sorted(found)),
        events=len(events),
        texts=tuple(dict.fromkeys(found[key].text for key in sorted(found))),
        episode_ids=tuple(sorted(filter(None, set(episodes)))),
        messages=messages,
    )


def _erase_corrections(namespace: Namespace, replies: Collection[Event]) -> None:
    """A record from format 1 may quote the start of a reply, on one line, as its correction."""
    texts = [" ".join(reply.text.split()) for reply in replies]
    query = "SELECT DISTINCT correction FROM standings WHERE space = ? AND correction IS NOT NULL"
    for correction in namespace.db.column(query, namespace.number) if texts else ():
        if any(text.startswith(correction.removesuffix("…")) for text in texts):
            update = "UPDATE standings SET correction = ? WHERE space = ? AND correction = ?"
            namespace.db.run(update, GONE, namespace.number, correction)


def _erase_record(namespace: Namespace, record: Record) -> None:
    """What it replaced now leads to its successor, or, with none, is current again."""
    db = namespace.db
    for earlier in namespace.predecessors([record.id]):
        state = earlier.state if record.successor else "current"
        namespace.stand(
            replace(earlier, state=state, successor=record.successor, merged=earlier.merged and record.merged)
        )
    db.run("INSERT INTO words (words, rowid, text) VALUES ('delete', ?, ?)", namespace.word_row(record.id), record.text)
    for table, column in (("records", "id"), ("standings", "record"), ("sources", "record"), ("uses", "record")):
        db.run(f"DELETE FROM {table} WHERE {column} = ?", record.id)
    # This tells the indexes in RAM.
    db.insert("standings", None, namespace.number, record.id, "erased", None, False, False, None)
