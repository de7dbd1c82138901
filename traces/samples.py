"""From a trace to what training needs: chains and samples. Pure functions."""

from collections.abc import Iterable, Mapping, Sequence

from rolltap.core.errors import RolltapError
from rolltap.traces.types import Call, Constraint, Sample, Trace, Turn


def by_id(trace: Trace) -> dict[str, Call]:
    return {call.call_id: call for call in trace.calls}


def is_turn(call: Call) -> bool:
    return (call.status, call.purpose) == ("delivered", "task")


def task_calls(trace: Trace) -> list[Call]:
    return list(filter(is_turn, trace.calls))


def turns(calls: Iterable[Call]) -> list[Turn]:
    return [Turn(call.call_id, call.messages, call.reply) for call in calls if is_turn(call)]


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def token_ids(call: Call, calls: Mapping[str, Call]) -> list[int]:
    """The call's whole prompt, then its sampled ids."""
    lineage = [call]
    while (parent_id := lineage[-1].parent_id) is not None:
        if parent_id not in calls:
            raise RolltapError(f"episode {call.episode_id}: call {parent_id} is missing, and later calls build on it")
        lineage.append(calls[parent_id])
    sources = [call]  # a call adds nothing if a later one shares only what came before it
    for link in lineage[1:]:
        if link.shared_tokens < sources[-1].shared_tokens:
            sources.append(link)
    ids: list[int] = []
    for link in reversed(sources):
        del ids[link.shared_tokens :]
        ids += link.prompt_ids
        ids += link.sampled_ids
    return ids


def chains(trace: Trace) -> list[list[Call]]:
    """The delivered task calls, each in exactly one chain. Of two calls that continue one reply, the first joins it."""
    found: list[list[Call]] = []
    ending_in: dict[str | None, list[Call]] = {}
    for call in trace.calls:
        if not (is_turn(call) and call.sampled_ids):
            continue
        chain = ending_in.get(call.parent_id)
        if chain and call.shared_tokens == chain[-1].length:
            del ending_in[call.parent_id]
        else:
            found.append(chain := [])
        chain.append(call)
        ending_in[call.call_id] = chain
    return found


def samples(trace: Trace) -> list[Sample]:
    """One for each chain. Only the tokens that the chain's own calls sampled, and no grammar forced, carry loss."""
    calls = by_id(trace)
    return [sample_of(chain, calls) for chain in chains(trace)]


def sample_of(chain: Sequence[Call], calls: Mapping[str, Call]) -> Sample:
    ids = token_ids(chain[-1], calls)
    mask, logprobs = [0] * len(ids), [0.0] * len(ids)
    for call in chain:
        reply = slice(call.prompt_length, call.length)
        mask[reply] = [1] * len(call.sampled_ids)
        logprobs[reply] = call.logprobs
        if call.grammar:
            mask[reply] = [int(logprob != 0) for logprob in call.logprobs]  # a forced token was certain
    constraints = tuple(Constraint(call.prompt_length, call.length, call.grammar) for call in chain if call.grammar)
    return Sample(chain[-1].episode_id, tuple(ids), tuple(mask), tuple(logprobs), constraints)
