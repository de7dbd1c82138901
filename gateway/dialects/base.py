"""What the server needs from a dialect."""

from typing import Protocol

from rolltap.gateway.types import Event, Finished, Refusal, Request


class Encoder(Protocol):
    """Writes the reply to one request."""

    def whole(self, finished: Finished) -> bytes: ...

    def event(self, event: Event) -> bytes:
        """Server-sent events."""

    def error_event(self, refusal: Refusal) -> bytes: ...


class Dialect(Protocol):
    path: str

    def parse(self, body: bytes) -> Request: ...

    def encoder(self, request: Request, model: str) -> Encoder: ...

    def error(self, refusal: Refusal) -> bytes: ...
