"""OpenAI Chat Completions."""

import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from rolltap.gateway.dialects.base import Dialect, Exchange, Route
from rolltap.gateway.dialects.openai_shared import (
    DONE,
    CompletionBody,
    Count,
    Name,
    ToolChoice,
    allowed_tools,
    content_of,
    error_body,
    invalid,
    named_tool,
    plain_choice,
    refuse_unsupported,
    response_schema,
    results_first,
    token_logprobs,
    usage,
)
from rolltap.gateway.dialects.options import template_options
from rolltap.gateway.json_body import as_json, read_json, typed, unread
from rolltap.gateway.types import Delta, Effort, Event, Finished, Reasoning, Request, RequestError, Text
from rolltap.traces.types import Image, Message, Role, Tool, ToolCall

_encode = msgspec.json.encode
_ENDING = b',"logprobs":%s,"finish_reason":%s}]}\n\n'
_TEXT_ENDING = b"}" + _ENDING % (b"null", b"null")


class _ImageUrl(Struct):
    url: Name
    detail: str | None = None


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Name | _ImageUrl | None = None


class _Invocation(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _ToolCall(Struct):
    function: _Invocation
    id: str | None = None
    type: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class _Function(Struct):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(Struct):
    type: Literal["function"]
    function: _Function


class _Named(Struct):
    name: str


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _Choice(Struct):
    type: str
    function: _Named | None = None
    allowed_tools: _Allowed | None = None


class _Schema(Struct):
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _Body(CompletionBody):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Choice | None = None
    parallel_tool_calls: bool | None = None
    response_format: _Format | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def _message(message: _Message, index: int) -> Message:
    role: Role = "system" if message.role == "developer" else message.role
    content = message.content
    images: tuple[Image, ...] = ()
    if isinstance(content, list):
        content, images = content_of([_part(part, index, at) for at, part in enumerate(content)], role)
    elif content is None and role != "assistant":
        raise invalid(f"messages[{index}].content", f"a {message.role} message needs content")
    return Message(
        role,
        content=content or "",
        reasoning=message.reasoning_content or message.reasoning or "",
        tool_calls=tuple(map(_read_tool_call, message.tool_calls)) if message.tool_calls else (),
        tool_call_id=message.tool_call_id,
        name=message.name,
        images=images,
    )


def _read_tool_call(call: _ToolCall) -> ToolCall:
    return ToolCall(call.id or "", call.function.name, as_json(call.function.arguments) or "")


def _part(part: _Part, message: int, index: int) -> str | Image:
    if part.type in ("text", "refusal") and (part.text is not None or part.refusal is not None):
        return part.text or part.refusal or ""
    if part.type == "image_url" and (image := part.image_url):
        return Image(image) if isinstance(image, str) else Image(image.url, detail=image.detail)
    place = f"messages[{message}].content[{index}]"
    raise invalid(place, f"only parts with text or an image_url are supported, not this {part.type!r}")


def _tool_choice(wire: _Body, tools: Sequence[Tool], ignored: set[str]) -> ToolChoice:
    choice = wire.tool_choice
    if not isinstance(choice, _Choice):
        return plain_choice(choice, tools)
    if choice.function:
        return named_tool(choice.function.name, tools)
    if choice.allowed_tools:
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        return allowed_tools(choice.allowed_tools.mode, names, tools, ignored)
    raise invalid("tool_choice", f"only a function or allowed_tools is supported, not this {choice.type!r}")


class ChatDialect(Dialect):
    paths = ("/v1/chat/completions",)

    def parse(self, body: bytes, route: Route) -> Exchange:
        raw = read_json(body)
        wire = typed(raw, _Body)
        refuse_unsupported(raw)
        ignored = set(unread(raw, wire))
        if wire.parallel_tool_calls is False:
            ignored.add("parallel_tool_calls")
        form = wire.response_format
        schema = (form and form.json_schema) or _Schema()
        functions = [tool.function for tool in wire.tools or ()]
        tools = tuple(Tool(tool.name, tool.description, as_json(tool.parameters)) for tool in functions)
        choice = _tool_choice(wire, tools, ignored)
        request = Request(
            messages=results_first([_message(message, index) for index, message in enumerate(wire.messages)]),
            tools=tools,
            tool_choice=choice.mode,
            required_tool=choice.required,
            allowed_tools=choice.allowed,
            single_call=wire.parallel_tool_calls is False,
            response_schema=response_schema(form.type, schema.schema) if form else None,
            schema_name=schema.name,
            schema_strict=schema.strict,
            sampling=wire.sampling(wire.max_completion_tokens or wire.max_tokens),
            logprobs_field="logprobs" if wire.logprobs else None,
            n=wire.n or 1,
            stream=bool(wire.stream),
            model=wire.model or "",
            dialect="chat",
            template_options=template_options(wire.chat_template_kwargs, effort=wire.reasoning_effort),
            ignored=tuple(sorted(ignored)),
        )
        return ChatExchange(request, route.model, wire.streams_usage())

    def error(self, error: RequestError) -> bytes:
        return error_body(error, "messages")


class ChatExchange(Exchange):
    def __init__(self, request: Request, model: str, stream_usage: bool) -> None:
        self.request = request
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": request.model or model,
        }
        self._stream_usage = stream_usage
        self._openings: dict[int, bytes] = {}  # for each choice that has begun, its chunks' bytes up to the delta
        self._tool_calls: dict[int, int] = {}  # how many each choice has sent

    def whole(self, finished: Finished) -> bytes:
        choices = [
            {
                "index": index,
                "message": _reply(call.reply),
                "logprobs": _logprobs(finished, index),
                "finish_reason": call.finish_reason,
            }
            for index, call in enumerate(finished.calls)
        ]
        return _encode(self._head | {"object": "chat.completion", "choices": choices, "usage": usage(finished.calls)})

    def event(self, event: Event) -> bytes:
        if type(event) is Delta:
            part = event.part
            if type(part) is Text and (opening := self._openings.get(event.choice)):  # once a token, so no dicts
                return b"".join((opening, b'{"content":', _encode(part.text), _TEXT_ENDING))
            return self._delta(event.choice, self._fields(event))
        if not isinstance(event, Finished):
            return b""
        chunks = []
        for index, call in enumerate(event.calls):
            if event.tokens and index not in self._openings:  # the SDK counts a first chunk's log-probabilities twice
                chunks.append(self._delta(index, {}))
            chunks.append(self._delta(index, {}, call.finish_reason, _logprobs(event, index)))
        if self._stream_usage:
            chunks.append(self._chunk(choices=[], usage=usage(event.calls)))
        return b"".join(chunks) + DONE

    def keep_alive(self) -> bytes:
        return self._delta(0, {})

    def error_event(self, error: RequestError) -> bytes:
        return b"data: %s\n\n" % error_body(error, "messages")

    def _fields(self, event: Delta) -> dict[str, Any]:
        if isinstance(event.part, Text):
            return {"content": event.part.text}
        if isinstance(event.part, Reasoning):
            return {"reasoning_content": event.part.text}
        index = self._tool_calls.get(event.choice, 0)
        self._tool_calls[event.choice] = index + 1
        return {"tool_calls": [{"index": index} | _tool_call(event.part)]}

    def _delta(self, choice: int, delta: dict[str, Any], finish: str | None = None, logprobs: Any = None) -> bytes:
        if choice not in self._openings:
            self._openings[choice] = self._chunk(choices=[{"index": choice, "delta": 0}]).removesuffix(b"0}]}\n\n")
            delta = {"role": "assistant"} | (delta or {"content": ""})
        return self._openings[choice] + _encode(delta) + _ENDING % (_encode(logprobs), _encode(finish))

    def _chunk(self, **fields: Any) -> bytes:
        return b"data: %s\n\n" % _encode(self._head | {"object": "chat.completion.chunk"} | fields)


def _logprobs(finished: Finished, choice: int) -> dict[str, Any] | None:
    return {"content": token_logprobs(finished.tokens[choice]), "refusal": None} if finished.tokens else None


def _tool_call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _reply(reply: Message) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": reply.content, "refusal": None}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message |= {"content": reply.content or None, "tool_calls": [_tool_call(call) for call in reply.tool_calls]}
    return message
