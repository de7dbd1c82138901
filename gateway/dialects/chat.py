"""OpenAI Chat Completions."""

import json
import secrets
import time
from collections import Counter
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from rolltap.gateway.bodies import as_json, read_json, typed, unread
from rolltap.gateway.dialects.base import Dialect, Exchange, Route
from rolltap.gateway.types import ContextOverflow, Event, Finished, Reasoning, Refusal, Request, Started, Text
from rolltap.traces.types import Call, Message, Sampling, Tool, ToolCall

_Count = Annotated[int, Meta(ge=1, le=2**63 - 1)]


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Invocation(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _ToolCall(Struct):
    function: _Invocation
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class _Function(Struct):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(Struct):
    type: Literal["function"]
    function: _Function


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    model: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    stop: str | Annotated[list[str], Meta(max_length=32)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def _message(message: _Message, place: str) -> Message:
    content = message.content
    if content is None and message.role != "assistant":
        raise Refusal("invalid", f"{place}.content is required in a {message.role} message", f"{place}.content")
    if isinstance(content, list):
        for index, part in enumerate(content):
            if part.type not in ("text", "refusal") or (part.text is None and part.refusal is None):
                param = f"{place}.content[{index}]"
                raise Refusal("invalid", f"{param}: only parts with text are supported, not {part.type!r}", param)
        content = ("" if message.role == "assistant" else "\n").join(p.text or p.refusal or "" for p in content)
    return Message(
        "system" if message.role == "developer" else message.role,
        content or "",
        message.reasoning_content or message.reasoning or "",
        tuple(
            ToolCall(c.id or "", c.function.name, as_json(c.function.arguments) or "") for c in message.tool_calls or ()
        ),
        message.tool_call_id,
        message.name,
    )


class ChatDialect(Dialect):
    paths = ("/v1/chat/completions",)

    def parse(self, body: bytes, route: Route) -> Exchange:
        raw = read_json(body)
        wire = typed(raw, _Body)
        ignored = set(unread(raw, wire)) - {"messages.tool_calls.type"}
        if wire.tool_choice not in (None, "auto", "none"):
            ignored.add("tool_choice")
        stops = [wire.stop] if isinstance(wire.stop, str) else wire.stop or []
        request = Request(
            messages=tuple(_message(message, f"messages[{index}]") for index, message in enumerate(wire.messages)),
            tools=tuple(
                Tool(t.function.name, t.function.description, as_json(t.function.parameters)) for t in wire.tools or ()
            ),
            tool_choice="none" if wire.tool_choice == "none" else "auto",
            sampling=Sampling(
                temperature=wire.temperature,
                top_p=wire.top_p,
                max_tokens=wire.max_completion_tokens or wire.max_tokens,
                seed=wire.seed,
                stop=tuple(filter(None, stops)),
            ),
            n=wire.n or 1,
            stream=bool(wire.stream),
            model=wire.model or "",
            dialect="chat",
            template_options=json.dumps(wire.chat_template_kwargs or {}, sort_keys=True),
            ignored=tuple(sorted(ignored)),
        )
        return ChatExchange(request, route.model, bool(wire.stream_options and wire.stream_options.include_usage))

    def error(self, refusal: Refusal) -> bytes:
        return _error(refusal)


class ChatExchange(Exchange):
    def __init__(self, request: Request, model: str, stream_usage: bool) -> None:
        self.request = request
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        self._head["model"] = request.model or model
        self._stream_usage = stream_usage
        self._begun: set[int] = set()
        self._tool_calls: Counter[int] = Counter()

    def whole(self, finished: Finished) -> bytes:
        choices = [
            {"index": index, "message": _reply(call.reply), "logprobs": None, "finish_reason": call.finish_reason}
            for index, call in enumerate(finished.calls)
        ]
        usage = _usage(finished.calls)
        return msgspec.json.encode(self._head | {"object": "chat.completion", "choices": choices, "usage": usage})

    def event(self, event: Event) -> bytes:
        if isinstance(event, Started):
            return b""
        if isinstance(event, Finished):
            chunks = [self._delta(index, {}, call.finish_reason) for index, call in enumerate(event.calls)]
            if self._stream_usage:
                chunks.append(self._chunk(choices=[], usage=_usage(event.calls)))
            return b"".join(chunks) + b"data: [DONE]\n\n"
        if isinstance(event.part, Text):
            return self._delta(event.choice, {"content": event.part.text})
        if isinstance(event.part, Reasoning):
            return self._delta(event.choice, {"reasoning_content": event.part.text})
        call = {"index": self._tool_calls[event.choice]} | _tool_call(event.part)
        self._tool_calls[event.choice] += 1
        return self._delta(event.choice, {"tool_calls": [call]})

    def error_event(self, refusal: Refusal) -> bytes:
        return b"data: %s\n\n" % _error(refusal)

    def _delta(self, choice: int, delta: dict[str, Any], finish: str | None = None) -> bytes:
        if choice not in self._begun:
            self._begun.add(choice)
            delta = {"role": "assistant"} | (delta or {"content": ""})
        return self._chunk(choices=[{"index": choice, "delta": delta, "logprobs": None, "finish_reason": finish}])

    def _chunk(self, **fields: Any) -> bytes:
        return b"data: %s\n\n" % msgspec.json.encode(self._head | {"object": "chat.completion.chunk"} | fields)


def _tool_call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _reply(reply: Message) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": reply.content, "refusal": None}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message |= {"content": reply.content or None, "tool_calls": [_tool_call(call) for call in reply.tool_calls]}
    return message


def _usage(calls: tuple[Call, ...]) -> dict[str, int]:
    prompt, sampled = calls[0].prompt_length, sum(len(call.sampled_ids) for call in calls)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}


def _error(refusal: Refusal) -> bytes:
    error = {
        "message": str(refusal),
        "type": "server_error" if refusal.status >= 500 else "invalid_request_error",
        "param": refusal.param,
        "code": "invalid_api_key" if refusal.kind == "unauthorized" else None,
    }
    if isinstance(refusal, ContextOverflow):  # agents match on this wording, and compact
        error |= {"param": "messages", "code": "context_length_exceeded"}
        error["message"] = (
            f"This model's maximum context length is {refusal.window} tokens. "
            f"However, your messages resulted in {refusal.tokens} tokens. Please reduce the length of the messages."
        )
    return msgspec.json.encode({"error": error})
