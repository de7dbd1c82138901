"""How each family of models writes a tool call."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rolltap.gateway.settings import Family
from rolltap.traces.types import Message, Tool

Parsed = tuple[str, dict[str, Any]]  # a tool's name and its arguments


@dataclass(frozen=True)
class ToolSyntax:
    openers: tuple[str, ...]
    closer: str | None  # None: a call is the whole reply
    parse: Callable[[str, Sequence[Tool]], Parsed | None]  # given the text from the opener on, less the closer


def _json_call(text: str, _tools: Sequence[Tool]) -> Parsed | None:
    try:
        call = json.loads(text.removeprefix("<tool_call>").removeprefix("<|python_tag|>"), strict=False)
        arguments = call.get("arguments", call.get("parameters"))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        return (call["name"], arguments) if isinstance(call["name"], str) and isinstance(arguments, dict) else None
    except (ValueError, KeyError, AttributeError, RecursionError):
        return None


_FUNCTION = re.compile(r"<tool_call>\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def _xml_call(text: str, tools: Sequence[Tool]) -> Parsed | None:
    function = _FUNCTION.fullmatch(text)
    if not function:
        return None
    name, body = function.groups()
    if _PARAMETER.sub("", body).strip():  # there is text between the parameters
        return None
    schema: Any = next((json.loads(tool.parameters or "{}") for tool in tools if tool.name == name), {})
    return name, {key: _typed(value, key, schema) for key, value in _PARAMETER.findall(body)}


def _typed(value: str, key: str, schema: Any) -> Any:
    """Read a parameter's value. The XML form writes 7 and "7" alike, so only the tool's schema can tell them apart."""
    try:
        declared = schema["properties"][key]
        if any("string" in option.get("type", ()) for option in declared.get("anyOf", [declared])):
            return value
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return value


_HERMES = ToolSyntax(("<tool_call>",), "</tool_call>", _json_call)
SYNTAX: dict[Family, ToolSyntax] = {
    "hermes": _HERMES,
    "qwen_xml": ToolSyntax(("<tool_call>",), "</tool_call>", _xml_call),
    "llama3": ToolSyntax(('{"name"', '{"type"', "<|python_tag|>"), None, _json_call),
    "fallback": _HERMES,
}


def detect_family(template: str) -> Family:
    if "<tool_call>" in template and "<function=" in template:
        return "qwen_xml"
    if "<tool_call>" in template and "<arg_key>" not in template:
        return "hermes"
    if "<|start_header_id|>" in template and "tool_calls" in template:
        return "llama3"
    return "fallback"


BEFORE_TOOLS = "You can use these tools:"
AFTER_TOOLS = (
    'To use one, write:\n<tool_call>{"name": "the tool\'s name", "arguments": {"an argument": "its value"}}</tool_call>'
)


def tools_prompt(tools: Sequence[Tool]) -> str:
    """Describe the tools in the system message, for a template that has no place for them."""
    listed = [
        json.dumps(
            {"name": tool.name, "description": tool.description, "parameters": json.loads(tool.parameters or "{}")},
            ensure_ascii=False,
        )
        for tool in tools
    ]
    return "\n".join([BEFORE_TOOLS, *listed, AFTER_TOOLS])


def without_tool_roles(messages: Sequence[Message]) -> list[Message]:
    """Turn tool calls into the assistant's text, and each run of results into one user turn."""
    plain: list[Message] = []
    for index, message in enumerate(messages):
        if message.role == "tool":
            earlier = f"{plain.pop().content}\n" if index and messages[index - 1].role == "tool" else ""
            plain.append(Message("user", f"{earlier}<tool_response>\n{message.content}\n</tool_response>"))
        else:
            calls = [
                f'<tool_call>{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}</tool_call>'
                for call in message.tool_calls
            ]
            plain.append(Message(message.role, "\n".join(filter(None, [message.content, *calls]))))
    return plain
