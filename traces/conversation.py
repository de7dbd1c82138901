"""An episode as people read it: its chains as a tree, and each chain as a conversation. Pure functions.

Nothing here needs token ids, so it serves hosted and scripted episodes too.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, takewhile
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from rolltap.traces.samples import by_id, is_turn
from rolltap.traces.types import Call, Image, Message, Tool, ToolCall, Trace

Kind = Literal[
    "main",
    "continuation",  # the same agent with a different history, as after a compaction
    "alternative",  # a retry, a further choice or a branch
    "sub-agent",
    "aside",  # a side call, a grader's or a confession
    "lost",  # the client never got it
]
_RESTARTS = ("first", "history_changed", "tools_changed", "template_changed")
_CALLERS = 8  # how many of the latest chains are searched for a sub-agent's instruction


class Chain(Struct):
    number: int  # from 1, in the order of their first calls
    calls: list[Call]
    kind: Kind = "main"
    parent: int | None = None  # the number of the chain that it came from
    agent: int = 0  # the number of its agent's first chain
    caller: Call | None = None  # for a sub-agent, the call whose reply started it

    @property
    def is_work(self) -> bool:
        return self.kind not in ("aside", "lost")


class Said(NamedTuple):
    message: Message
    call: Call | None  # the call of this chain that sampled the message. None if it came in a request


def missing_call(trace: Trace) -> str | None:
    """Find the id of a call that later calls build on, and that a damaged file has lost."""
    calls = by_id(trace)
    for call in trace.calls:
        if call.parent_id and call.parent_id not in calls:
            return call.parent_id
    return None


def history(call: Call, calls: Mapping[str, Call]) -> list[Message]:
    """Rebuild a call's request messages, followed by its reply. Those of a missing ancestor are left out."""
    lineage = [call]
    while lineage[-1].shared_messages and lineage[-1].parent_id in calls and len(lineage) <= len(calls):
        lineage.append(calls[lineage[-1].parent_id or ""])
    messages: list[Message] = []
    for link in reversed(lineage):
        messages[link.shared_messages :] = [*link.messages, link.reply]
    return messages


def offered(trace: Trace) -> dict[str, tuple[Tool, ...]]:
    """Map each call's id to the tools that its request offered."""
    tools: dict[str, tuple[Tool, ...]] = {}
    for call in trace.calls:
        inherited = tools.get(call.parent_id or "", ())
        tools[call.call_id] = inherited if call.tools is None else call.tools
    return tools


def conversation(chain: Chain, calls: Mapping[str, Call]) -> list[Said]:
    """List a chain's messages. A reply that the client amended, as by filling in defaults, appears as amended."""
    first = chain.calls[0]
    *opening, reply = history(first, calls)
    said = [Said(message, None) for message in opening]
    said.append(Said(reply, first))
    for previous, call in pairwise(chain.calls):
        new = list(call.messages)
        replaces_reply = call.shared_messages == previous.shared_messages + len(previous.messages)
        if new and replaces_reply:
            said[-1] = Said(new.pop(0), previous)
        said += [Said(message, None) for message in new]
        said.append(Said(call.reply, call))
    return said


def news(messages: Sequence[Message]) -> Sequence[Message]:
    """Give the messages that follow the last assistant message."""
    start = 0
    for index, message in enumerate(messages):
        if message.role == "assistant":
            start = index + 1
    return messages[start:]


def brief(call: Call, calls: Mapping[str, Call]) -> str:
    """Give a call's last user message. In a chain's first call, that is the instruction, past any few-shot examples."""
    for message in reversed(history(call, calls)):
        if message.role == "user":
            return message.content
    return ""


def pieces(message: Message) -> Iterator[str | Image]:
    """Yield a message's text and images in their order."""
    start = 0
    for image in message.images:
        yield from filter(None, [message.content[start : image.at], image])
        start = image.at
    yield from filter(None, [message.content[start:]])


def results_after(said: Sequence[Said], at: int) -> list[Message]:
    """List the tool results that follow the message at this index, if it is a reply."""
    if said[at].message.role != "assistant":
        return []
    following = (said[later].message for later in range(at + 1, len(said)))
    return list(takewhile(lambda message: message.role == "tool", following))


def answered(reply: Message, results: Sequence[Message]) -> list[ToolCall | None]:
    """Match each tool result to its tool call: by id, or in order where the client changed the ids."""
    calls = {call.id: call for call in reply.tool_calls}
    result_ids = {result.tool_call_id for result in results}
    unmatched = (call for call in reply.tool_calls if call.id not in result_ids)
    return [calls.get(result.tool_call_id or "") or next(unmatched, None) for result in results]


