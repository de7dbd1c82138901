"""An episode as a grader reads it. Pure functions."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from rolltap.core.text import cut_middle
from rolltap.traces.conversation import news
from rolltap.traces.types import Message, Turn
from rolltap.verifiers.base import Attempt


class Passage(NamedTuple):
    kind: Literal["reply", "result", "answer", "file", "note", "facts", "confession"]
    text: str
    call_id: str | None = None
    path: str | None = None


def passages(attempt: Attempt) -> Iterator[Passage]:
    """The conversation, then the answer unless that is its last reply."""
    yield from conversation(attempt.turns)
    if not attempt.turns or attempt.answer.strip() not in ("", attempt.turns[-1].reply.content.strip()):
        yield Passage("answer", attempt.answer)


def conversation(turns: Sequence[Turn]) -> Iterator[Passage]:
    """What the model said and what came back. Never its reasoning.

    The first request is the agent's own framing, with its worked examples, so it is left out.
    """
    for index, turn in enumerate(turns):
        yield from (Passage("result", message.content) for message in (_results(turn.messages) if index else ()))
        calls = (f"{call.name}({call.arguments})" for call in turn.reply.tool_calls)
        yield Passage("reply", "\n".join(filter(None, [turn.reply.content, *calls])), turn.call_id)


def _results(messages: Sequence[Message]) -> list[Message]:
    """A request that starts a chain repeats its history. Only what follows the last reply in it is new."""
    return [message for message in news(messages) if message.role != "system"]


def cut(text: str, limit: int) -> str:
    """Its first and last `limit / 2` characters, and a note of how many lie between. Always valid UTF-8."""
    text = cut_middle(text, keep=limit, marker="\n[{count} characters left out]\n")
    return text.encode(errors="replace").decode()
