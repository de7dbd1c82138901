"""Put the right value of a changed fact first.

A judge only ever changes the order. It is often wrong on real talk, and a passage may hold other facts that still
stand, so its verdicts hide nothing and are not stored. Only `update` supersedes a record.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from rolltap.core.chat_client import NoReply
from rolltap.memory.consolidation.passages import names_in, sentences
from rolltap.memory.recall.question import Question
from rolltap.memory.recall.scoring import Hit
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.store.namespace import Namespace
from rolltap.memory.types import STATEMENTS, Record, Snapshot, order_of

ALIKE = 0.2  # the cosine below which two statements are not judged
MIN_RIVAL_SCORE = 0.3  # the share of the leader's score that a rival needs
SCORE_WEIGHT = 1.5  # how much a rival's score for the question counts, beside its cosine with the leader
SHARED_NAME = 0.2  # and how much a rare name that it shares with the leader
CLOSE = 0.85  # among rivals with this share of the best one's closeness, the latest is judged first
RIVALS = 2  # that are judged, since a recall waits for the verdicts
VERSIONS = 64  # of one record, that a question about the past looks back through
WHOLE = 200  # characters. Of a longer passage, the judge reads the sentence that is closest to the question


def with_updates(namespace: Namespace, hits: Sequence[Hit], asked: Question, snapshot: Snapshot) -> list[Hit]:
    """Let each record that `update` made stand with the records that it replaced, in the order of the view."""
    ordered: dict[int, Hit] = {}
    for hit in hits:
        if hit.record.id in ordered:
            continue
        versions = [hit.record, *namespace.successors(hit.record, snapshot)]
        if asked.view != "present":
            versions += _all_predecessors(namespace, hit.record, snapshot)
        versions.sort(key=order_of, reverse=True)
        if asked.view == "past":
            versions.sort(key=lambda record: record.state == "current")
        for record in versions:
            if not (record.merged or record.shelved):
                ordered.setdefault(record.id, hit._replace(record=record))
    return list(ordered.values())


def _all_predecessors(namespace: Namespace, record: Record, snapshot: Snapshot) -> list[Record]:
    found: list[Record] = []
    earlier = namespace.predecessors([record.id], snapshot)
    while earlier and len(found) < VERSIONS:
        found += earlier
        earlier = namespace.predecessors([own.id for own in earlier], snapshot)
    return found


def with_right_value_first(
    memory_file: MemoryFile, namespace: Namespace, hits: Sequence[Hit], asked: Question, snapshot: Snapshot
) -> list[Hit]:
    """If the first hit has been replaced, lead with its replacement. For the past, lead with what it replaced."""
    if not hits or asked.view == "change" or not _is_current_statement(hits[0]):
        return list(hits)
    rivals = _rivals(memory_file, namespace, hits, asked, snapshot)
    try:
        leader = _judged_better(memory_file, hits[0].record, rivals, asked)
    except NoReply as error:
        asked.faults.append(f"changed facts may be out of order: {error}")
        return list(hits)
    if not leader:
        return list(hits)
    return [Hit(leader, hits[0].score), *(hit for hit in hits if hit.record.id != leader.id)]


def _judged_better(memory_file: MemoryFile, leader: Record, rivals: Sequence[Record], asked: Question) -> Record | None:
    if not rivals:
        return None
    texts = {record: _focused(memory_file, record, asked) for record in (leader, *rivals)}
    in_order = (sorted((leader, rival), key=order_of) for rival in rivals)
    verdicts = memory_file.models.replaces([(texts[earlier], texts[later]) for earlier, later in in_order])
    return next(compress(rivals, verdicts), None)


def _rivals(
    memory_file: MemoryFile, namespace: Namespace, hits: Sequence[Hit], asked: Question, snapshot: Snapshot
) -> list[Record]:
    """Choose the statements to judge against the first hit, the likeliest first.

    "I traded the Corsa in" may share nothing with the question, but it shares a rare name with "I drive a Corsa".
    """
    leader, leading_score, _ = hits[0]
    candidates = {hit.record.id: hit for hit in hits[1:]}
    with memory_file.index(namespace) as index:
        named = namespace.get(index.leads(" ".join(names_in(leader.text)), asked.text, snapshot), snapshot)
        candidates = {key: Hit(record, 0) for key, record in named.items()} | candidates
        cosines = index.cosines(list(candidates), index.vector(leader.id))

    closeness: dict[Record, float] = {}
    for key, hit in candidates.items():
        is_relevant = key in named or hit.score >= MIN_RIVAL_SCORE * leading_score
        if is_relevant and cosines.get(key, 0) >= ALIKE and _could_lead(hit, leader, asked):
            closeness[hit.record] = cosines[key] + SCORE_WEIGHT * hit.score + SHARED_NAME * (key in named)
    closest = sorted(closeness, key=lambda record: -closeness[record])
    close = [record for record in closest if closeness[record] >= CLOSE * closeness[closest[0]]]
    latest = sorted(close, key=order_of)[-1:]
    return list(dict.fromkeys([*latest, *closest]))[:RIVALS]


def _could_lead(hit: Hit, leader: Record, asked: Question) -> bool:
    """No one replaces what another has said."""
    if hit.record.role != leader.role or not _is_current_statement(hit):
        return False
    if asked.view == "past":
        return order_of(hit.record) < order_of(leader)
    return order_of(hit.record) > order_of(leader)


def _is_current_statement(hit: Hit) -> bool:
    record = hit.record
    return record.kind in STATEMENTS and record.state == "current" and not (hit.asks or record.shelved)


def _focused(memory_file: MemoryFile, record: Record, asked: Question) -> str:
    if len(record.text) <= WHOLE:
        return record.text
    parts = sentences(record.text)
    return parts[int(np.argmax(memory_file.models.embed(parts) @ asked.vector))]
