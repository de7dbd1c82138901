"""From a trace to what training needs: chains and samples. Pure functions."""

from collections.abc import Iterable, Mapping, Sequence

from rolltap.core.errors import RolltapError
from rolltap.traces.types import Call, Constraint, Sample, Trace, Turn


def by_id(trace: Trace) -> dict[str, Call]:
    return {call.call_id: call for call in trace.calls}


def is_turn(call: Call) -> bool:
    """Tell whether a call is the agent's work on its task, and its reply reached the agent."""
    return call.status == "delivered" and call.purpose == "task"


def task_calls(trace: Trace) -> list[Call]:
    return list(filter(is_turn, trace.calls))


def turns(calls: Iterable[Call]) -> list[Turn]:
    return [Turn(call.call_id, call.messages, call.reply) for call in calls if is_turn(call)]


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """Measure the common prefix of two sequences."""
    for index, (x, y) in enumerate(zip(a, b, strict=False)):
        if x != y:
            return index
    return min(len(a), len(b))


def token_ids(call: Call, calls: Mapping[str, Call]) -> list[int]:
    """Rebuild a call's full prompt from its ancestors, followed by its sampled ids."""
    sources = [call]
    parent_id = call.parent_id
    while parent_id is not None:
        if parent_id not in calls:
            raise RolltapError(f"episode {call.episode_id}: call {parent_id} is missing, and later calls build on it")
        ancestor = calls[parent_id]
        # An ancestor adds nothing if a later call shares only what came before it.
        if ancestor.shared_tokens < sources[-1].shared_tokens:
            sources.append(ancestor)
        parent_id = ancestor.parent_id

    ids: list[int] = []
    for source in reversed(sources):
        del ids[source.shared_tokens :]
        ids += source.prompt_ids
        ids += source.sampled_ids
    return ids


def chains(trace: Trace) -> list[list[Call]]:
    """Split the delivered task calls into chains, in which each prompt extends the previous prompt and reply.

    Each call is in exactly one chain. If two calls continue the same reply, the first joins its chain.
    """
    found: list[list[Call]] = []
    by_last_call: dict[str | None, list[Call]] = {}
    for call in trace.calls:
        if not (is_turn(call) and call.sampled_ids):
            continue
        chain = by_last_call.get(call.parent_id)
        if chain and call.shared_tokens == chain[-1].length:
            del by_last_call[call.parent_id]
        else:
            chain = []
            found.append(chain)
        chain.append(call)
        by_last_call[call.call_id] = chain
    return found


def samples(trace: Trace) -> list[Sample]:
    """Build one training sample for each chain."""
    calls = by_id(trace)
    return [sample_of(chain, calls) for chain in chains(trace)]


def sample_of(chain: Sequence[Call], calls: Mapping[str, Call]) -> Sample:
    """Flatten a chain. Only the tokens that its own calls sampled, and that no grammar forced, carry loss."""
    ids = token_ids(chain[-1], calls)
    mask = [0] * len(ids)
    logprobs = [0.0] * len(ids)
    constraints = []
    for call in chain:
        reply = slice(call.prompt_length, call.length)
        mask[reply] = [1] * len(call.sampled_ids)
        logprobs[reply] = call.logprobs
        if call.grammar:
            mask[reply] = [int(logprob != 0) for logprob in call.logprobs]  # a forced token has probability 1
            constraints.append(Constraint(reply.start, reply.stop, call.grammar))
    return Sample(
        episode_id=chain[-1].episode_id,
        input_ids=tuple(ids),
        loss_mask=tuple(mask),
        logprobs=tuple(logprobs),
        constraints=tuple(constraints),
    )
