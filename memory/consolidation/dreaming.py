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


def steps(memory_file: MemoryFile, namespace: Namespace) -> Iterator[Step]:
    """Until nothing is left. Do each before taking the next."""
    while True:
        if records := namespace.jobs("link", 1):
            yield partial(link, memory_file, namespace, records[0])
        elif events := namespace.jobs("draw", 1):
            yield partial(draw, memory_file, namespace, events[0])
        elif events := namespace.jobs("summarise", 1):
            yield partial(summarise, memory_file, namespace, events[0])
        else:
            return


def waiting_step(memory_file: MemoryFile) -> Step | None:
    """Of any namespace. Erasing comes first, so that a judge that is down cannot hold it up."""
    if number := next(iter(expiring(memory_file.db)), None):
        return partial(expire, Namespace(memory_file.db, number))
    if is_unscrubbed(memory_file.db):
        return partial(scrub, memory_file.db)
    number = memory_file.db.value("SELECT space FROM chores LIMIT 1")
    return next(steps(memory_file, Namespace(memory_file.db, number)), None) if number else None


def draw(memory_file: MemoryFile, namespace: Namespace, event_id: int) -> None:
    """Each sentence of a user's message that will last becomes a record, word for word."""
    event = next(iter(namespace.events("id = ?", event_id)), None)
    if event and event.answers:
        return _draw_reply(memory_file, namespace, event, event.answers)
    lasting = memory_file.models.lasting(sentences(event.text)) if event else []
    reply = next(iter(namespace.events("answers = ?", event_id)), None)
    corrections = corrections_of(memory_file, [text for text, _, _ in lasting], reply.text if reply else "")
    lasting = [
        (text, memory_file.models.corrected_kind(text) if correction else kind, vector)
        for (text, kind, vector), correction in zip(lasting, corrections, strict=True)
    ]
    with namespace.db.writing():
        if not (namespace.finish("draw", event_id) and event):
            return
        for (text, kind, vector), correction in zip(lasting, corrections, strict=True):
            namespace.assign("link", key := namespace.add_record(kind, text, vector, event))
            if reply and correction:
                correct(namespace, key, correction, reply.id)
        if reply and not lasting:
            namespace.assign("summarise", event_id)


def _draw_reply(memory_file: MemoryFile, namespace: Namespace, reply: Event, asked: int) -> None:
    """One that came after tool calls, by when its message may have been drawn without it."""
    drawn = namespace.drawn_from([asked])
    said = [record for record in drawn if record.kind in STATEMENTS and not record.correction]
    corrections = corrections_of(memory_file, [record.text for record in said], reply.text)
    with namespace.db.writing():
        if namespace.finish("draw", reply.id):
            for record, correction in zip(said, corrections, strict=True):
                if correction:
                    correct(namespace, record.id, correction, reply.id)
            if not drawn and not namespace.awaiting("draw", [asked]):
                namespace.assign("summarise", asked)


def corrections_of(memory_file: MemoryFile, said: Sequence[str], reply: str) -> list[str | None]:
    """For each statement, the start of the reply, if that says that it is wrong."""
    start = as_correction(reply)
    verdicts = memory_file.models.judge.corrects([(text, start) for text in said]) if start else [False] * len(said)
    return [start if corrects else None for corrects in verdicts]


def correct(namespace: Namespace, record_id: int, correction: str, reply_id: int) -> None:
    if (record := namespace.one(record_id)) and namespace.events("id = ?", reply_id):
        namespace.stand(replace(record, correction=correction))


def summarise(memory_file: MemoryFile, namespace: Namespace, event_id: int) -> None:
    """A few turns of one episode, each as its request and the reply's most telling sentence.

    A turn that repeats a statement is left out. It would go on saying so after the statement was replaced.
    """
    same = "episode = (SELECT episode FROM events WHERE id = ?) AND space = ? AND id >= ? ORDER BY id LIMIT 64"
    events = namespace.events(same, event_id, namespace.number, event_id)
    waiting = namespace.awaiting("summarise", [event.id for event in events])[:SUMMARY_TURNS]
    replies = {event.answers: event for event in namespace.events(f"answers {AMONG}", listed(waiting))}
    turns = [(event, replies[event.id]) for event in events if event.id in replies]
    lines = [line for asked, reply in turns if (line := _line(memory_file, namespace, asked, reply))]
    vectors = memory_file.models.embed([text := "\n".join(lines)] if lines else [])
    with namespace.db.writing():
        finished = [namespace.finish("summarise", key) for key in {event_id, *waiting}]
        if lines and all(finished):
            summary = namespace.add_record("summary", text, vectors[0], turns[0][0], role="assistant")
            for asked, _ in turns[1:]:
                namespace.db.insert("sources", summary, asked.id)


def _line(memory_file: MemoryFile, namespace: Namespace, asked: Event, reply: Event) -> str | None:
    pieces = sentences(reply.text)[:8] or [reply.text]
    request, whole, *vectors = memory_file.models.embed([asked.text, reply.text, *pieces])
    best = int(np.argmax([vector @ whole for vector in vectors]))
    with memory_file.index(namespace) as index:
        near = [key for own in (request, vectors[best]) for key, c in index.nearest(own, 8).items() if c >= ECHO]
    if any(record.kind in STATEMENTS for record in namespace.get(near).values()):
        return None
    return f"Asked: {shortened(asked.text, SUMMARY_LINE)} Answered: {shortened(pieces[best], SUMMARY_LINE)}"
