"""What a search knows of its question."""

import re
from typing import NamedTuple

from rolltap.memory.store.file import MemoryFile
from rolltap.memory.store.namespace import Vector
from rolltap.memory.types import View

# The past tense is no sign of the past view: "What was my best time?" asks for the latest.
_FORMERLY = re.compile(
    r"\b((?<!\bis )(?<!\bare )used to|did \w+ use to|start(ed)? out|(my|our|the) (old|earlier)"
    r"|(previous|former|original|initial)(ly)?|at first|back then|in the past)\b"
)
_BEFORE = re.compile(r"\b(before|earlier|once|prior)\b")
_STILL_HOLDS = re.compile(r"\b(is|are|do|does|must|should|can|will|say|said|tell|told|mention(ed)?)\b")


class Question(NamedTuple):
    text: str
    vector: Vector
    view: View
    sounds_general: bool  # it is worded like a question of general knowledge
    faults: list[str]  # that its searches went on in spite of


def question(memory_file: MemoryFile, text: str, view: View | None = None) -> Question:
    vector, sounds_general = memory_file.models.read_question(text)
    return Question(text, vector, view or view_of(text), sounds_general, faults=[])


def view_of(text: str) -> View:
    text = text.lower()
    if _FORMERLY.search(text) or (_BEFORE.search(text) and not _STILL_HOLDS.search(text)):
        return "past"
    return "present"
