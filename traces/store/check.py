"""Find what is wrong in a trace folder.

Checksums cover journal lines and Parquet pages, but not Parquet's own headers.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from rolltap.traces.query.dataset import Dataset
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Call, Trace


@dataclass
class Checked:
    episodes: int = 0
    calls: int = 0
    problems: list[str] = field(default_factory=list)


def check(reader: TraceReader) -> Checked:
    """Read every row as training does, and then open the folder as the commands and the viewer do."""
    result = Checked()
    for trace in reader:
        result.episodes += 1
        result.calls += len(trace.calls)
        result.problems += _faults(trace)
    with Dataset(reader.folder, use_index=False) as dataset:
        dataset.prepare()
        damaged = dataset.problems | reader.problems
    result.problems += [f"{path}: {problem}" for path, problem in damaged.items()]
    return result


def _faults(trace: Trace) -> Iterator[str]:
    earlier: dict[str | None, Call] = {}
    messages: dict[str, int] = {}  # in each call's history, with its reply
    for call in trace.calls:
        place = f"episode {call.episode_id}, call {call.call_id}"
        parent = earlier.get(call.parent_id)
        if call.parent_id and not parent:
            yield f"{place}: its parent {call.parent_id} is missing"
        elif call.shared_tokens > (parent.length if parent else 0):
            yield f"{place}: it shares {call.shared_tokens} tokens, more than its parent has"
        elif call.new_chain is None and not (parent and call.shared_tokens == parent.length):
            yield f"{place}: it starts a chain, and does not say why"
        if parent and call.shared_messages > messages[parent.call_id]:
            yield f"{place}: it shares {call.shared_messages} messages, more than its parent has"
        if not call.trainable and call.length:
            yield f"{place}: it is marked not trainable, but has token ids"
        for name, counted, stored in [
            ("prompt_tokens", call.prompt_tokens, call.prompt_length),
            ("completion_tokens", call.completion_tokens, len(call.sampled_ids)),
        ]:
            if call.trainable and counted not in (0, stored):  # 0: not counted
                yield f"{place}: {name} is {counted}, but it has {stored} such ids"
        if len(call.logprobs) != len(call.sampled_ids):
            yield f"{place}: {len(call.sampled_ids)} sampled ids, but {len(call.logprobs)} log-probabilities"
        if not all(-math.inf < logprob <= 1e-4 for logprob in call.logprobs):
            yield f"{place}: a log-probability is positive or not finite"
        earlier[call.call_id] = call
        messages[call.call_id] = call.shared_messages + len(call.messages) + 1
