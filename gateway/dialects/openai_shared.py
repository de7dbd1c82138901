"""What OpenAI's three APIs have in common."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from rolltap.gateway.dialects.options import Penalty, TopK, require_offered, top_k_or_none
from rolltap.gateway.dialects.turns import answered, joined
from rolltap.gateway.json_body import as_json
from rolltap.gateway.types import ContextOverflow, RequestError, SampledToken
from rolltap.traces.types import Call, Image, Message, Role, Sampling, Tool

Count = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Name = Annotated[str, Meta(min_length=1)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
TopP = Annotated[float, Meta(ge=0, le=1)]

DONE = b"data: [DONE]\n\n"

_CODES = {"unauthorized": "invalid_api_key", "busy": "rate_limit_exceeded", "context": "context_length_exceeded"}

# Fields that would change the reply, and that the gateway does not pass on. Each may be empty, or have this value.
_UNSUPPORTED: dict[str, object] = {
    "audio": None,
    "best_of": 1,
    "function_call": "none",
    "functions": None,
    "modalities": ["text"],
    "top_logprobs": 0,
    # Those that vLLM, SGLang and llama.cpp add.
    "add_generation_prompt": True,
    "allowed_token_ids": None,
    "bad_words": None,
    "chat_template": None,
    "continue_final_message": False,
    "documents": None,
    "dry_multiplier": 0,
    "ebnf": None,
    "echo": False,
    "grammar": None,
    "guided_choice": None,
    "guided_grammar": None,
    "guided_json": None,
    "guided_regex": None,
    "ignore_eos": False,
    "include_stop_str_in_output": False,
    "json_schema": None,
    "min_tokens": 0,
    "mirostat": 0,
    "prompt_logprobs": None,
    "regex": None,
    "repeat_penalty": 1,
    "stop_token_ids": None,
    "structured_outputs": None,
    "thinking_token_budget": None,
    "truncate_prompt_tokens": None,
    "typical_p": 1,
    "use_beam_search": False,
    "xtc_probability": 0,
}


class _StreamOptions(Struct):
    include_usage: bool | None = None


class SamplingBody(Struct, kw_only=True):
    """The sampling fields of all three APIs, with those that vLLM and SGLang add."""

    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=2)] | None = None  # less could overflow a logit
    logit_bias: dict[str, float] | None = None

    def sampling(self, max_tokens: int | None) -> Sampling:
        if self.logit_bias and any(self.logit_bias.values()):
            raise invalid("logit_bias", "this field is not supported. Leave it out")
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            max_tokens=max_tokens,
            top_k=top_k_or_none(self.top_k),
            min_p=self.min_p or None,
            frequency_penalty=self.frequency_penalty or None,
            presence_penalty=self.presence_penalty or None,
            repetition_penalty=None if self.repetition_penalty == 1 else self.repetition_penalty,
        )


class CompletionBody(SamplingBody, kw_only=True):
    """The fields that Chat Completions kept from Completions."""

    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    stop: str | Annotated[list[str], Meta(max_length=32)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: Count | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None

    def sampling(self, max_tokens: int | None) -> Sampling:
        given = [self.stop] if isinstance(self.stop, str) else self.stop or []
        stops = tuple(stop for stop in given if stop)
        return replace(super().sampling(max_tokens), seed=self.seed, stop=stops)

    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class ToolChoice(NamedTuple):
    mode: Literal["none", "auto", "required"]
    required: str | None = None
    allowed: tuple[str, ...] = ()


def invalid(param: str, problem: str) -> RequestError:
    return RequestError("invalid", f"{param}: {problem}", param)


def refuse_unsupported(raw: dict[str, Any]) -> None:
    for name, value in raw.items():
        if name in _UNSUPPORTED and value not in (None, "", [], {}, _UNSUPPORTED[name]):
            raise invalid(name, "this field is not supported. Leave it out")


def plain_choice(mode: Literal["none", "auto", "required"] | None, tools: Sequence[Tool]) -> ToolChoice:
    if mode == "required" and not tools:
        raise invalid("tool_choice", "a tool call is required, and the request has no tool that the model can call")
    return ToolChoice(mode or "auto")


def named_tool(name: str, tools: Sequence[Tool]) -> ToolChoice:
    require_offered([name], tools, "tool_choice")
    return ToolChoice("required", required=name)


def allowed_tools(
    mode: Literal["auto", "required"], names: Sequence[str], tools: Sequence[Tool], ignored: set[str]
) -> ToolChoice:
    """Read a `tool_choice` of type "allowed_tools". It stays in `ignored` unless the model's source enforces it."""
    require_offered(names, tools, "tool_choice")
    if not names:
        if mode == "required":
            raise invalid("tool_choice", "a tool call is required, and no tool is allowed")
        return ToolChoice("none")
    if any(tool.name not in names for tool in tools):
        ignored.add("tool_choice.allowed_tools")
    return ToolChoice(mode, allowed=tuple(dict.fromkeys(names)))


def token_logprobs(tokens: Sequence[SampledToken]) -> list[dict[str, Any]]:
    """Write log-probabilities as Chat Completions and Responses do."""
    return [
        {"token": token.text, "logprob": token.logprob, "bytes": list(token.utf8), "top_logprobs": []}
        for token in tokens
    ]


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
