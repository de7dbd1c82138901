"""Turn events into records. Each step is one small transaction, so the work can stop, or die, between any two."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from rolltap.memory.consolidation.linking import link
from rolltap.memory.consolidation.sentences import as_correction, sentences, shortened
from rolltap.memory.store.database import AMONG, listed
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.store.forget import expire, expiring, is_unscrubbed, scrub
from rolltap.memory.store.namespace import Namespace
from rolltap.memory.types import STATEMENTS, Event

SUMMARY_LINE = 200  # characters
SUMMARY_TURNS = 4
ECHO = 0.55  # the cosine from which a sentence is taken to repeat a statement

Step = Callable[[], None]


def steps(bank: MemoryFile, space: Namespace) -> Iterator[Step]:
    """Until nothing is left. Do each before taking the next."""
    while True:
        if records := space.chores("link", 1):
            yield partial(link, bank, space, records[0])
        elif events := space.chores("draw", 1):
            yield partial(draw, bank, space, events[0])
        elif events := space.chores("summarise", 1):
            yield partial(summarise, bank, space, events[0])
        else:
            return


def waiting_step(bank: MemoryFile) -> Step | None:
    """Of any namespace. Erasing comes first, so that a judge that is down cannot hold it up."""
    if number := next(iter(expiring(bank.db)), None):
        return partial(expire, Namespace(bank.db, number))
    if is_unscrubbed(bank.db):
        return partial(scrub, bank.db)
    number = bank.db.value("SELECT space FROM chores LIMIT 1")
    return next(steps(bank, Namespace(bank.db, number)), None) if number else None


def draw(bank: MemoryFile, space: Namespace, event_id: int) -> None:
    """Each sentence of a user's message that will last becomes a record, word for word."""
    event = next(iter(space.events("id = ?", event_id)), None)
    if event and event.answers:
        return _draw_reply(bank, space, event, event.answers)
    lasting = bank.models.lasting(sentences(event.text)) if event else []
    reply = next(iter(space.events("answers = ?", event_id)), None)
    corrections = corrections_of(bank, [text for text, _, _ in lasting], reply.text if reply else "")
    lasting = [
        (text, bank.models.corrected_kind(text) if correction else kind, vector)
        for (text, kind, vector), correction in zip(lasting, corrections, strict=True)
    ]
    with space.db.writing():
        if not (space.finish("draw", event_id) and event):
            return
        for (text, kind, vector), correction in zip(lasting, corrections, strict=True):
            space.assign("link", key := space.add_record(kind, text, vector, event))
            if reply and correction:
                correct(space, key, correction, reply.id)
        if reply and not lasting:
            space.assign("summarise", event_id)


def _draw_reply(bank: MemoryFile, space: Namespace, reply: Event, asked: int) -> None:
    """One that came after tool calls, by when its message may have been drawn without it."""
    drawn = space.drawn_from([asked])
    said = [record for record in drawn if record.kind in STATEMENTS and not record.correction]
    corrections = corrections_of(bank, [record.text for record in said], reply.text)
    with space.db.writing():
        if space.finish("draw", reply.id):
            for record, correction in zip(said, corrections, strict=True):
                if correction:
                    correct(space, record.id, correction, reply.id)
            if not drawn and not space.awaiting("draw", [asked]):
                space.assign("summarise", asked)


def corrections_of(bank: MemoryFile, said: Sequence[str], reply: str) -> list[str | None]:
    """For each statement, the start of the reply, if that says that it is wrong."""
    start = as_correction(reply)
    verdicts = bank.models.judge.corrects([(text, start) for text in said]) if start else [False] * len(said)
    return [start if corrects else None for corrects in verdicts]


def correct(space: Namespace, record_id: int, correction: str, reply_id: int) -> None:
    if (record := space.one(record_id)) and space.events("id = ?", reply_id):
        space.stand(replace(record, correction=correction))


def summarise(bank: MemoryFile, space: Namespace, event_id: int) -> None:
    """A few turns of one episode, each as its request and the reply's most telling sentence.

    A turn that repeats a statement is left out. It would go on saying so after the statement was replaced.
    """
    same = "episode = (SELECT episode FROM events WHERE id = ?) AND space = ? AND id >= ? ORDER BY id LIMIT 64"
    events = space.events(same, event_id, space.number, event_id)
    waiting = space.awaiting("summarise", [event.id for event in events])[:SUMMARY_TURNS]
    replies = {event.answers: event for event in space.events(f"answers {AMONG}", listed(waiting))}
    turns = [(event, replies[event.id]) for event in events if event.id in replies]
    lines = [line for asked, reply in turns if (line := _line(bank, space, asked, reply))]
    vectors = bank.models.embed([text := "\n".join(lines)] if lines else [])
    with space.db.writing():
        finished = [space.finish("summarise", key) for key in {event_id, *waiting}]
        if lines and all(finished):
            summary = space.add_record("summary", text, vectors[0], turns[0][0], role="assistant")
            for asked, _ in turns[1:]:
                space.db.insert("sources", summary, asked.id)


def _line(bank: MemoryFile, space: Namespace, asked: Event, reply: Event) -> str | None:
    pieces = sentences(reply.text)[:8] or [reply.text]
    request, whole, *vectors = bank.models.embed([asked.text, reply.text, *pieces])
    best = int(np.argmax([vector @ whole for vector in vectors]))
    with bank.index(space) as index:
        near = [key for own in (request, vectors[best]) for key, c in index.nearest(own, 8).items() if c >= ECHO]
    if any(record.kind in STATEMENTS for record in space.get(near).values()):
        return None
    return f"Asked: {shortened(asked.text, SUMMARY_LINE)} Answered: {shortened(pieces[best], SUMMARY_LINE)}"
