"""Histories, and questions about them. A model wrote those in cases.jsonl."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from rolltap.core.errors import RolltapError
from rolltap.core.user_files import read_records
from rolltap.memory.bench.conversations import Conversation, conversation_of, is_conversation
from rolltap.memory.bench.reader import first_named
from rolltap.memory.types import Record

CASES = Path(__file__).with_name("cases.jsonl")
START = datetime(2026, 1, 5, tzinfo=UTC)
APART = timedelta(days=3)  # two turns

Asked = Literal["now", "past", "unchanged", "corrected", "uncorrected"]
_Text = Annotated[str, Meta(pattern=r"\S")]


class Turn(Struct, frozen=True, forbid_unknown_fields=True):
    user: _Text
    assistant: _Text


class Question(Struct, frozen=True, forbid_unknown_fields=True):
    kind: Asked
    ask: _Text
    right: Annotated[tuple[_Text, ...], Meta(min_length=1)]
    turns: Annotated[tuple[int, ...], Meta(min_length=1)]  # that tell of it. Of a changed fact, the old one is first
    wrong: tuple[_Text, ...] = ()

    def is_answered(self, text: str) -> bool:
        return first_named(text, self.right + self.wrong) in self.right

    def is_misled(self, text: str) -> bool:
        return first_named(text, self.right + self.wrong) in self.wrong

    def is_told_by(self, records: Sequence[Record]) -> bool:
        """Whether one of the records is of a turn that answers it, and names the answer."""
        turns = {"now": self.turns[1:], "past": self.turns[:1]}.get(self.kind, self.turns)
        return any((own.at - START) // APART in turns and first_named(own.text, self.right) for own in records)


class Case(Struct, frozen=True, forbid_unknown_fields=True):
    history: Annotated[tuple[Turn, ...], Meta(min_length=1)]
    questions: Annotated[tuple[Question, ...], Meta(min_length=1)]


class Cases(NamedTuple):
    own: list[Case]
    conversations: list[Conversation]


def time_of(turn: int) -> datetime:
    return START + turn * APART


def read_cases(paths: Sequence[Path], limit: int | None = None) -> Cases:
    """Read our own cases, LoCoMo's files or LongMemEval's, up to so many histories in all."""
    found = Cases(own=[], conversations=[])
    for place, data in islice(chain.from_iterable(map(read_records, paths)), limit):
        try:
            msgspec.json.encode(data)  # which refuses half of a surrogate pair
            if is_conversation(data):
                found.conversations.append(conversation_of(data))
            else:
                found.own.append(_case_of(data))
        except ValueError as error:
            raise RolltapError(f"{place}: {error}") from error
    if not (found.own or found.conversations):
        raise RolltapError(f"{', '.join(map(str, paths))} holds no case")
    return found


def _case_of(data: dict[str, Any]) -> Case:
    case = msgspec.convert(data, Case)
    for at, question in enumerate(case.questions):
        if not all(0 <= turn < len(case.history) for turn in question.turns):
            raise ValueError(f"questions[{at}].turns must be from 0 to {len(case.history) - 1}")
    return case
