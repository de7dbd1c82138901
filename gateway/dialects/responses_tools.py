"""The Responses API's tools, as the plain functions that chat templates know, and their calls back again.

A free-form tool becomes a function with one string argument, `input`. Its grammar is shown in that argument's
description, and is not enforced.
"""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from rolltap.gateway.dialects.openai_shared import invalid
from rolltap.gateway.json_body import as_json
from rolltap.traces.types import Tool, ToolCall

# Ends the id of a free-form call whose arguments were not one string, and were handed over as JSON instead.
# Clients keep a call's id, so it tells us how to restore the arguments, and the chain continues.
_AS_JSON = "_asjson"


class WireTool(Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    tools: "list[WireTool] | None" = None


class _Origin(NamedTuple):
    name: str
    namespace: str | None = None
    free_form: bool = False


class Toolbox:
    """The tools of one request. What has no effect is added to `ignored`."""

    def __init__(self, ignored: set[str]) -> None:
        self.tools: list[Tool] = []
        self._origins: dict[str, _Origin] = {}
        self._ignored = ignored

    def add(self, tools: Iterable[WireTool], place: str, namespace: str | None = None, preface: str = "") -> None:
        for index, tool in enumerate(tools):
            if tool.type not in ("function", "custom", "namespace"):
                self._ignored.add(f"tools.{tool.type}")  # OpenAI runs these itself, or trains its models on them
            elif not tool.name:
                raise invalid(f"{place}[{index}].name", f"a {tool.type} tool needs a name")
            elif tool.type != "namespace":
                origin = _Origin(tool.name, namespace, free_form=tool.type == "custom")
                self._offer(tool, origin, preface, f"{place}[{index}]")
                preface = ""  # a namespace's description is said once, on its first tool
            elif namespace is None:
                self.add(tool.tools or (), f"{place}[{index}].tools", tool.name, tool.description or "")
            else:
                raise invalid(f"{place}[{index}]", "a namespace cannot hold another")

    def item(self, call: ToolCall) -> dict[str, Any]:
        """Build the output item for a call, but for its own id and status."""
        origin = self._origins.get(call.name, _Origin(call.name))
        item = {"type": "function_call", "call_id": call.id, "name": origin.name}
        if origin.namespace:
            item["namespace"] = origin.namespace
        if not origin.free_form:
            return item | {"arguments": call.arguments}
        text = _only_input(call.arguments)
        if text is not None:
            return item | {"type": "custom_tool_call", "input": text}
        return item | {"type": "custom_tool_call", "call_id": call.id + _AS_JSON, "input": call.arguments}

    def _offer(self, tool: WireTool, origin: _Origin, preface: str, place: str) -> None:
        name = flat_name(origin.name, origin.namespace)
        if self._origins.setdefault(name, origin) != origin:
            raise invalid(f"{place}.name", f"two different tools would both be named {name!r}")
        if tool.strict:
            self._ignored.add("tools.strict")
        description = "\n\n".join(filter(None, (preface, tool.description))) or None
        parameters = self._input_schema(tool.format or {}) if origin.free_form else tool.parameters
        self.tools.append(Tool(name, description, as_json(parameters)))

    def _input_schema(self, form: dict[str, Any]) -> dict[str, Any]:
        about = "The tool's whole free-form input."
        if form.get("type") == "grammar":
            self._ignored.add("tools.format")  # shown to the model, but not enforced
            about += f" It follows this {form.get('syntax')} grammar:\n{form.get('definition')}"
        properties = {"input": {"type": "string", "description": about}}
        return {"type": "object", "properties": properties, "required": ["input"]}


def flat_name(name: str, namespace: str | None) -> str:
    """Join a tool's name to its namespace. Tools outside any namespace are in "functions"."""
    return name if not namespace or namespace == "functions" else f"{namespace.removesuffix('__')}__{name}"


def own_call_id(call_id: str) -> str:
    return call_id.removesuffix(_AS_JSON)


def free_form_arguments(call_id: str, text: str) -> str:
    return text if call_id.endswith(_AS_JSON) else json.dumps({"input": text}, ensure_ascii=False)


def _only_input(arguments: str) -> str | None:
    try:
        match msgspec.json.decode(arguments):
            case {"input": str(text), **others} if not others:
                return text
    except (ValueError, RecursionError):  # a hosted model's arguments need not be JSON
        pass
    return None
