"""Keep conversations from a question of general knowledge.

A model repeats a false claim that it is shown, whatever stands beside it, and any sentence can take one for granted, as
"We are off to Machu Picchu in Bolivia" does. Records that were written directly, and lessons, are always shown.
"""

import re

from rolltap.memory.recall.question import Question
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.store.namespace import Namespace
from rolltap.memory.types import Record, Snapshot

_NAME = re.compile(r"(?<=[^.!?:\s] )[A-Z][a-z]+")  # not a sentence's first word


def asks_general_knowledge(memory_file: MemoryFile, namespace: Namespace, asked: Question, snapshot: Snapshot) -> bool:
    """By its wording, "Which prize did Nate win?" might be trivia. It is not if memory often speaks of Nate."""
    if not asked.sounds_general:
        return False
    with memory_file.index(namespace) as index:
        return not any(index.is_familiar(name, snapshot) for name in set(_NAME.findall(asked.text)))


def is_from_a_conversation(record: Record) -> bool:
    return record.episode_id is not None and record.kind != "lesson"
