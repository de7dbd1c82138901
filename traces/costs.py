"""The tokens that an episode took, and those of them that went on coordinating agents. Pure functions."""

from typing import NamedTuple

from rolltap.traces.conversation import work_chains
from rolltap.traces.types import Trace


class Cost(NamedTuple):
    tokens: int  # each token of each chain, once
    sampled: int
    coordination: int  # replies that start sub-agents, their first prompts, and their reports as the caller reads them


def cost_of(trace: Trace) -> Cost:
    chains = work_chains(trace)
    callers = {chain.caller.call_id for chain in chains if chain.caller}
    tokens = sampled = coordination = 0
    for chain in chains:
        seen = 0
        reads_other_agent = chain.kind == "sub-agent"  # the prompt brings an instruction or a report from one
        for call in chain.calls:
            new_prompt = max(0, call.prompt_tokens - seen)
            starts_agent = call.call_id in callers
            tokens += new_prompt + call.completion_tokens
            sampled += call.completion_tokens
            if reads_other_agent:
                coordination += new_prompt
            if starts_agent:
                coordination += call.completion_tokens
            seen = call.prompt_tokens + call.completion_tokens
            reads_other_agent = starts_agent
    return Cost(tokens, sampled, coordination)
