"""The tokens that an episode took, and those of them that went on coordinating agents. Pure functions."""

from typing import NamedTuple

from rolltap.traces.conversation import chain_tree
from rolltap.traces.types import Call, Trace


class Cost(NamedTuple):
    tokens: int  # each token of each chain, once
    sampled: int
    coordination: int  # replies that start sub-agents, their first prompts, and their reports as the caller reads them


def cost_of(trace: Trace) -> Cost:
    chains = [chain for chain in chain_tree(trace) if chain.is_work]
    callers = {chain.caller.call_id for chain in chains if chain.caller}
    tokens = sampled = coordination = 0
    for chain in chains:
        before: Call | None = None
        for call in chain.calls:
            read = max(0, call.prompt_tokens - (before.prompt_tokens + before.completion_tokens if before else 0))
            tokens, sampled = tokens + read + call.completion_tokens, sampled + call.completion_tokens
            briefed = before.call_id in callers if before else chain.kind == "sub-agent"
            coordination += read * briefed + call.completion_tokens * (call.call_id in callers)
            before = call
    return Cost(tokens, sampled, coordination)
