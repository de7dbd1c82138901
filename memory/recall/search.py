"""Rank records for a question, in the view that it asks for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rolltap.core.chat_client import NoReply
from rolltap.memory.consolidation.dreaming import draw
from rolltap.memory.consolidation.linking import link
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.store.forget import expire
from rolltap.memory.store.namespace import LATEST, Namespace, Vector
from rolltap.memory.types import Record, Snapshot, State, View, order_of

WORDS = 0.2  # what holding all of a query's words adds to a cosine
SUMMARY = 0.1  # what a summary gives up to a statement
HISTORY = 0.1  # what a fact that has changed gains in a question about the past
FRESH_EVENTS = 8  # that a search draws records from, so that it does not wait for a dream
FRESH_LINKS = 6

_CANDIDATES = 24
_MAX_STEPS = 64  # back along one fact's history
_FIRST: dict[View, tuple[State, ...]] = {
    "present": ("current", "transition", "superseded"),
    "past": ("superseded", "transition", "current"),
    "change": ("transition", "superseded", "current"),
}


class Hit(NamedTuple):
    record: Record
    score: float  # of the best record in its fact's history
    fits: bool  # the view asks for it


class Question(NamedTuple):
    text: str
    vector: Vector
    view: View
    general: bool  # it asks for general knowledge
    faults: list[str]  # that its searches went on in spite of


def question(memory_file: MemoryFile, text: str, view: View | None = None) -> Question:
    vector, asked, general = memory_file.models.asking(text)
    return Question(text, vector, view or asked, general, [])


@contextmanager
def _unless_judge_is_down(asked: Question) -> Iterator[None]:
    """What waits for a chat judge stays queued."""
    try:
        yield
    except NoReply as error:
        asked.faults.append(f"the latest messages are not yet in memory: {error}")


def search(
    memory_file: MemoryFile, namespace: Namespace, asked: Question, count: int, snapshot: Snapshot = LATEST
) -> list[Hit]:
    """Best first. There may be more than `count`."""
    expire(namespace)
    if snapshot is LATEST and namespace.jobs("draw", 1):
        with memory_file.turn(namespace), _unless_judge_is_down(asked):
            for event_id in namespace.jobs("draw", FRESH_EVENTS, newest=True):
                draw(memory_file, namespace, event_id)
    scores = _scores(memory_file, namespace, asked, count + _CANDIDATES, snapshot)
    if snapshot is LATEST and not asked.faults and (unlinked := namespace.awaiting("link", list(scores)[:FRESH_LINKS])):
        with memory_file.turn(namespace), _unless_judge_is_down(asked):
            for record_id in namespace.awaiting("link", unlinked):
                link(memory_file, namespace, record_id)
    histories = _histories(namespace, scores, asked.view, snapshot)
    hits = [hit for history in histories for hit in _viewed(history, scores, asked.view)]
    return sorted(hits, key=lambda hit: (asked.view == "present" and not hit.fits, -hit.score))


def leads(
    memory_file: MemoryFile, namespace: Namespace, asked: Question, record: Record, snapshot: Snapshot
) -> list[Record]:
    """The current records that a rare word of this one leads to, the closest to the question first."""
    with memory_file.index(namespace) as index:
        found = namespace.get(index.leads(record.text, asked.text, snapshot) - {record.id}, snapshot)
        cosines = index.cosines([r.id for r in found.values() if r.state == "current" and not r.shelved], asked.vector)
    return [found[key] for key in sorted(cosines, key=lambda key: -cosines[key]) if key in found]


def _scores(
    memory_file: MemoryFile, namespace: Namespace, asked: Question, count: int, snapshot: Snapshot
) -> dict[int, float]:
    with memory_file.index(namespace) as index:
        if not (cosines := index.nearest(asked.vector, count, snapshot)):
            return {}
        shares = index.matching(asked.text, count, snapshot)
        cosines |= index.cosines([key for key in shares if key not in cosines], asked.vector)
    scores = {key: cosine + WORDS * shares.get(key, 0) for key, cosine in cosines.items()}
    return dict(sorted(scores.items(), key=lambda item: -item[1]))


def _histories(namespace: Namespace, scores: dict[int, float], view: View, snapshot: Snapshot) -> list[list[Record]]:
    """The records found, with those that they lead to, grouped by the one that they end on."""
    records = fresh = namespace.get(scores, snapshot)
    while missing := {r.successor for r in fresh.values() if r.successor and r.successor not in records}:
        records = records | (fresh := namespace.get(missing, snapshot))
    fresh = records
    for _ in range(_MAX_STEPS if view != "present" else 0):
        if not (fresh := {r.id: r for r in namespace.predecessors(list(fresh), snapshot) if r.id not in records}):
            break
        records = records | fresh
    ends: dict[int, int] = {}
    histories: dict[int, list[Record]] = {}
    for record in sorted(records.values(), key=order_of, reverse=True):  # a successor is always the later
        ends[record.id] = ends.get(record.successor or 0, record.id)
        if not record.shelved:
            histories.setdefault(ends[record.id], []).append(record)
    return list(histories.values())


def _viewed(history: list[Record], scores: dict[int, float], view: View) -> list[Hit]:
    """The history comes newest first. Any of its records can match a question on behalf of the rest."""
    head, shown = history[0], [record for record in history if not record.merged]
    score = max(scores.get(record.id, -1) for record in history) - SUMMARY * (head.kind == "summary")
    if view != "present" and any(record.state == "superseded" for record in shown):
        shown.sort(key=lambda r: _FIRST[view].index(r.state))
        # Asked about the past and shown both, a small model gives the present, whatever the labels say.
        return [Hit(r, score + HISTORY, view == "change" or r.state == "superseded") for r in shown]

    def fits(record: Record) -> bool:
        tells_more = record.successor == head.id and scores.get(record.id, -1) > scores.get(head.id, -1)
        return record.state == "current" or (record.state == "transition" and tells_more)

    return [Hit(r, score, fits(r)) for r in sorted(shown, key=lambda r: _FIRST["present"].index(r.state))]