def parsed(text: str | None) -> dict[str, Any] | None:
    """Parse a JSON object, such as a tool call's arguments. Returns None for anything else."""
    try:
        return msgspec.json.decode(text or "{}", type=dict)
    except (msgspec.DecodeError, RecursionError):
        return None


def strings(value: object) -> Iterator[str]:
    """Yield every string value in parsed JSON."""
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict):
            stack += item.values()
        elif isinstance(item, list):
            stack += item


def chain_tree(trace: Trace) -> list[Chain]:
    """Split all of an episode's calls into chains, and work out each chain's kind, parent and agent.

    Where there are token ids, the chains that are `is_work` are those of `samples.chains`.
    """
    chains, chain_of = _split_into_chains(trace)
    calls = by_id(trace)
    order = {call.call_id: index for index, call in enumerate(trace.calls)}
    working: list[Chain] = []
    for chain in chains:
        chain.agent = chain.number
        first = chain.calls[0]
        if not is_turn(first):
            chain.kind = "aside" if first.status == "delivered" else "lost"
            continue
        if not working:
            chain.parent = None
            working.append(chain)
            continue

        parent, origin = _working_parent(chain, chains)
        parent = parent or working[-1]
        restarts = origin.new_chain in _RESTARTS
        # Two sub-agents with the same instruction look like one and its retry.
        may_be_twin = (
            origin.new_chain == "retry" and parent.kind == "sub-agent" and origin.parent_id == parent.calls[0].call_id
        )
        caller = calls.get(first.caller_id or "")
        if not caller and (restarts or may_be_twin):
            caller = _infer_caller(chain, working, calls, order)

        if caller:
            chain.kind = "sub-agent"
            chain.caller = caller
            chain.parent = chain_of[caller.call_id].number
        else:
            chain.kind = "continuation" if restarts or origin.new_chain is None else "alternative"
            chain.parent = parent.number
            chain.agent = parent.agent
        working.append(chain)
    return chains


def work_chains(trace: Trace) -> list[Chain]:
    """List the chains that are work on the task, the main one first."""
    return [chain for chain in chain_tree(trace) if chain.is_work]


def _split_into_chains(trace: Trace) -> tuple[list[Chain], dict[str | None, Chain]]:
    """Group the calls into chains. Returns them, and each call's chain by the call's id."""
    chains: list[Chain] = []
    chain_of: dict[str | None, Chain] = {}
    for call in trace.calls:
        chain = chain_of.get(call.parent_id)
        if not (chain and _joins(call, chain.calls[-1])):
            chain = Chain(number=len(chains) + 1, calls=[], parent=chain.number if chain else None)
            chains.append(chain)
        chain.calls.append(call)
        chain_of[call.call_id] = chain
    return chains, chain_of


def _working_parent(chain: Chain, chains: Sequence[Chain]) -> tuple[Chain | None, Call]:
    """Find the nearest ancestor that is work on the task, and the call that says why this chain began."""
    origin = chain.calls[0]
    while chain.parent:
        chain = chains[chain.parent - 1]
        if chain.is_work:
            return chain, origin
        if chain.kind == "lost":
            origin = chain.calls[0]  # a retry takes the lost call's place
    return None, origin


def _joins(call: Call, last: Call) -> bool:
    """Tell whether a call continues the chain that ends in `last`."""
    return (
        call.status == last.status == "delivered"
        and call.purpose == last.purpose
        and not call.caller_id
        and call.parent_id == last.call_id
        and call.new_chain in (None, "branch")
    )


def _infer_caller(
    chain: Chain, earlier: Sequence[Chain], calls: Mapping[str, Call], order: Mapping[str, int]
) -> Call | None:
    """Guess which call started this chain as a sub-agent, if any did."""
    start = order[chain.calls[0].call_id]
    end = order[chain.calls[-1].call_id]
    instruction = " ".join(brief(chain.calls[0], calls).split())

    def last_call_before(other: Chain) -> Call:
        return next(call for call in reversed(other.calls) if order[call.call_id] < start)

    # A tool call that holds most of the instruction started it.
    for other in reversed([*earlier[:1], *earlier[-_CALLERS:]]):
        candidate = last_call_before(other)
        for tool_call in candidate.reply.tool_calls:
            for argument in strings(parsed(tool_call.arguments)):
                text = " ".join(argument.split())
                if 2 * len(text) > len(instruction) and text in instruction:
                    return candidate
    # Otherwise, a chain that paused until this one ended was waiting for it.
    for other in earlier:
        resumes = order[other.calls[-1].call_id] > end
        if resumes and not any(start < order[call.call_id] < end for call in other.calls):
            return last_call_before(other)
    return None
