"""Conversations as TRL takes them: `messages` for SFTTrainer, and `prompt`, `chosen` and `rejected` for DPOTrainer.

The messages are the client's own, without recalled memory. `chosen` and `rejected` run from the first reply to the
last, so DPO's loss includes the tool results between them.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, BinaryIO, NamedTuple

from rolltap.traces.conversation import Chain, conversation, offered, pieces, work_chains
from rolltap.traces.exports.base import Export, arguments, openai_tools, present
from rolltap.traces.query.batching import batches
from rolltap.traces.rewards import reward
from rolltap.traces.samples import by_id
from rolltap.traces.types import Message, Tool, Trace


class _Talk(NamedTuple):
    prompt: list[Message]
    rest: list[Message]  # from the first reply on
    tools: tuple[Tool, ...]


def write_sft(export: Export, file: BinaryIO) -> None:
    for trace in export.traces():
        episode = trace.episode
        chains = work_chains(trace)
        labels = {"episode_id": episode.episode_id, "task_id": episode.task_id, "reward": reward(trace)}
        for talk in _talks(trace, chains):
            row = {"messages": _wire(talk.prompt + talk.rest), "tools": openai_tools(talk.tools)}
            file.write(export.line(labels | row))
        if not chains:
            export.leave_out_idle(trace)


def write_dpo(export: Export, file: BinaryIO) -> None:
    for planned in batches(_pairs(export)):
        _write_pairs(export, [row["pair"] for row in planned], file)


def _write_pairs(export: Export, pairs: Sequence[tuple[str, str]], file: BinaryIO) -> None:
    read = export.usable(export.dataset.reader.read([key for pair in pairs for key in pair], ids=False))
    traces = {trace.episode.episode_id: trace for trace in read}
    for better, worse in pairs:
        if better in traces and worse in traces:
            row = _pair(traces[better], traces[worse])
            if isinstance(row, str):
                export.left_out[row] += 2
            else:
                file.write(export.line(row))


def _pairs(export: Export) -> Iterator[dict[str, Any]]:
    """Pair the best with the worst, the second with the second worst, and so on, in each group or else each task."""
    select = """
        SELECT episode_id, reward, stored_bytes,
            if(reward IS NULL, NULL, coalesce('group ' || group_id, 'task ' || task_id)) AS rivals
        FROM chosen ORDER BY min(started_at) OVER (PARTITION BY rivals), rivals, reward DESC, started_at, episode_id"""
    rows = (row for part in export.dataset.table(select, export.chosen).to_batches(4096) for row in part.to_pylist())
    for rivals, members in groupby(rows, itemgetter("rivals")):
        if rivals is None:
            export.left_out["a pair needs a reward, and a task or a group"] += sum(1 for _ in members)
            continue
        ranked = list(members)
        pairs = [
            (high, low) for high, low in zip(ranked, reversed(ranked), strict=True) if high["reward"] > low["reward"]
        ]
        export.left_out["no other in the group was left with another reward"] += len(ranked) - 2 * len(pairs)
        for high, low in pairs:
            stored_bytes = high["stored_bytes"] + low["stored_bytes"]
            yield {"pair": (high["episode_id"], low["episode_id"]), "stored_bytes": stored_bytes}


def _pair(better: Trace, worse: Trace) -> dict[str, Any] | str:
    """Build the row for a pair of episodes, or say why they make none."""
    talks: list[_Talk] = []
    for trace in (better, worse):
        chains = [chain for chain in work_chains(trace) if chain.kind != "sub-agent"]
        if len(chains) != 1:
            return "one of a pair is not a single conversation, as after a compaction"
        talks += _talks(trace, chains)
    chosen, rejected = talks
    if (chosen.prompt, chosen.tools) != (rejected.prompt, rejected.tools):
        return "the two of a pair had different prompts or tools"
    if list(map(_gist, chosen.rest)) == list(map(_gist, rejected.rest)):
        return "the two of a pair said just the same"
    return {
        "task_id": better.episode.task_id,
        "chosen_id": better.episode.episode_id,
        "rejected_id": worse.episode.episode_id,
        "chosen_reward": reward(better),
        "rejected_reward": reward(worse),
        "prompt": _wire(chosen.prompt),
        "chosen": _wire(chosen.rest),
        "rejected": _wire(rejected.rest),
        "tools": openai_tools(chosen.tools),
    }


def _gist(message: Message) -> object:
    return message.content, message.reasoning, [(call.name, call.arguments) for call in message.tool_calls]


def _talks(trace: Trace, chains: Sequence[Chain]) -> Iterator[_Talk]:
    calls = by_id(trace)
    tools = offered(trace)
    for chain in chains:
        said = conversation(chain, calls)
        messages = [message for message, _ in said]
        first_reply = next(index for index, (_, call) in enumerate(said) if call)
        yield _Talk(prompt=messages[:first_reply], rest=messages[first_reply:], tools=tools[chain.calls[0].call_id])


def _wire(messages: Sequence[Message]) -> list[dict[str, Any]]:
    return [
        present(
            role=message.role,
            content=_content(message),
            reasoning_content=message.reasoning or None,
            tool_calls=[
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments(call)}}
                for call in message.tool_calls
            ]
            or None,
            tool_call_id=message.tool_call_id,
            name=message.name,
        )
        for message in messages
    ]


def _content(message: Message) -> object:
    if not message.images:
        return message.content
    return [
        {"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image", "url": piece.url}
        for piece in pieces(message)
    ]
