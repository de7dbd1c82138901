"""What each of an episode's agents did, turn by turn, in a form that can be compared. Pure functions."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from rolltap.traces.conversation import news, offered, parsed, work_chains
from rolltap.traces.types import Call, Message, Tool, ToolCall, Trace

_REMARKS = ("description", "explanation", "justification", "reason", "thought")  # arguments that are for people
_sorted_json = msgspec.json.Encoder(order="sorted").encode


class Act(NamedTuple):
    call: Call
    tools: tuple[Tool, ...]
    actions: tuple[str, ...]  # its tool calls, or with none its text
    result: str | None  # None: no later call carried it
    results: Sequence[Message] = ()  # the same, message by message


def acts_by_agent(trace: Trace) -> list[list[Act]]:
    """List the main agent's acts, then each sub-agent's. A reply that was asked for again is left out."""
    agent_of = {call.call_id: chain.agent for chain in work_chains(trace) for call in chain.calls}
    tools = offered(trace)
    agents: dict[int, list[Act]] = {}
    for call in trace.calls:
        if call.call_id not in agent_of:
            continue
        acts = agents.setdefault(agent_of[call.call_id], [])
        if acts and call.new_chain in ("retry", "choice") and call.parent_id == acts[-1].call.call_id:
            acts.pop()
        elif acts and call.messages:
            results = news(call.messages)
            acts[-1] = acts[-1]._replace(result="\n".join(message.content for message in results), results=results)
        actions = tuple(map(_action, call.reply.tool_calls))
        if not actions:
            actions = (" ".join(call.reply.content.split()),)
        acts.append(Act(call, tools[call.call_id], actions, result=None))
    return list(agents.values())


def _action(call: ToolCall) -> str:
    """Write a tool call in a canonical form, without remarks or differences of whitespace and order."""
    arguments = parsed(call.arguments)
    if arguments is None:
        return f"{call.name} {call.arguments}"
    meant = {name: value for name, value in arguments.items() if name not in _REMARKS} or arguments
    plain = {name: " ".join(value.split()) if isinstance(value, str) else value for name, value in meant.items()}
    return f"{call.name} {_sorted_json(plain).decode()}"
