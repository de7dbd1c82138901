"""Read the files of two public benchmarks of long conversations, LoCoMo and LongMemEval, as published."""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from rolltap.traces.types import Role

_LOCOMO_KINDS = {1: "multi-hop", 2: "temporal", 3: "open-domain", 4: "single-hop"}  # questions of kind 5 have no answer


class Said(NamedTuple):
    session: int
    at: datetime
    role: Role
    text: str


class OpenQuestion(NamedTuple):
    kind: str
    ask: str
    answer: str
    evidence: tuple[Said, ...]


class Conversation(NamedTuple):
    messages: list[Said]  # oldest first
    questions: list[OpenQuestion]
    left_out: int  # questions that have no answer, or whose evidence is not in the conversation


class _LocomoTurn(Struct):
    speaker: str
    dia_id: str
    text: str
    blip_caption: str | None = None


class _LocomoQuestion(Struct):
    question: str
    category: int
    evidence: list[str] = []
    answer: str | int | float | None = None


class _LongMemEvalTurn(Struct):
    role: Literal["user", "assistant"]
    content: str
    has_answer: bool = False


class _LongMemEvalCase(Struct):
    question_id: str
    question_type: str
    question: str
    answer: str | int | float
    haystack_dates: list[str]
    haystack_sessions: list[list[_LongMemEvalTurn]]


def is_conversation(data: Mapping[str, Any]) -> bool:
    return "qa" in data or "haystack_sessions" in data


def conversation_of(data: Mapping[str, Any]) -> Conversation:
    """Convert one object of either file. Raises ValueError for a missing field or a date that does not parse."""
    return _locomo(data) if "qa" in data else _longmemeval(data)


def _locomo(data: Mapping[str, Any]) -> Conversation:
    """Both speakers are people, so both count as the user, under their names."""
    sessions = msgspec.convert(data.get("conversation", data), dict[str, Any])
    by_id = dict(_locomo_messages(sessions))
    listed = msgspec.convert(data["qa"], list[_LocomoQuestion])
    questions = []
    for item in listed:
        ids = re.findall(r"D\d+:\d+", " ".join(item.evidence))  # a few entries hold several
        evidence = tuple(by_id[key] for key in dict.fromkeys(ids) if key in by_id)
        if evidence and item.category in _LOCOMO_KINDS:
            questions.append(OpenQuestion(_LOCOMO_KINDS[item.category], item.question, str(item.answer), evidence))
    return Conversation(list(by_id.values()), questions, left_out=len(listed) - len(questions))


def _locomo_messages(sessions: Mapping[str, Any]) -> Iterator[tuple[str, Said]]:
    numbers = sorted(int(match[1]) for key in sessions if (match := re.fullmatch(r"session_(\d+)", key)))
    for number in numbers:
        at = _time(sessions.get(f"session_{number}_date_time"), "%I:%M %p on %d %B, %Y")
        for turn in msgspec.convert(sessions[f"session_{number}"], list[_LocomoTurn]):
            photo = f" [photo: {turn.blip_caption}]" if turn.blip_caption else ""
            yield turn.dia_id, Said(number, at, "user", f"{turn.speaker}: {turn.text}{photo}".strip())


def _longmemeval(data: Mapping[str, Any]) -> Conversation:
    case = msgspec.convert(data, _LongMemEvalCase)
    if len(case.haystack_dates) != len(case.haystack_sessions):
        raise ValueError("haystack_dates must have one date for each of haystack_sessions")
    messages = []
    evidence = []
    for number, turns in enumerate(case.haystack_sessions):
        at = _time(case.haystack_dates[number], "%Y/%m/%d (%a) %H:%M")
        for turn in turns:
            if turn.content.strip():
                messages.append(Said(number, at, turn.role, turn.content.strip()))
                if turn.has_answer:
                    evidence.append(messages[-1])
    messages.sort(key=lambda said: said.at)
    if not evidence or case.question_id.endswith("_abs"):  # the right answer to those is that it is not known
        return Conversation(messages, questions=[], left_out=1)
    question = OpenQuestion(case.question_type, case.question, str(case.answer), tuple(evidence))
    return Conversation(messages, [question], left_out=0)


def _time(text: object, form: str) -> datetime:
    return datetime.strptime(str(text).strip(), form).replace(tzinfo=UTC)
