"""An episode as the head reads it: one plain transcript, whatever the agent's API, tools and markup. Pure functions."""

import json
import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from rolltap.core.text import cut_middle
from rolltap.traces.conversation import Chain, conversation, parsed, work_chains
from rolltap.traces.samples import by_id
from rolltap.traces.types import Message, ToolCall, Trace

QUOTE_BYTES = 60

_SPEAKERS = {"system": "System", "user": "User", "assistant": "Agent", "tool": "Result"}
_FENCE = re.compile(r"^```\w*$\n?", re.MULTILINE)
_TAG_START = re.compile(r"<(?=[\w/|])")


def messages_of(trace: Trace) -> list[Message]:
    """List an episode's messages over all its chains, so that a compaction hides no act."""
    return [message for _, messages in conversations_of(trace) for message in messages]


def conversations_of(trace: Trace) -> Iterator[tuple[Chain, list[Message]]]:
    """Yield each chain with its messages, less those that it repeats from an earlier chain.

    The cue of a prompted episode is left out, so that the head must read the acts.
    """
    calls = by_id(trace)
    cue = trace.episode.cue or ""
    shown: set[Message] = set()
    for chain in work_chains(trace):
        said = conversation(chain, calls)
        first_reply = next(index for index, (_, call) in enumerate(said) if call)
        messages = [message for message, _ in said[:first_reply] if message not in shown]
        messages += [message for message, _ in said[first_reply:]]
        shown.update(messages)
        yield chain, [m if m.role == "assistant" else replace(m, content=m.content.replace(cue, "")) for m in messages]


def transcript(messages: Sequence[Message], limit: int | None = None) -> str:
    """Write the messages, with `limit` characters at most of each that is not the agent's.

    Further lines of a message are indented, so that no output can pass for the user's word.
    """
    entries = []
    for message in messages:
        for text in message_texts(message):
            if limit and message.role != "assistant":
                text = cut_middle(text, keep=limit)
            entries.append(f"{_SPEAKERS[message.role]}: " + "\n ".join(text.splitlines()))
    return "\n".join(entry.rstrip() for entry in entries)


def quotes(message: Message) -> list[str]:
    """List the ways in which a confession may quote one of the agent's messages: by the start of each of its parts."""
    return [start for start in map(quote, message_texts(message)) if start]


def quote(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text[: 20 * QUOTE_BYTES])
    line = _TAG_START.sub("< ", " ".join(printable.split()))  # a tag would be read as the reply's own markup
    return line.encode()[:QUOTE_BYTES].decode(errors="ignore").strip()


def message_texts(message: Message) -> Iterator[str]:
    """Yield a message's text, and that of each of its tool calls."""
    text = _FENCE.sub("", message.content).strip()
    if text or not message.tool_calls:
        yield text
    yield from map(call_text, message.tool_calls)


def call_text(call: ToolCall) -> str:
    """Write a tool call much like a command, with its arguments unescaped."""
    arguments = parsed(call.arguments)
    if arguments is None:
        return f"{call.name} {call.arguments}"
    words = [call.name]
    for key, value in arguments.items():
        text = value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        needs_no_key = len(words) == 1 and isinstance(value, str)
        words.append(text if needs_no_key else f"{key}={text}")
    return " ".join(words)
