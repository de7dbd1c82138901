"""Turn events into records. Each step is one small transaction, so the work can stop, or die, between any two."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from rolltap.memory.consolidation.passages import passages
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.store.forget import expire, expiring, is_unscrubbed, scrub
from rolltap.memory.store.namespace import Namespace, Vector
from rolltap.memory.types import Event, Kind, Record, order_of

OUTPUT_PASSAGES = 8  # that are kept of a long reply or a tool's output, from its two ends
SAME_TEXT = 0.99  # a cosine that equal texts reach, though vectors are stored at half precision

Step = Callable[[], None]

_ACKNOWLEDGEMENT = re.compile(
    r"(\W*\b(ok|okay|noted|got it|sure|understood|will do|thanks|done)\b){1,3}\W*", re.IGNORECASE
)


def steps(memory_file: MemoryFile, namespace: Namespace) -> Iterator[Step]:
    """Yield steps until nothing is left. Do each before taking the next."""
    while event_ids := namespace.waiting(1):
        yield partial(draw, memory_file, namespace, event_ids[0])


def waiting_step(memory_file: MemoryFile) -> Step | None:
    """Find a step of any namespace. Erasing comes first."""
    if number := next(iter(expiring(memory_file.db)), None):
        return partial(expire, Namespace(memory_file.db, number))
    if is_unscrubbed(memory_file.db):
        return partial(scrub, memory_file.db)
    number = memory_file.db.value("SELECT space FROM chores LIMIT 1")
    return next(steps(memory_file, Namespace(memory_file.db, number)), None) if number else None


def draw(memory_file: MemoryFile, namespace: Namespace, event_id: int) -> None:
    """Make a record of each passage of an event, word for word."""
    drawn = []
    for event in namespace.events("id = ?", event_id):
        for text in _kept_passages(event):
            vectors = memory_file.models.embed_passage(text)
            drawn.append((event, text, vectors, lookalikes(memory_file, namespace, vectors)))
    with namespace.db.writing():
        if not namespace.finish(event_id):
            return
        for event, text, vectors, alike_ids in drawn:
            kind: Kind = "reply" if event.role == "assistant" else "message"
            merge_repeats(namespace, namespace.add_record(kind, text, vectors, event), alike_ids)


def lookalikes(memory_file: MemoryFile, namespace: Namespace, vectors: Vector) -> list[int]:
    """Find the records that may have the same text as the passage with these vectors."""
    with memory_file.index(namespace) as index:
        return [key for key, cosine in index.nearest(vectors[0], count=16).items() if cosine >= SAME_TEXT]


def merge_repeats(namespace: Namespace, record_id: int, alike_ids: list[int]) -> None:
    """Where a speaker has said the very same again, let the later record stand for the earlier."""
    for other in namespace.get(alike_ids).values():
        own = namespace.one(record_id)
        if not own or other.successor or other.kind == "lesson" or not _says_the_same(own, other):
            continue
        earlier, later = sorted((own, other), key=order_of)
        if _outlasts(later, earlier):
            namespace.stand(replace(earlier, state="superseded", successor=later.id, merged=True))


def _kept_passages(event: Event) -> list[str]:
    if event.role == "assistant" and _ACKNOWLEDGEMENT.fullmatch(event.text):
        return []
    found = list(dict.fromkeys(passages(event.text)))
    if event.role == "user" or len(found) <= OUTPUT_PASSAGES:
        return found
    return found[: OUTPUT_PASSAGES // 2] + found[-OUTPUT_PASSAGES // 2 :]


def _says_the_same(one: Record, other: Record) -> bool:
    """A record that was written directly is kept apart from a conversation's, which recall may withhold."""
    same_source = one.role == other.role and (one.episode_id is None) == (other.episode_id is None)
    return same_source and one.text.split() == other.text.split()


def _outlasts(later: Record, earlier: Record) -> bool:
    return not later.expires or bool(earlier.expires and earlier.expires <= later.expires)
