"""A request in the form that LiteLLM takes, and its answers as the parts of a reply."""

import json
import secrets
from typing import Any

import msgspec
from msgspec import Struct

from rolltap.gateway.engines.base import EngineError, Outcome
from rolltap.gateway.types import Part, Reasoning, Request, RequestError, Text, ignored_option
from rolltap.traces.types import FinishReason, Image, Message, Sampling, Tool, ToolCall


def conversation(request: Request) -> dict[str, Any]:
    """What a call makes no sense without."""
    tools = {"tools": [_tool(tool) for tool in request.tools]} if request.tools else {}
    return {"messages": [_message(message) for message in request.messages]} | tools


def options(request: Request, sampling: Sampling) -> dict[str, Any]:
    """What a call can go without, if its provider does not take it."""
    stated: dict[str, Any] = msgspec.structs.asdict(sampling) | {"stop": list(sampling.stop) or None}
    if request.tools and request.required_tool:
        stated["tool_choice"] = {"type": "function", "function": {"name": request.required_tool}}
    elif request.tools and request.tool_choice != "auto":
        stated["tool_choice"] = request.tool_choice
    if request.response_schema:
        schema = json.loads(request.response_schema)
        strict = {} if request.schema_strict is None else {"strict": request.schema_strict}
        held = {
            "type": "json_schema",
            "json_schema": {"name": request.schema_name or "reply", "schema": schema} | strict,
        }
        stated["response_format"] = {"type": "json_object"} if schema == {"type": "object"} else held
    return {name: value for name, value in stated.items() if value is not None}


def left_out(request: Request) -> list[str]:
    fetched = any(_would_be_fetched(image) for message in request.messages for image in message.images)
    return ["image_url.detail"] * fetched + [ignored_option(key) for key in json.loads(request.template_options)]


def _would_be_fetched(image: Image) -> bool:
    """If a provider counts no tokens, LiteLLM downloads such an image to measure it. No setting stops that."""
    return image.detail == "high" and not image.url.startswith("data:")


def _tool(tool: Tool) -> dict[str, Any]:
    parameters = json.loads(tool.parameters) if tool.parameters else {"type": "object", "properties": {}}
    described = {"description": tool.description} if tool.description else {}
    return {"type": "function", "function": {"name": tool.name, "parameters": parameters} | described}


def _message(message: Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    content = _content(message) or (None if calls else "")
    rest = {"tool_calls": calls, "tool_call_id": message.tool_call_id, "name": message.name}
    rest["reasoning_content"] = message.reasoning
    return {"role": message.role, "content": content} | {key: value for key, value in rest.items() if value}


def _content(message: Message) -> str | list[dict[str, Any]]:
    if not message.images:
        return message.content
    parts: list[dict[str, Any]] = []
    start = 0
    for image in message.images:
        detail = {"detail": image.detail} if image.detail and not _would_be_fetched(image) else {}
        parts.append({"type": "text", "text": message.content[start : image.at]})
        parts.append({"type": "image_url", "image_url": {"url": image.url} | detail})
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

    def feed(self, data: dict[str, Any]) -> list[Part]:
        answer, parts = msgspec.convert(data, _Answer), list[Part]()
        self._usage = answer.usage or self._usage
        for choice in answer.choices:
            self._finish = choice.finish_reason or self._finish
            said = choice.delta or choice.message or _Said()
            parts += [Reasoning(said.reasoning_content)] if said.reasoning_content else []
            parts += [Text(text) for text in (said.content, said.refusal) if text]
            for piece in said.tool_calls or ():
                index = len(self._calls) if choice.message or piece.index is None else piece.index
                call, function = self._calls.get(index, ToolCall("", "", "")), piece.function
                self._calls[index] = ToolCall(
                    call.id or piece.id or "",
                    call.name or function.name or "",
                    call.arguments + (function.arguments or ""),
                )
        return parts

    def end(self, ignored: tuple[str, ...]) -> list[Part | Outcome]:
        if self._finish is None:
            raise EngineError("the provider's reply broke off")
        if self._finish == "content_filter":
            raise RequestError("invalid", "the provider's content filter ended the reply")
        cut = self._finish == "length"
        parts = [_checked(call, cut) for call in self._calls.values()]
        called = any(isinstance(part, ToolCall) for part in parts)
        finish: FinishReason = "length" if cut else "tool_calls" if called else "stop"
        malformed = any(isinstance(part, Text) for part in parts)
        return [*parts, Outcome(finish, self._usage.prompt_tokens, self._usage.completion_tokens, malformed, ignored)]


def _checked(call: ToolCall, cut: bool) -> ToolCall | Text:
    arguments = call.arguments or ("" if cut else "{}")
    try:
        if call.name and isinstance(msgspec.json.decode(arguments), dict):
            return ToolCall(call.id or f"call_{secrets.token_hex(12)}", call.name, arguments)
    except (ValueError, RecursionError):
        pass
    return Text(f"{call.name}({call.arguments})")
