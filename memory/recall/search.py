"""Rank records for a question."""

from rolltap.memory.consolidation.dreaming import draw
from rolltap.memory.recall.changes import with_right_value_first, with_updates
from rolltap.memory.recall.question import Question
from rolltap.memory.recall.scoring import Hit, scored
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.store.forget import expire
from rolltap.memory.store.namespace import LATEST, Namespace
from rolltap.memory.types import Record, Snapshot

FRESH_EVENTS = 16  # that a search draws records from, so that it does not wait for a dream
USER_LEADS = 0.5  # the share of the best score with which a statement of the user's goes before all else


def search(
    memory_file: MemoryFile, namespace: Namespace, asked: Question, count: int, snapshot: Snapshot = LATEST
) -> list[Hit]:
    """Give the best records first. There may be more than `count`."""
    return ordered(memory_file, namespace, matches(memory_file, namespace, asked, count, snapshot), asked, snapshot)


def matches(
    memory_file: MemoryFile, namespace: Namespace, asked: Question, count: int, snapshot: Snapshot
) -> list[Hit]:
    """Bring the namespace up to date, and score its records. Their order takes no account of changes."""
    expire(namespace)
    if snapshot is LATEST and namespace.waiting(1):
        with memory_file.turn(namespace):
            for event_id in namespace.waiting(FRESH_EVENTS, newest=True):
                draw(memory_file, namespace, event_id)
    return scored(memory_file, namespace, asked, count, snapshot)


def ordered(
    memory_file: MemoryFile, namespace: Namespace, hits: list[Hit], asked: Question, snapshot: Snapshot
) -> list[Hit]:
    hits = with_updates(namespace, _with_user_first(hits), asked, snapshot)
    return with_right_value_first(memory_file, namespace, hits, asked, snapshot)


def leads(
    memory_file: MemoryFile, namespace: Namespace, asked: Question, record: Record, snapshot: Snapshot
) -> list[Record]:
    """Find the current records that a rare word of this one leads to, the closest to the question first."""
    with memory_file.index(namespace) as index:
        found = namespace.get(index.leads(record.text, asked.text, snapshot) - {record.id}, snapshot)
        current = [key for key, other in found.items() if other.state == "current" and not other.shelved]
        cosines = index.cosines(current, asked.vector)
    return [found[key] for key in sorted(cosines, key=lambda key: -cosines[key])]


def _with_user_first(hits: list[Hit]) -> list[Hit]:
    """A reply may echo a value that has since changed, and a tool may print anyone's words."""
    if not hits or hits[0].record.kind == "lesson":
        return hits
    best = hits[0].score
    for hit in hits:
        if hit.record.role == "user" and not hit.asks and hit.score >= USER_LEADS * best:
            return [hit, *(other for other in hits if other is not hit)]
    return hits
