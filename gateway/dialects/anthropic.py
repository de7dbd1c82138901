"""Anthropic Messages: its routes, replies and errors."""

from typing import Any

from msgspec.json import encode

from rolltap.gateway.dialects.anthropic_request import SIGNATURE, read_request
from rolltap.gateway.dialects.base import Dialect, Exchange, Route
from rolltap.gateway.dialects.turns import arguments_object
from rolltap.gateway.types import (
    ContextOverflow,
    Delta,
    Event,
    Finished,
    Reasoning,
    Request,
    RequestError,
    Started,
    Text,
)
from rolltap.traces.types import Call, ToolCall

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_DELTA = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{"type":"%s_delta","%s":'
_DELTA_END = b"}}\n\n"


class AnthropicDialect(Dialect):
    paths = ("/v1/messages",)
    count_paths = ("/v1/messages/count_tokens",)

    def parse(self, body: bytes, route: Route) -> Exchange:
        return AnthropicExchange(read_request(body, route.path.endswith(self.count_paths)), route.model)

    def error(self, error: RequestError) -> bytes:
        return encode({"type": "error", "error": _error(error), "request_id": None})


class AnthropicExchange(Exchange):
    def __init__(self, request: Request, model: str) -> None:
        self.request = request
        self._model = request.model or model
        self._open: type | None = None  # the kind of part in the stream's open block
        self._index = -1
        self._prefix = b""  # of each delta of the open block

    def whole(self, finished: Finished) -> bytes:
        call = finished.calls[0]
        content: list[dict[str, Any]] = []
        if call.reply.reasoning:
            content.append({"type": "thinking", "thinking": call.reply.reasoning, "signature": SIGNATURE})
        if call.reply.content:
            content.append({"type": "text", "text": call.reply.content})
        content += [_tool_use(tool_call, arguments_object(tool_call)) for tool_call in call.reply.tool_calls]
        usage = _usage(call.prompt_tokens, call.completion_tokens)
        return encode(self._message(call.call_id, content, usage) | _ending(call, finished.context_window))

    def event(self, event: Event) -> bytes:
        if isinstance(event, Delta):
            part = event.part
            if isinstance(part, ToolCall):
                start = self._begin(ToolCall, _tool_use(part, {}), b"input_json", b"partial_json")
                return start + self._prefix + encode(encode(arguments_object(part)).decode()) + _DELTA_END
            if type(part) is self._open:
                return self._prefix + encode(part.text) + _DELTA_END
            if isinstance(part, Text):
                start = self._begin(Text, {"type": "text", "text": ""}, b"text", b"text")
            else:
                block = {"type": "thinking", "thinking": "", "signature": ""}
                start = self._begin(Reasoning, block, b"thinking", b"thinking")
            return start + self._prefix + encode(part.text) + _DELTA_END
        if isinstance(event, Started):
            return _event("message_start", message=self._message(event.call_id, [], _usage(event.prompt_tokens, 0)))
        call = event.calls[0]
        usage = _usage(call.prompt_tokens, call.completion_tokens)  # a hosted model counts the prompt only now
        ending = _ending(call, event.context_window)
        return self._close() + _event("message_delta", delta=ending, usage=usage) + _event("message_stop")

    def keep_alive(self) -> bytes:
        return _event("ping")

    def error_event(self, error: RequestError) -> bytes:
        return _event("error", error=_error(error))

    def counted(self, tokens: int) -> bytes:
        return encode({"input_tokens": tokens})

    def _message(self, call_id: str, content: list[dict[str, Any]], usage: dict[str, int]) -> dict[str, Any]:
        head = {"id": f"msg_{call_id}", "type": "message", "role": "assistant", "model": self._model}
        return {**head, "content": content, "stop_reason": None, "stop_sequence": None, "usage": usage}

    def _begin(self, kind: type, block: dict[str, Any], delta: bytes, field: bytes) -> bytes:
        closed = self._close()
        self._open = kind
        self._index += 1
        self._prefix = _DELTA % (self._index, delta, field)
        return closed + _event("content_block_start", index=self._index, content_block=block)

    def _close(self) -> bytes:
        if self._open is None:
            return b""
        stop = _event("content_block_stop", index=self._index)
        if self._open is Reasoning:
            return _DELTA % (self._index, b"signature", b"signature") + encode(SIGNATURE) + _DELTA_END + stop
        return stop


def _event(name: str, **fields: Any) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (name.encode(), encode({"type": name, **fields}))


def _tool_use(call: ToolCall, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _ending(call: Call, context_window: int | None) -> dict[str, str | None]:
    if call.finish_reason == "stop" and call.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": call.stop_string}
    reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(call.finish_reason or "", "end_turn")
    window_is_full = call.prompt_tokens + call.completion_tokens == context_window
    if reason == "max_tokens" and window_is_full and call.completion_tokens != call.requested_sampling.max_tokens:
        reason = "model_context_window_exceeded"
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(prompt: int, sampled: int) -> dict[str, int]:
    """Report all three input counts: agents add them up to decide when to compact."""
    cache = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
    return {"input_tokens": prompt, **cache, "output_tokens": sampled}


def _error(error: RequestError) -> dict[str, str]:
    message = str(error)
    if isinstance(error, ContextOverflow):  # agents match on this wording, and compact
        message = f"prompt is too long: {error.tokens} tokens > {error.window} maximum"
    elif error.kind == "context":
        message = f"prompt is too long: {message}"
    return {"type": _ERROR_TYPES.get(error.status, "api_error"), "message": message}
