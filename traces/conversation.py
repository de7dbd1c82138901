"""An episode as people read it: its chains as a tree, and each chain as a conversation. Pure functions.

Nothing here needs token ids, so it serves hosted and scripted episodes too.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from rolltap.traces.samples import by_id, is_turn
from rolltap.traces.types import Call, Image, Message, Tool, ToolCall, Trace

Kind = Literal[
    "main",
    "continuation",  # its agent went on with another history, as after a compaction
    "alternative",  # a retry, a further choice or a branch
    "sub-agent",
    "aside",  # a side call, a grader's or a confession
    "lost",  # the client never got it
]
_RESTARTS = ("history_changed", "tools_changed", "template_changed")
_CALLERS = 8  # the latest chains, among which a sub-agent's brief is looked for


class Chain(Struct):
    number: int  # from 1, in the order of their first calls
    calls: list[Call]
    kind: Kind = "main"
    parent: int | None = None
    agent: int = 0  # the number of its agent's first chain
    caller: Call | None = None  # a sub-agent's: the call whose reply started it

    @property
    def is_work(self) -> bool:
        return self.kind not in ("aside", "lost")


class Said(NamedTuple):
    message: Message
    call: Call | None  # the chain's own call that replied so. None: it came in a request


def missing_call(trace: Trace) -> str | None:
    """One that later calls build on, and that a damaged file has lost."""
    calls = by_id(trace)
    return next((call.parent_id for call in trace.calls if call.parent_id and call.parent_id not in calls), None)


def history(call: Call, calls: Mapping[str, Call]) -> list[Message]:
    """Its request's messages, then its reply. If an earlier call is missing, so are its messages."""
    lineage = [call]
    while lineage[-1].shared_messages and lineage[-1].parent_id in calls and len(lineage) <= len(calls):
        lineage.append(calls[lineage[-1].parent_id or ""])
    messages: list[Message] = []
    for link in reversed(lineage):
        messages[link.shared_messages :] = [*link.messages, link.reply]
    return messages


def offered(trace: Trace) -> dict[str, tuple[Tool, ...]]:
    """Each call's tools."""
    tools: dict[str, tuple[Tool, ...]] = {}
    for call in trace.calls:
        tools[call.call_id] = tools.get(call.parent_id or "", ()) if call.tools is None else call.tools
    return tools


def conversation(chain: Chain, calls: Mapping[str, Call]) -> list[Said]:
    """A reply that the client amended, as by filling in defaults, stands in the client's form."""
    *opening, reply = history(chain.calls[0], calls)
    said = [*(Said(message, None) for message in opening), Said(reply, chain.calls[0])]
    for before, call in zip(chain.calls, chain.calls[1:], strict=False):
        new = list(call.messages)
        if new and call.shared_messages == before.shared_messages + len(before.messages):
            said[-1] = Said(new.pop(0), before)
        said += [*(Said(message, None) for message in new), Said(call.reply, call)]
    return said


def news(messages: Sequence[Message]) -> Sequence[Message]:
    """What follows the last reply among them."""
    return messages[max((at + 1 for at, message in enumerate(messages) if message.role == "assistant"), default=0) :]


def brief(call: Call, calls: Mapping[str, Call]) -> str:
    """What it was last asked. Of a chain's first call, that is the instruction, past any worked examples."""
    return next((message.content for message in reversed(history(call, calls)) if message.role == "user"), "")


def pieces(message: Message) -> Iterator[str | Image]:
    """Its text, with its images in their places."""
    start = 0
    for image in message.images:
        yield from filter(None, [message.content[start : image.at], image])
        start = image.at
    yield from filter(None, [message.content[start:]])


def results_after(said: Sequence[Said], at: int) -> list[Message]:
    """The tool results that follow this message, if it is a reply."""
    if said[at].message.role != "assistant":
        return []
    following = (said[later].message for later in range(at + 1, len(said)))
    return list(takewhile(lambda message: message.role == "tool", following))


