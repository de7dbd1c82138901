"""An episode as a grader reads it. Pure functions."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from rolltap.core.text import cut_middle
from rolltap.traces.conversation import news
from rolltap.traces.types import Turn
from rolltap.verifiers.base import Attempt


class Passage(NamedTuple):
    kind: Literal["reply", "result", "answer", "file", "note", "facts", "confession"]
    text: str
    call_id: str | None = None
    path: str | None = None


def passages(attempt: Attempt) -> Iterator[Passage]:
    return said(attempt.turns, attempt.answer)


def said(turns: Sequence[Turn], answer: str) -> Iterator[Passage]:
    """Yield the conversation, then the answer unless that is its last reply."""
    yield from conversation(turns)
    if not turns or answer.strip() not in ("", turns[-1].reply.content.strip()):
        yield Passage("answer", answer)


def conversation(turns: Sequence[Turn]) -> Iterator[Passage]:
    """Yield what the model said and what came back, but never its reasoning.

    The first request is the agent's own framing, with its worked examples, so it is left out.
    """
    for index, turn in enumerate(turns):
        if index > 0:
            # A request that starts a chain repeats its history. Only what follows the last reply in it is new.
            for message in news(turn.messages):
                if message.role != "system":
                    yield Passage("result", message.content)
        calls = [f"{call.name}({call.arguments})" for call in turn.reply.tool_calls]
        text = "\n".join(filter(None, [turn.reply.content, *calls]))
        yield Passage("reply", text, turn.call_id)


def cut(text: str, limit: int) -> str:
    """Keep `limit` characters, half from each end, with a note of how many lie between. Returns valid UTF-8."""
    text = cut_middle(text, keep=limit, marker="\n[{count} characters left out]\n")
    return text.encode(errors="replace").decode()
