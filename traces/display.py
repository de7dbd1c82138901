"""Traces as plain text for a terminal."""

import re
import sys
from collections.abc import Iterable, Iterator
from textwrap import indent

from rolltap.traces.samples import chains, reward
from rolltap.traces.types import Message, Trace


def printable(text: str) -> str:
    """Control characters spelled out, so that a model's text cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def say(text: str) -> None:
    print(printable(text), flush=True)


def warn(text: str) -> None:
    print(printable(f"warning: {text}"), file=sys.stderr)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:g}"


def listing(traces: Iterable[Trace]) -> Iterator[str]:
    row = "{:<24} {:<24} {:<8} {:>5} {:>6} {:>8} {:>7}".format
    yield row("episode", "task", "status", "calls", "chains", "sampled", "reward")
    for trace in traces:
        episode, sampled = trace.episode, sum(len(call.sampled_ids) for call in trace.calls)
        counts = len(trace.calls), len(chains(trace)), sampled
        yield row(episode.episode_id, episode.task_id or "-", episode.status, *counts, _number(reward(trace)))


def transcript(trace: Trace) -> Iterator[str]:
    episode = trace.episode
    outcome = f"{episode.status}, reward {_number(reward(trace))}"
    yield f"episode {episode.episode_id}, task {episode.task_id or '-'}: {outcome}"
    if episode.detail:
        yield episode.detail
    for call in trace.calls:
        link = f"new chain ({call.new_chain})" if call.new_chain else f"continues {call.parent_id}"
        yield f"\n== call {call.call_id}: {link}, {call.status}, weights {call.weight_version}"
        yield f"   {call.shared_tokens} shared + {len(call.prompt_ids)} new + {len(call.sampled_ids)} sampled tokens"
        notes = {"error": call.error, "ignored": ", ".join(call.ignored), "malformed": call.malformed and "a tool call"}
        yield from (f"   {label}: {note}" for label, note in notes.items() if note)
        for message in call.messages:
            yield from _message(message.role, message)
        yield from _message(f"reply ({call.finish_reason or 'unfinished'})", call.reply)
    for score in trace.scores:
        yield f"\n== score {score.name} ({score.tier}): {_number(score.value)}"
        yield indent(score.evidence, "    ")


def _message(label: str, message: Message) -> Iterator[str]:
    yield f"{label}:"
    parts = [message.reasoning and f"(reasoning) {message.reasoning}", message.content]
    parts += [f"-> {call.name}({call.arguments})" for call in message.tool_calls]
    yield from (indent(part, "    ") for part in parts if part)
