"""What a call is not shown of a user's claims. However one is labelled, a model that is shown it tends to agree."""

from msgspec.structs import replace

from rolltap.memory.consolidation.sentences import without_clauses, words_of
from rolltap.memory.recall.search import Question
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.types import Record


def is_hearsay(record: Record, asked: Question) -> bool:
    """A claim that slipped by in a conversation.

    Any sentence can take one for granted, as "We are off to Machu Picchu in Bolivia" does. So a question of general
    knowledge is shown none of them, save those that it asks for as no longer true.
    """
    if record.episode_id is None or record.correction or record.kind == "lesson":
        return False
    return record.state == "current" if asked.general else record.kind == "claim" and asked.view == "present"


def without_echo(memory_file: MemoryFile, record: Record, asked: Question) -> Record | None:
    """A correction often names the false answer, as in "Sydney is larger, but…", and a model may then give that."""
    if not record.correction or not (asked.general or (record.kind == "claim" and asked.view == "present")):
        return record
    answers = {word for word in words_of(record.text) - words_of(asked.text) if not memory_file.models.is_common(word)}
    kept = without_clauses(record.correction, answers)
    tells = len(words := words_of(kept)) > 1 or not all(map(memory_file.models.is_common, words))  # more than "No, …"
    return replace(record, kind="claim", correction=kept) if tells else None
