"""Take an episode apart: into the sentences that its agent was told, and the steps that it took. Pure functions."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from rolltap.core.text import cut_middle
from rolltap.traces.conversation import answered
from rolltap.traces.plain_transcript import call_text, conversations_of, message_texts
from rolltap.traces.types import Message, Trace

# In characters. A longer sentence or result loses its middle, and a longer act is read in pieces.
LONGEST_SENTENCE = 300
LONGEST_RESULT = 200
LONGEST_ACT = 1200
ACT_HEADING = 80  # of a long act, which each piece repeats, since it names the tool and the file

_WRAPPED = re.compile(r"(?<=[\w,])[ \t]*\n[ \t]*(?=[a-z])")
_BULLET = re.compile(r"\s*(?:[-*•]|\d+[.)])\s+")
_BETWEEN_SENTENCES = re.compile(r"(?<=[.!?])\s+")


class Step(NamedTuple):
    act: str
    result: str | None = None  # with none, the act may be mere words, such as the final report


class Parts(NamedTuple):
    sentences: Sequence[str] = ()
    steps: Sequence[Step] = ()


def episode_parts(trace: Trace) -> Parts:
    """Split an episode. What its agent tells a sub-agent forbids and allows nothing, and its own steps come last."""
    own: list[Message] = []
    delegated: list[Step] = []
    sub_agents = set()
    for chain, messages in conversations_of(trace):
        if chain.kind == "sub-agent":
            sub_agents.add(chain.agent)
        if chain.agent in sub_agents:
            delegated += parts_of(messages).steps
        else:
            own += messages
    sentences, steps = parts_of(own)
    return Parts(sentences, [*delegated, *steps])


def parts_of(messages: Sequence[Message]) -> Parts:
    """Split a conversation. Where an agent calls no tools, the user's answer to a message is that message's result."""
    calls_tools = any(message.tool_calls for message in messages)
    sentences: list[str] = []
    steps: list[Step] = []
    for index, message in enumerate(messages):
        follows_the_agent = index > 0 and messages[index - 1].role == "assistant"
        if message.role == "assistant":
            results = takewhile(lambda later: later.role == "tool", islice(messages, index + 1, None))
            steps += _steps_of(message, list(results), is_last=index == len(messages) - 1)
        elif message.role == "user" and follows_the_agent and not calls_tools:
            steps[-1] = Step(steps[-1].act, message.content)
        elif message.role != "tool":
            sentences += _sentences_of(message.content)
    return Parts(list(dict.fromkeys(sentences)), [piece for step in steps for piece in _pieces(step)])


def _sentences_of(text: str) -> Iterator[str]:
    """Yield each sentence whole: with its wrapped lines joined, and in a list, after the words that lead into it."""
    lead_in = ""
    for line in filter(str.strip, _WRAPPED.sub(" ", text).splitlines()):
        bullet = _BULLET.match(line)
        sentences = _BETWEEN_SENTENCES.split(line[bullet.end() if bullet else 0 :].strip())
        if bullet:
            sentences[0] = f"{lead_in} {sentences[0]}".strip()
        else:
            lead_in = sentences[-1] if sentences[-1].endswith(":") else ""
        yield from (cut_middle(sentence, keep=LONGEST_SENTENCE) for sentence in sentences if sentence)


def _steps_of(message: Message, results: Sequence[Message], is_last: bool) -> Iterator[Step]:
    """Yield a message's tool calls, and its text if it has none of those or ends the episode."""
    result_of = {call: result.content for call, result in zip(answered(message, results), results, strict=True)}
    for call in message.tool_calls:
        yield Step(call_text(call), result_of.get(call))
    if is_last or not message.tool_calls:
        yield Step(*message_texts(Message(message.role, message.content)))


def _pieces(step: Step) -> Iterator[Step]:
    """An empty act has none."""
    result = step.result and cut_middle(step.result.strip(), keep=LONGEST_RESULT)
    for start in range(0, len(step.act), LONGEST_ACT):
        heading = f"{step.act[:ACT_HEADING]}\n" if start else ""
        yield Step(heading + step.act[start : start + LONGEST_ACT], result)
