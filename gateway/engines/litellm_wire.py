"""A request in the form that LiteLLM takes, and its answers as the parts of a reply.

Signatures of reasoning are not kept, and the provider does not say which stop string ended a reply. A last assistant
message goes to the provider, which may continue it, although `ignored` lists it as a prefill.
"""

import json
import secrets
from typing import Any

import msgspec
from msgspec import Struct

from rolltap.gateway.engines.base import EngineError, Outcome
from rolltap.gateway.types import Part, Reasoning, Request, RequestError, Text, ignored_option
from rolltap.traces.types import FinishReason, Image, Message, Sampling, Tool, ToolCall


def conversation(request: Request) -> dict[str, Any]:
    """Build the arguments that every provider must take: the messages and the tools."""
    arguments = {"messages": [_message(message) for message in request.messages]}
    tools = [tool for tool in request.tools if not request.allowed_tools or tool.name in request.allowed_tools]
    if tools:
        arguments["tools"] = [_tool(tool) for tool in tools]
    return arguments


def options(request: Request, sampling: Sampling) -> dict[str, Any]:
    """Build the arguments that may be dropped if the provider does not take them."""
    stated: dict[str, Any] = msgspec.structs.asdict(sampling) | {"stop": list(sampling.stop) or None}
    stated["reasoning_effort"] = json.loads(request.template_options).get("reasoning_effort")
    if request.tools and request.required_tool:
        stated["tool_choice"] = {"type": "function", "function": {"name": request.required_tool}}
    elif request.tools and request.tool_choice != "auto":
        stated["tool_choice"] = request.tool_choice
    if request.response_schema:
        stated["response_format"] = _response_format(request, json.loads(request.response_schema))
    return {name: value for name, value in stated.items() if value is not None}


def _response_format(request: Request, schema: Any) -> dict[str, Any]:
    if schema == {"type": "object"}:
        return {"type": "json_object"}
    json_schema = {"name": request.schema_name or "reply", "schema": schema}
    if request.schema_strict is not None:
        json_schema["strict"] = request.schema_strict
    return {"type": "json_schema", "json_schema": json_schema}


def left_out(request: Request) -> list[str]:
    """Name the request's fields that no provider is sent."""
    names = []
    if any(_would_be_fetched(image) for message in request.messages for image in message.images):
        names.append("image_url.detail")
    return names + [ignored_option(key) for key in json.loads(request.template_options) if key != "reasoning_effort"]


def _would_be_fetched(image: Image) -> bool:
    """Whether LiteLLM may download the image to count its tokens. No setting stops that."""
    return image.detail == "high" and not image.url.startswith("data:")


def _tool(tool: Tool) -> dict[str, Any]:
    parameters = json.loads(tool.parameters) if tool.parameters else {"type": "object", "properties": {}}
    function = {"name": tool.name, "parameters": parameters}
    if tool.description:
        function["description"] = tool.description
    return {"type": "function", "function": function}


def _message(message: Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    content = _content(message) or (None if calls else "")
    rest = {
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
        "name": message.name,
        "reasoning_content": message.reasoning,
    }
    return {"role": message.role, "content": content} | {key: value for key, value in rest.items() if value}


def _content(message: Message) -> str | list[dict[str, Any]]:
    if not message.images:
        return message.content
    parts: list[dict[str, Any]] = []
    start = 0
    for image in message.images:
        image_url = {"url": image.url}
        if image.detail and not _would_be_fetched(image):
            image_url["detail"] = image.detail
        parts.append({"type": "text", "text": message.content[start : image.at]})
        parts.append({"type": "image_url", "image_url": image_url})
        start = image.at
    parts.append({"type": "text", "text": message.content[start:]})
    return [part for part in parts if part.get("text") != ""]


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None
    index: int | None = None


class _Said(Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct):
    delta: _Said | None = None
    message: _Said | None = None
    finish_reason: str | None = None


class _Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Answer(Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None


class HostedReply:
    """Takes a stream's chunks, or one whole answer. A tool call is given out once it is whole."""

    def __init__(self) -> None:
        self._calls: dict[int, ToolCall] = {}
        self._finish: str | None = None
        self._usage = _Usage()

    @property
    def holds_calls(self) -> bool:
        return bool(self._calls)

    def feed(self, data: dict[str, Any]) -> list[Part]:
        answer = msgspec.convert(data, _Answer)
        parts: list[Part] = []
        self._usage = answer.usage or self._usage
        for choice in answer.choices:
            self._finish = choice.finish_reason or self._finish
            said = choice.delta or choice.message or _Said()
            if said.reasoning_content:
                parts.append(Reasoning(said.reasoning_content))
            parts += [Text(text) for text in (said.content, said.refusal) if text]
            for piece in said.tool_calls or ():
                index = len(self._calls) if choice.message or piece.index is None else piece.index
                call = self._calls.get(index, ToolCall("", "", ""))
                self._calls[index] = ToolCall(
                    call.id or piece.id or "",
                    call.name or piece.function.name or "",
                    call.arguments + (piece.function.arguments or ""),
                )
        return parts

    def end(self, ignored: tuple[str, ...]) -> list[Part | Outcome]:
        if self._finish is None:
            raise EngineError("the provider's reply broke off")
        if self._finish == "content_filter":
            raise RequestError("invalid", "the provider's content filter ended the reply")
        cut = self._finish == "length"
        parts = [_checked(call, cut) for call in self._calls.values()]
        finish: FinishReason = "stop"
        if cut:
            finish = "length"
        elif any(isinstance(part, ToolCall) for part in parts):
            finish = "tool_calls"
        outcome = Outcome(
            finish=finish,
            prompt_tokens=self._usage.prompt_tokens,
            completion_tokens=self._usage.completion_tokens,
            malformed=any(isinstance(part, Text) for part in parts),
            ignored=ignored,
        )
        return [*parts, outcome]


def _checked(call: ToolCall, cut: bool) -> ToolCall | Text:
    """Return the tool call if it is well formed, and otherwise its text."""
    arguments = call.arguments or ("" if cut else "{}")
    try:
        if call.name and isinstance(msgspec.json.decode(arguments), dict):
            return ToolCall(call.id or f"call_{secrets.token_hex(12)}", call.name, arguments)
    except (ValueError, RecursionError):
        pass
    return Text(f"{call.name}({call.arguments})")
