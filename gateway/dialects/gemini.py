"""Gemini: its routes, replies and errors."""

from typing import Any

from msgspec.json import encode

from rolltap.gateway.dialects.base import Dialect, Exchange, Route
from rolltap.gateway.dialects.gemini_request import read_request
from rolltap.gateway.dialects.turns import arguments_object
from rolltap.gateway.types import (
    ContextOverflow,
    Delta,
    Event,
    Finished,
    Reasoning,
    Request,
    RequestError,
    SampledToken,
    Started,
    Text,
)
from rolltap.traces.types import Call

_STATUS_NAMES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ABORTED",
    413: "INVALID_ARGUMENT",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}
_TEXT = b'%s{"candidates":[{"content":{"role":"model","parts":[{"text":%s}]},"index":%d}]%s'
_THOUGHT = _TEXT.replace(b'{"text"', b'{"thought":true,"text"')


def _routes(*methods: str) -> tuple[str, ...]:
    return tuple(f"/{version}/models/{{model:.+}}:{method}" for version in ("v1beta", "v1") for method in methods)


class GeminiDialect(Dialect):
    paths = _routes("generateContent", "streamGenerateContent")
    count_paths = _routes("countTokens")

    def parse(self, body: bytes, route: Route) -> Exchange:
        request, thoughts = read_request(body, route.parts.get("model", ""), route.path.rpartition(":")[2])
        return GeminiExchange(request, route.model, thoughts, route.query.get("alt") == "sse")

    def error(self, error: RequestError) -> bytes:
        return _error(error)


class GeminiExchange(Exchange):
    """A stream is server-sent events, or else one JSON array that is written an item at a time."""

    def __init__(self, request: Request, model: str, thoughts: bool, sse: bool) -> None:
        self.request = request
        self.stream_type = "text/event-stream" if sse else "application/json"
        self._model = request.model or model
        self._thoughts = thoughts
        self._sse = sse
        self._before = b"data: " if sse else b"["  # the next chunk
        self._between, self._after = (b"data: ", b"\r\n\r\n") if sse else (b",\r\n", b"")
        self._tail = b"}" + self._after  # of each chunk of text

    def whole(self, finished: Finished) -> bytes:
        return self._response(finished, with_text=True)

    def event(self, event: Event) -> bytes:
        if isinstance(event, Delta):
            part = event.part
            if isinstance(part, Text):
                chunk = _TEXT
            elif isinstance(part, Reasoning) and self._thoughts:
                chunk = _THOUGHT
            else:  # calls go in the last chunk: the SDK runs each as it arrives, and the reply is not on disk yet
                return b""
            before, self._before = self._before, self._between
            return chunk % (before, encode(part.text), event.choice, self._tail)
        if isinstance(event, Started):
            self._tail = b"," + encode({"modelVersion": self._model, "responseId": event.call_id})[1:] + self._after
            return b""
        return self._before + self._response(event, with_text=False) + (self._after if self._sse else b"]")

    def keep_alive(self) -> bytes:
        return self.event(Delta(0, Text("")))

    def error_event(self, error: RequestError) -> bytes:
        """Among events it is bare JSON: the JavaScript SDK would take an error after `data:` for an empty reply."""
        return _error(error) + b"\n" if self._sse else self._before + _error(error) + b"]"

    def counted(self, tokens: int) -> bytes:
        return encode({"totalTokens": tokens})

    def _response(self, finished: Finished, with_text: bool) -> bytes:
        calls = finished.calls
        candidates: list[dict[str, Any]] = [
            {
                "content": {"role": "model", "parts": self._parts(call, with_text)},
                "finishReason": "MAX_TOKENS" if call.finish_reason == "length" else "STOP",
                "index": index,
            }
            for index, call in enumerate(calls)
        ]
        for candidate, tokens in zip(candidates, finished.tokens, strict=False):
            candidate |= _logprobs(tokens)
        prompt = calls[0].prompt_tokens
        sampled = sum(call.completion_tokens for call in calls)
        usage = {"promptTokenCount": prompt, "candidatesTokenCount": sampled, "totalTokenCount": prompt + sampled}
        names = {"modelVersion": self._model, "responseId": calls[0].call_id}
        return encode({"candidates": candidates, "usageMetadata": usage, **names})

    def _parts(self, call: Call, with_text: bool) -> list[dict[str, Any]]:
        reply = call.reply
        parts: list[dict[str, Any]] = []
        if with_text and self._thoughts and reply.reasoning:
            parts.append({"thought": True, "text": reply.reasoning})
        if with_text and reply.content:
            parts.append({"text": reply.content})
        parts += [{"functionCall": {"id": c.id, "name": c.name, "args": arguments_object(c)}} for c in reply.tool_calls]
        return parts or [{"text": ""}]  # the SDK's chat forgets a whole turn if any chunk of it has no parts


def _logprobs(tokens: tuple[SampledToken, ...]) -> dict[str, Any]:
    chosen = [{"token": token.text, "tokenId": token.id, "logProbability": token.logprob} for token in tokens]
    total = sum(token.logprob for token in tokens)
    return {
        "avgLogprobs": total / max(len(tokens), 1),
        "logprobsResult": {"chosenCandidates": chosen, "logProbabilitySum": total},
    }


def _error(error: RequestError) -> bytes:
    message = str(error)
    if isinstance(error, ContextOverflow):  # agents match on this wording, and compact
        message = (
            f"The input token count ({error.tokens}) exceeds the maximum number of tokens allowed ({error.window})."
        )
    elif error.kind == "context":
        message = f"The input token count exceeds the maximum number of tokens allowed: {message}"
    status = _STATUS_NAMES.get(error.status, "INTERNAL")
    return encode({"error": {"code": error.status, "message": message, "status": status}})
