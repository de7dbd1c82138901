"""What a search knows of its question."""

import re
from typing import NamedTuple

from rolltap.memory.store.file import MemoryFile
from rolltap.memory.store.namespace import Vector
from rolltap.memory.types import View

# The past tense alone is no sign of the past view: "What was my best time?" asks for the latest.
_QUESTION = re.compile(r"\?|\A\W*(wh(at|ich|o|ere|en|y)|how|remind|tell)\b")
_PAST_TENSE = re.compile(r"\b(did|was|were|had|ran|\w{2,}[^e]ed)\b")
_PRESENT_TENSE = re.compile(r"\b(is|are|do|does|must|should|will)\b")
_RECOUNTS = re.compile(r"\b(say|said|told|mention(ed)?)\b")  # as in "Which port did I mention earlier?"
_EARLIER = re.compile(
    r"\b(before|earlier|once|prior|used? to|start(ed)? out|(previous|former|original|initial)(ly)?"
    r"|at first|back then|in the past)\b"
)
_MY_FORMER = re.compile(r"\b(my|our) (old|earlier|previous|former|original)\b")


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
    in_the_past_tense = _PAST_TENSE.search(text) and not _PRESENT_TENSE.search(text)
    asks_for_earlier = in_the_past_tense and _EARLIER.search(text) and not _RECOUNTS.search(text)
    return "past" if _QUESTION.search(text) and (asks_for_earlier or _MY_FORMER.search(text)) else "present"
