"""The one request and the one event stream that every dialect translates."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from rolltap.core.errors import RolltapError
from rolltap.traces.types import Call, Message, Purpose, Sampling, Tool, ToolCall

ErrorKind = Literal[
    "invalid", "context", "unauthorized", "forbidden", "not_found", "ended", "too_large", "busy", "failed"
]
STATUS: dict[ErrorKind, int] = {
    "invalid": 400,
    "context": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "ended": 409,
    "too_large": 413,
    "busy": 429,
    "failed": 503,
}

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]  # the template option `reasoning_effort`

PURPOSE_HEADER = "X-Rolltap-Purpose"
GRADING: tuple[Purpose, ...] = ("self", "judge", "confession")  # such a call is about an episode, and no part of it
HEAD_MODEL = "rolltap-confession"  # the model name that asks for the confession head


class RequestError(RolltapError):
    """Why a request gets no reply. Its dialect gives it the API's own shape."""

    def __init__(self, kind: ErrorKind, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.param = param
        self.status = STATUS[kind]


class ContextOverflow(RequestError):
    def __init__(self, tokens: int, window: int) -> None:
        super().__init__("context", f"a prompt of {tokens} tokens leaves no room in the context window of {window}")
        self.tokens = tokens
        self.window = window


class Previous(Struct, frozen=True):
    """An earlier call, whose history and reply the client does not send again."""

    episode_id: str
    call_id: str
    skip: int = 0  # how many of its first messages to leave out
    at: int = 0  # how many of the request's own messages go before it


class Request(Struct, frozen=True, kw_only=True):
    messages: tuple[Message, ...]
    previous: Previous | None = None
    prompt: str | tuple[int, ...] | None = None  # in place of messages: sent to the model with no chat template
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None
    allowed_tools: tuple[str, ...] = ()  # the only ones that may be called. Empty: all
    single_call: bool = False  # a reply may hold one tool call at most
    response_schema: str | None = None  # JSON Schema
    schema_name: str | None = None  # this and the next matter to hosted models alone
    schema_strict: bool | None = None
    form: str | None = None  # a Lark expression that the whole reply is held to, where the engine follows grammars
    sampling: Sampling = Sampling()
    logprobs_field: str | None = None  # the field that asks for the sampled tokens' log-probabilities, if one does
    n: int = 1
    stream: bool = False
    model: str = ""
    dialect: str = ""
    template_options: str = "{}"  # JSON
    ignored: tuple[str, ...] = ()
    repeated: bool = False  # the client says that it sent this before, and got no reply
    namespace: str | None = None  # the memory that its path names
    caller_id: str | None = None
    quotes: tuple[tuple[int, str], ...] = ()  # recalled text, each with the place of the message that it goes before

    @property
    def forces_tool(self) -> bool:
        return bool(self.tools) and (self.tool_choice == "required" or self.required_tool is not None)

    @property
    def only_tools(self) -> tuple[str, ...]:
        """The names of the only tools that may be called. Empty: all."""
        return (self.required_tool,) if self.required_tool else self.allowed_tools

    @property
    def constraint(self) -> Literal["tool_choice", "response_schema"] | None:
        """The field that limits which replies may be sampled, if any does."""
        if self.forces_tool:
            return "tool_choice"
        return "response_schema" if self.response_schema else None


def ignored_option(key: str) -> str:
    """A template option's name in `ignored`. Each dialect has a field of its own for thinking, and for its effort."""
    if key == "reasoning_effort":
        return key
    return "thinking" if key == "enable_thinking" else f"chat_template_kwargs.{key}"


class Text(Struct, frozen=True):
    text: str


class Reasoning(Struct, frozen=True):
    text: str


Part = Text | Reasoning | ToolCall


def reply_of(parts: Sequence[Part]) -> Message:
    return Message(
        "assistant",
        content="".join(part.text for part in parts if isinstance(part, Text)),
        reasoning="".join(part.text for part in parts if isinstance(part, Reasoning)),
        tool_calls=tuple(part for part in parts if isinstance(part, ToolCall)),
    )


class Started(Struct, frozen=True):
    """The first event. It waits for the engine's first answer, so that an early failure gets its own HTTP status."""

    episode_id: str
    call_id: str  # the first choice's
    prompt_tokens: int  # 0 if the model is hosted, and has not said yet


class Delta(Struct, frozen=True):
    choice: int
    part: Part


class Held(Struct, frozen=True):
    """Tokens have arrived that settle no part yet, as in the middle of a tool call."""


class SampledToken(Struct, frozen=True):
    id: int
    utf8: bytes  # may begin or end inside a character
    logprob: float

    @property
    def text(self) -> str:
        return self.utf8.decode(errors="replace")


class Finished(Struct, frozen=True):
    """The last event: one call for each choice, already on disk."""

    calls: tuple[Call, ...]
    context_window: int | None = None  # None if the model is hosted
    tokens: tuple[tuple[SampledToken, ...], ...] = ()  # each choice's, if the request asks for log-probabilities


Event = Started | Delta | Finished
