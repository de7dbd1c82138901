"""The one request and the one event stream that every dialect translates."""

from typing import Literal

from msgspec import Struct

from rolltap.traces.errors import RolltapError
from rolltap.traces.types import Call, Message, Sampling, Tool, ToolCall

RefusalKind = Literal["invalid", "context", "unauthorized", "forbidden", "not_found", "ended", "too_large", "failed"]
STATUS: dict[RefusalKind, int] = {
    "invalid": 400,
    "context": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "ended": 409,
    "too_large": 413,
    "failed": 503,
}


class Refusal(RolltapError):
    """Why a request gets no reply. Its dialect gives it the API's own shape."""

    def __init__(self, kind: RefusalKind, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.param = param
        self.status = STATUS[kind]


class ContextOverflow(Refusal):
    def __init__(self, tokens: int, window: int) -> None:
        super().__init__("context", f"a prompt of {tokens} tokens leaves no room in the context window of {window}")
        self.tokens = tokens
        self.window = window


class Request(Struct, frozen=True, kw_only=True):
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    may_call_tools: bool = True
    sampling: Sampling = Sampling()
    n: int = 1
    stream: bool = False
    stream_usage: bool = False
    model: str = ""
    dialect: str = ""
    template_options: str = "{}"  # JSON
    ignored: tuple[str, ...] = ()


class Text(Struct, frozen=True):
    text: str


class Reasoning(Struct, frozen=True):
    text: str


Part = Text | Reasoning | ToolCall


class Delta(Struct, frozen=True):
    choice: int
    part: Part


class Finished(Struct, frozen=True):
    """The last event: one call for each choice, already on disk."""

    calls: tuple[Call, ...]


Event = Delta | Finished
