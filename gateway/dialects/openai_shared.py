"""What OpenAI's three APIs have in common."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from rolltap.gateway.dialects.turns import answered, joined
from rolltap.gateway.json_body import as_json
from rolltap.gateway.types import ContextOverflow, RequestError
from rolltap.traces.types import Call, Image, Message, Role, Sampling

Count = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Name = Annotated[str, Meta(min_length=1)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
TopP = Annotated[float, Meta(ge=0, le=1)]

DONE = b"data: [DONE]\n\n"

_CODES = {"unauthorized": "invalid_api_key", "busy": "rate_limit_exceeded", "context": "context_length_exceeded"}


class _StreamOptions(Struct):
    include_usage: bool | None = None


class CompletionBody(Struct, kw_only=True):
    """The fields that Chat Completions kept from Completions."""

    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    stop: str | Annotated[list[str], Meta(max_length=32)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    max_tokens: Count | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None

    def sampling(self, max_tokens: int | None) -> Sampling:
        given = [self.stop] if isinstance(self.stop, str) else self.stop or []
        stops = tuple(stop for stop in given if stop)
        return Sampling(
            temperature=self.temperature, top_p=self.top_p, max_tokens=max_tokens, seed=self.seed, stop=stops
        )

    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


def invalid(param: str, problem: str) -> RequestError:
    return RequestError("invalid", f"{param}: {problem}", param)


def content_of(parts: Sequence[str | Image], role: Role) -> tuple[str, tuple[Image, ...]]:
    """Join a message's parts. A reply's are pieces of one text, and any other message's are lines."""
    if role == "assistant":
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) == len(parts):
            return "".join(texts), ()
    message = joined(role, parts)
    return message.content, message.images


def results_first(messages: Iterable[Message], after_calls: bool = False) -> tuple[Message, ...]:
    """Put tool results right after their calls, and in their order, ahead of what the user said in between."""
    ordered: list[Message] = []
    results: list[Message] = []
    said: list[Message] = []
    for message in messages:
        if after_calls and message.role == "tool":
            results.append(message)
            continue
        if after_calls and message.role == "user":
            said.append(message)
            continue
        if after_calls:
            ordered += answered(ordered, results) + said
            results, said = [], []
        ordered.append(message)
        after_calls = bool(message.tool_calls)
    return (*ordered, *answered(ordered, results), *said)


def response_schema(kind: str, schema: dict[str, Any] | None) -> str | None:
    """Return the JSON Schema for a format of "text", "json_object" or "json_schema"."""
    if kind == "text":
        return None
    return as_json({"type": "object"} if schema is None else schema)


def template_options(options: dict[str, Any] | None) -> str:
    """Serialise `chat_template_kwargs`, which vLLM and SGLang add to the API."""
    return json.dumps(options, sort_keys=True) if options else "{}"


def usage(calls: Sequence[Call]) -> dict[str, int]:
    prompt = calls[0].prompt_tokens
    sampled = sum(call.completion_tokens for call in calls)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}


def error_fields(error: RequestError, prompt_field: str) -> dict[str, str | None]:
    message = str(error)
    param = error.param
    if isinstance(error, ContextOverflow):  # agents match on these wordings, and compact
        message = (
            f"This model's maximum context length is {error.window} tokens. However, your {prompt_field} "
            f"resulted in {error.tokens} tokens. Please reduce the length of the {prompt_field}."
        )
    if error.kind == "context":
        param = prompt_field
        if prompt_field == "input":
            message = f"Your input exceeds the context window of this model. {message}"
    kind = "rate_limit_error" if error.kind == "busy" else "invalid_request_error"
    return {
        "message": message,
        "type": "server_error" if error.status >= 500 else kind,
        "param": param,
        "code": _CODES.get(error.kind),
    }


def error_body(error: RequestError, prompt_field: str) -> bytes:
    return msgspec.json.encode({"error": error_fields(error, prompt_field)})