def answered(reply: Message, results: Sequence[Message]) -> list[ToolCall | None]:
    """The tool call that each result is for: by id, or in order where the client gave them other ids."""
    named = {call.id: call for call in reply.tool_calls}
    unnamed = (call for call in reply.tool_calls if all(call.id != result.tool_call_id for result in results))
    return [named.get(result.tool_call_id or "") or next(unnamed, None) for result in results]


def parsed(text: str | None) -> dict[str, Any] | None:
    """A JSON object, such as a tool call's arguments, or None if it is none."""
    try:
        return msgspec.json.decode(text or "{}", type=dict)
    except (msgspec.DecodeError, RecursionError):
        return None


def strings(value: object) -> Iterator[str]:
    waiting = [value]
    while waiting:
        if isinstance(item := waiting.pop(), str):
            yield item
        elif isinstance(item, dict | list):
            waiting += item.values() if isinstance(item, dict) else item


def chain_tree(trace: Trace) -> list[Chain]:
    """Every call is in one chain. Those that `is_work` are the chains of `samples.py`, where there are token ids."""
    chains: list[Chain] = []
    holding: dict[str | None, Chain] = {}
    for call in trace.calls:
        chain = holding.get(call.parent_id)
        if not (chain and _joins(call, chain.calls[-1])):
            chains.append(chain := Chain(len(chains) + 1, [], parent=chain.number if chain else None))
        chain.calls.append(call)
        holding[call.call_id] = chain
    calls, order = by_id(trace), {call.call_id: at for at, call in enumerate(trace.calls)}
    working: list[Chain] = []
    for chain in chains:
        first = chain.calls[0]
        if not is_turn(first):
            chain.kind, chain.agent = "lost" if first.status != "delivered" else "aside", chain.number
            continue
        parent = chains[chain.parent - 1] if chain.parent else None
        while parent and not parent.is_work:
            first = parent.calls[0] if parent.kind == "lost" else first  # a retry takes the lost call's place
            parent = chains[parent.parent - 1] if parent.parent else None
        if not working:
            chain.parent, chain.agent = None, chain.number
        else:
            parent = parent or working[-1]
            restarts = first.new_chain in _RESTARTS or first.new_chain == "first"
            twin = (
                first.new_chain == "retry" and parent.kind == "sub-agent" and first.parent_id == parent.calls[0].call_id
            )
            caller = calls.get(chain.calls[0].caller_id or "")
            if caller := caller or (_caller(chain, working, calls, order) if restarts or twin else None):
                chain.kind, chain.caller, chain.agent = "sub-agent", caller, chain.number
                chain.parent = holding[caller.call_id].number
            else:
                chain.kind = "continuation" if restarts or first.new_chain is None else "alternative"
                chain.parent, chain.agent = parent.number, parent.agent
        working.append(chain)
    return chains


def _joins(call: Call, last: Call) -> bool:
    alike = call.status == last.status == "delivered" and call.purpose == last.purpose
    return alike and not call.caller_id and call.parent_id == last.call_id and call.new_chain in (None, "branch")


def _caller(chain: Chain, earlier: Sequence[Chain], calls: Mapping[str, Call], order: Mapping[str, int]) -> Call | None:
    """A chain that names no caller is a sub-agent if a tool call holds its brief, or another waits until it ends."""
    start, end = order[chain.calls[0].call_id], order[chain.calls[-1].call_id]
    asked = " ".join(brief(chain.calls[0], calls).split())

    def latest(other: Chain) -> Call:
        return next(call for call in reversed(other.calls) if order[call.call_id] < start)

    for waiting in map(latest, reversed([*earlier[:1], *earlier[-_CALLERS:]])):
        for text in (text for call in waiting.reply.tool_calls for text in strings(parsed(call.arguments))):
            if 2 * len(text := " ".join(text.split())) > len(asked) and text in asked:
                return waiting
    for other in (other for other in earlier if order[other.calls[-1].call_id] > end):
        if not any(start < order[call.call_id] < end for call in other.calls):
            return latest(other)
    return None
