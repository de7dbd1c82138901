"""What a search knows of its question."""

import re
from typing import NamedTuple

from rolltap.memory.store.file import MemoryFile
from rolltap.memory.store.namespace import Vector
from rolltap.memory.types import View

# The past tense is no sign of it: "What was my best time?" asks for the latest.
_ABOUT_THE_PAST = re.compile(
    r"\b(used? to|previous(ly)?|former(ly)?|original(ly)?|initial(ly)?|prior|at first|back then|in the past"
    r"|(my|our|the) (old|earlier))\b|\b(did|was|were|had)\b.*\b(before|earlier|once)\b",
    re.IGNORECASE,
)


class Question(NamedTuple):
    text: str
    vector: Vector
    view: View
    general: bool  # it asks for general knowledge
    faults: list[str]  # that its searches went on in spite of


def question(memory_file: MemoryFile, text: str, view: View | None = None) -> Question:
    vector, general = memory_file.models.read_question(text)
    return Question(text, vector, view or view_of(text), general, faults=[])


def view_of(text: str) -> View:
    return "past" if _ABOUT_THE_PAST.search(text) else "present"
