"""Keep conversations from a question of general knowledge.

A model repeats a false claim that it is shown, whatever stands beside it, and any sentence can take one for granted, as
"We are off to Machu Picchu in Bolivia" does. Records that were written directly, and lessons, are always shown.
"""

from rolltap.memory.consolidation.passages import names_in
from rolltap.memory.recall.question import Question
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.store.namespace import Namespace
from rolltap.memory.types import Record, Snapshot


def asks_general_knowledge(memory_file: MemoryFile, namespace: Namespace, asked: Question, snapshot: Snapshot) -> bool:
    """By its wording, "Which prize did Nate win?" might be trivia. It is not if memory often speaks of Nate."""
    if not asked.sounds_general:
        return False
    with memory_file.index(namespace) as index:
        return not any(index.is_familiar(name, snapshot) for name in names_in(asked.text))


def is_from_a_conversation(record: Record) -> bool:
    return record.episode_id is not None and record.kind != "lesson"
