"""Read one reply from a server, as server-sent events or in one piece."""

import asyncio
import io
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, Protocol

from rolltap.gateway.engines.base import EngineError
from rolltap.gateway.engines.remote.base import Piece
from rolltap.gateway.engines.remote.connection import Link
from rolltap.gateway.engines.remote.http1 import Connection

COALESCE_MS = 50  # so a fast stream moves on 20 times a second, which still looks continuous
MAX_LINE = 1 << 26  # bytes. The longest real lines repeat a prompt's or a reply's ids


class Reader(Protocol):
    """Reads one reply in a server's wire format, and checks it against the server's own counts."""

    def read(self, events: list[bytes]) -> Piece:
        """Read one event or more. A reply that is not streamed is one event."""


class EventSplitter:
    """Takes server-sent events cut anywhere, and gives the JSON object of each that is whole."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        lines = io.BytesIO(data).readlines()  # several times faster than `split` on long lines
        rest = b"" if data.endswith(b"\n") else lines.pop()
        if lines and self._rest:
            lines[0] = bytes(self._rest) + lines[0]
            self._rest.clear()
        self._rest += rest
        if len(self._rest) > MAX_LINE:
            raise EngineError(f"the engine sent a line of over {MAX_LINE} bytes")
        # The others are blank lines, comments and [DONE]. A damaged one shows up as a gap in the token counts.
        return [line[6:] for line in lines if line != b"\n" and line.startswith(b"data: {")]


async def read_reply(
    link: Link, path: str, body: dict[str, Any], reader: Reader, coalesce: bool = False
) -> AsyncGenerator[Piece, None]:
    """Yield one piece for all that has arrived: the busier the gateway, the less a token costs it.

    With `coalesce`, tokens that follow a piece closely wait for one another. The first and the last never wait.
    """
    async with link.request(path, body) as response:
        if not body["stream"]:
            yield reader.read([await response.read_all()])
            return
        splitter = EventSplitter()
        while data := await response.read():
            if events := splitter.feed(data):
                ids, logprobs, finish = reader.read(events)
                if finish:
                    await _drain(response)
                if ids or finish:
                    yield ids, logprobs, finish
                    if coalesce:
                        response.hold(COALESCE_MS)


async def _drain(response: Connection) -> None:
    """Read what follows a whole reply, so that the connection can be used again. The reply does not depend on it."""
    if not response.ended:
        with suppress(OSError):
            async with asyncio.timeout(1):
                await response.read_all()
