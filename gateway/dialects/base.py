"""What the server needs from a dialect."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from rolltap.gateway.types import ErrorKind, Event, Finished, Request, RequestError


class Route(NamedTuple):
    """What a request says outside its body."""

    path: str
    parts: Mapping[str, str]  # the {names} in the dialect's path
    query: Mapping[str, str]
    model: str  # the served one, for a request that names none


class Exchange(ABC):
    """One request, and the writer of its reply."""

    request: Request
    stream_type = "text/event-stream"
    errors_in_stream: tuple[ErrorKind, ...] = ()  # the API reports these in a stream even before it has begun

    @abstractmethod
    def whole(self, finished: Finished) -> bytes: ...

    @abstractmethod
    def event(self, event: Event) -> bytes:
        """Return a stream's next bytes. Nothing before `Finished` may let a client take the reply as whole."""

    @abstractmethod
    def keep_alive(self) -> bytes:
        """Return an event that adds nothing to the reply. A comment would not do, since clients wait for events."""

    @abstractmethod
    def error_event(self, error: RequestError) -> bytes:
        """End a stream that has begun."""

    def counted(self, tokens: int) -> bytes:
        """Write the reply for one of the dialect's `count_paths`."""
        raise NotImplementedError


class Dialect(ABC):
    paths: tuple[str, ...]  # as aiohttp writes routes
    count_paths: tuple[str, ...] = ()

    @abstractmethod
    def parse(self, body: bytes, route: Route) -> Exchange:
        """Read a request. Raises nothing but `RequestError`, whatever the body holds."""

    @abstractmethod
    def error(self, error: RequestError) -> bytes:
        """Write the body that goes with `error.status`."""
