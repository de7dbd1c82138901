"""Histories, and questions about them. A model wrote those in cases.jsonl."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from rolltap.core.errors import RolltapError
from rolltap.core.user_files import read_records
from rolltap.memory.bench.reader import first_named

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

    def is_told_by(self, turn: int, text: str) -> bool:
        """Whether a record of this turn is the one to rank first."""
        wanted = {"now": self.turns[1:], "past": self.turns[:1]}.get(self.kind, self.turns)
        return turn in wanted and bool(first_named(text, self.right))


class Case(Struct, frozen=True, forbid_unknown_fields=True):
    history: Annotated[tuple[Turn, ...], Meta(min_length=1)]
    questions: Annotated[tuple[Question, ...], Meta(min_length=1)]


def time_of(turn: int) -> datetime:
    return START + turn * APART


def read_cases(path: Path) -> list[Case]:
    cases = []
    for place, data in read_records(path):
        try:
            msgspec.json.encode(case := msgspec.convert(data, Case))
        except (msgspec.ValidationError, UnicodeError) as error:
            raise RolltapError(f"{place}: {error}") from error
        for at, question in enumerate(case.questions):
            if not all(0 <= turn < len(case.history) for turn in question.turns):
                raise RolltapError(f"{place}: questions[{at}].turns must be from 0 to {len(case.history) - 1}")
        cases.append(case)
    if not cases:
        raise RolltapError(f"{path} holds no case")
    return cases
