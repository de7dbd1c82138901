"""Hand messages and tools to a chat template in the form that it takes, and fill in what it leaves out."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from rolltap.gateway.json_body import parse_arguments
from rolltap.gateway.tokens.formats.calls import write_calls
from rolltap.gateway.tokens.formats.family import Family
from rolltap.gateway.tokens.formats.ids import with_family_ids
from rolltap.traces.types import Message, Tool, ToolCall

BEFORE_TOOLS = "You can use these tools:"
BEFORE_CALLS = "To use one, write its line with the values filled in:"

Wire = dict[str, Any]
Defuse = Callable[[Any, str], Any]  # keeps a value's control tokens as text, given the role that wrote it


def _unchanged(value: Any, role: str) -> Any:
    return value


@dataclass(frozen=True)
class ChatFormat:
    """A model's family, and how much of it the chat template does by itself. proof.py finds that out."""

    family: Family
    lists_tools: bool = False
    writes_calls: bool = False
    writes_several: bool = True  # calls in one message
    arguments_as_text: bool = False
    calls_stand_alone: bool = False  # it writes calls only where the content is null
    text_with_reasoning: bool = True  # it takes both beside calls
    text_after_results: bool = False  # it puts the text beside calls after their results, and ends the turn there
    reasons: bool = False
    refusal: str | None = None  # why requests with tools cannot be served

    @property
    def gateway_lists_tools(self) -> bool:
        return self.family.unlisted_tools and not self.lists_tools

    def tools_prompt(self, tools: Sequence[Tool], defuse: Defuse = _unchanged) -> str:
        """List the tools, and a call of each. A small model would copy the names in a made-up example."""
        listed = [
            {"name": tool.name, "description": tool.description, "parameters": json.loads(tool.parameters or "{}")}
            for tool in tools
        ]
        listed = defuse(listed, "system")
        lines = [json.dumps(tool, ensure_ascii=False) for tool in listed]
        calls = [write_calls([_blank_call(tool)], self.family.calls[0]) for tool in listed]
        return "\n".join([BEFORE_TOOLS, *lines, BEFORE_CALLS, *calls])

    def variables(self, messages: Sequence[Message], tools: Sequence[Tool], defuse: Defuse = _unchanged) -> Wire:
        """Return the template's `messages` and `tools`."""
        messages = with_family_ids(messages, self.family)
        if self.writes_calls and not self.writes_several:
            messages = list(_one_call_each(messages))
        if self.text_after_results:
            messages = _with_open_turn(messages)
        wires = [self._message(message, defuse) for message in messages]
        if self.family.result_role == "user":
            wires = _results_from_the_user(wires)
        offered = [defuse(_tool(tool), "system") for tool in tools]
        if self.lists_tools or not tools:
            return {"messages": wires, "tools": offered or None}
        if not (wires and wires[0]["role"] == "system"):
            wires.insert(0, {"role": "system", "content": ""})
        if self.family.tools_field:
            wires[0][self.family.tools_field] = json.dumps([tool["function"] for tool in offered], ensure_ascii=False)
        elif self.gateway_lists_tools:
            wires[0]["content"] = "\n\n".join(filter(None, [wires[0]["content"], self.tools_prompt(tools, defuse)]))
        return {"messages": wires, "tools": None}

    def _message(self, message: Message, defuse: Defuse) -> Wire:
        reasoning = message.reasoning
        if message.tool_calls and message.content and not self.text_with_reasoning:
            reasoning = ""
        optional = {self.family.reasoning.field: reasoning, "tool_call_id": message.tool_call_id, "name": message.name}
        wire: Wire = {"content": message.content} | {key: value for key, value in optional.items() if value}
        wire = {"role": message.role, **defuse(wire, message.role)}
        if message.tool_calls and self.writes_calls:
            wire["tool_calls"] = [self._call(call, defuse) for call in message.tool_calls]
            if self.calls_stand_alone:
                wire["content"] = None
        elif message.tool_calls:
            calls = [ToolCall("", *defuse([call.name, call.arguments], "assistant")) for call in message.tool_calls]
            wire["content"] = "\n".join(filter(None, [wire["content"], write_calls(calls, self.family.calls[0])]))
        elif message.role == "tool" and not self.writes_calls and self.family.result_role != "user":
            wire["role"] = self.family.result_role
        return wire

    def _call(self, call: ToolCall, defuse: Defuse) -> Wire:
        function = {"name": call.name, "arguments": parse_arguments(call.arguments)}
        wire: Wire = defuse({"id": call.id, "type": "function", "function": function}, "assistant")
        if self.arguments_as_text and not isinstance(function["arguments"], str):
            wire["function"]["arguments"] = json.dumps(wire["function"]["arguments"], ensure_ascii=False)
        return wire


def _tool(tool: Tool) -> Wire:
    function = {"name": tool.name, "description": tool.description, "parameters": json.loads(tool.parameters or "null")}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _blank_call(tool: Wire) -> ToolCall:
    keys = tool["parameters"].get("properties")
    blanks = [f"{json.dumps(key, ensure_ascii=False)}: ..." for key in (keys if isinstance(keys, dict) else ())]
    return ToolCall("", tool["name"], "{" + ", ".join(blanks) + "}")


def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """Give each later call of a reply a message of its own, in front of its result."""
    waiting: list[ToolCall] = []
    for at, message in enumerate(messages):
        if message.role == "tool" and waiting and messages[at - 1].role == "tool":
            yield Message("assistant", tool_calls=(waiting.pop(0),))
        elif message.role != "tool":
            yield from (Message("assistant", tool_calls=(call,)) for call in waiting)
            waiting = list(message.tool_calls[1:])
        yield replace(message, tool_calls=message.tool_calls[:1])


def _with_open_turn(messages: Sequence[Message]) -> list[Message]:
    """If the model is to go on after results, show the text beside their calls as reasoning, which ends no turn."""
    shown = list(messages)
    at = next((at for at in reversed(range(len(shown))) if shown[at].role != "tool"), 0)
    if at < len(shown) - 1 and shown[at].tool_calls:
        reasoning = "\n".join(filter(None, [shown[at].reasoning, shown[at].content]))
        shown[at] = replace(shown[at], content="", reasoning=reasoning)
    return shown


def _results_from_the_user(wires: Sequence[Wire]) -> list[Wire]:
    """Turn each run of results into one user turn."""
    turns: list[Wire] = []
    for at, wire in enumerate(wires):
        if wire["role"] != "tool":
            turns.append(wire)
            continue
        earlier = turns.pop()["content"] + "\n" if at and wires[at - 1]["role"] == "tool" else ""
        turns.append({"role": "user", "content": f"{earlier}<tool_response>\n{wire['content']}\n</tool_response>"})
    return turns
