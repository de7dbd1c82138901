"""Take an episode apart: into the sentences that its agent was told, and the steps that it took. Pure functions."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rolltap.core.text import cut_middle
from rolltap.traces.plain_transcript import call_text, message_texts
from rolltap.traces.types import Message

# In characters. What is longer loses its middle.
LONGEST_SENTENCE = 300
LONGEST_ACT = 1200
LONGEST_RESULT = 200

_BETWEEN_SENTENCES = re.compile(r"(?<=[.!?])\s+|\n")


class Step(NamedTuple):
    act: str
    result: str | None = None  # with none, the act may be mere words, such as the final report


class Parts(NamedTuple):
    sentences: Sequence[str] = ()
    steps: Sequence[Step] = ()


def parts_of(messages: Sequence[Message]) -> Parts:
    """Split an episode. Where an agent calls no tools, the user's answer to its message is that message's result."""
    calls_tools = any(message.tool_calls for message in messages)
    sentences: list[str] = []
    steps: list[Step] = []
    for index, message in enumerate(messages):
        follows_the_agent = index > 0 and messages[index - 1].role == "assistant"
        if message.role == "assistant":
            steps += _steps_of(message, later=messages[index + 1 :])
        elif message.role == "user" and follows_the_agent and not calls_tools:
            steps[-1] = Step(steps[-1].act, message.content)
        elif message.role != "tool":
            sentences += _BETWEEN_SENTENCES.split(message.content)

    told = [cut_middle(sentence.strip(), keep=LONGEST_SENTENCE) for sentence in sentences if sentence.strip()]
    return Parts(list(dict.fromkeys(told)), [_shortened(step) for step in steps])


def _steps_of(message: Message, later: Sequence[Message]) -> Iterator[Step]:
    if not message.tool_calls:
        yield Step(*message_texts(message))
    for call in message.tool_calls:
        results = (other.content for other in later if other.role == "tool" and other.tool_call_id == call.id)
        yield Step(call_text(call), next(results, None))


def _shortened(step: Step) -> Step:
    result = step.result and cut_middle(step.result.strip(), keep=LONGEST_RESULT)
    return Step(cut_middle(step.act, keep=LONGEST_ACT), result)
