"""The little of an HTTP/1.1 client that engine servers need.

A server sends each token as an HTTP chunk of its own. This client takes all the chunks of a network read at once,
where aiohttp's does some Python work for each. The gateway's CPU per call on the workload of benchmarks/gateway, in
ms, as medians of interleaved runs on a busy 2-core AMD EPYC:

    reply                 this    aiohttp 3.14
    whole                  3.9     4.7
    streamed at once       5.5     6.5
    paced, 10 ms a token  21.6    21.0

So it gains nothing while each token is read by itself, and about 15% once tokens arrive faster than they are read.
Also, aiohttp's client waits for ever after a damaged chunk size in mid-answer, where this one fails the call.
"""

import asyncio
import re
import ssl
import time
from collections import deque
from urllib.parse import quote, urlsplit

CONNECT_SECONDS = 10
IDLE_SECONDS = 3  # the servers drop an idle connection at 5
MAX_HEAD = 1 << 16
READ_SIZE = 1 << 20

_STATUS_LINE = re.compile(r"http/1\.([01]) (\d{3})\b")
_CHUNK_HEAD = re.compile(rb"\r\n([0-9a-fA-F]{1,15})(?:[; \t][^\r\n]*)?\r\n")


class BadHttp(ConnectionError):
    """What the server sent is not a whole HTTP answer."""


class Chunks:
    """Takes a chunked body cut anywhere, and gives its content."""

    def __init__(self) -> None:
        self.ended = False
        self._left = 0  # of the current chunk
        self._last = False
        self._rest = b"\r\n"  # so that the first chunk's head looks like the others'

    def feed(self, data: bytes) -> bytes:
        at = min(self._left, len(data))
        left = self._left - at
        data = self._rest + data
        parts = [data[:at]]
        while not self._last and (head := _CHUNK_HEAD.match(data, at)):
            start = head.end()
            at = start + int(head[1], 16)
            if at == start:
                self._last = True
                at -= 2
            else:
                parts.append(data[start:at])
        self._left = left + max(at - len(data), 0)
        self._rest = data[at:]
        if self._last:
            self.ended = b"\r\n\r\n" in self._rest  # after any trailers
        if len(self._rest) > MAX_HEAD or (not self._last and self._rest.count(b"\n") > 1):
            raise BadHttp("a chunk of its answer has no size")
        return b"".join(parts)


class Connection:
    """One request at a time: `ask`, then `read` until it gives nothing."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self.status = 0
        self.ended = False
        self.idle_since = 0.0
        self._keep = False
        self._chunks: Chunks | None = None
        self._left: int | None = None  # with neither chunks nor a length, the body ends with the connection
        self._ahead = b""

    @property
    def reusable(self) -> bool:
        return self.ended and self._keep and not self._reader.at_eof() and not self._writer.is_closing()

    async def ask(self, request: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError("it closed the connection")
        self._writer.write(request)
        data = b""
        while b"\r\n\r\n" not in data:
            more = await self._reader.read(READ_SIZE)
            if not (more or data):
                raise ConnectionResetError("it closed the connection")
            if not more or len(data) > MAX_HEAD:
                raise BadHttp("its answer is not HTTP")
            data += more
        head, _, self._ahead = data.partition(b"\r\n\r\n")
        first, *lines = head.decode("latin-1").lower().split("\r\n")
        headers = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
        length = headers.get("content-length")
        status = _STATUS_LINE.match(first)
        if not status or not re.fullmatch(r"\d{1,18}", length or "0"):
            raise BadHttp("its answer is not HTTP")
        self.status = int(status[2])
        self._keep = status[1] == "1" and "close" not in headers.get("connection", "")
        self._chunks = Chunks() if "chunked" in headers.get("transfer-encoding", "") else None
        self._left = int(length) if length and not self._chunks else None
        self.ended = self._left == 0

    async def read(self) -> bytes:
        """Return all of the body that has arrived."""
        while not self.ended:
            data = self._ahead or await self._reader.read(READ_SIZE)
            self._ahead = b""
            if not data:
                if self._chunks or self._left:
                    raise BadHttp("its answer broke off")
                self.ended = True
            elif self._chunks:
                data = self._chunks.feed(data)
                self.ended = self._chunks.ended
            elif self._left:
                data = data[: self._left]
                self._left -= len(data)
                self.ended = not self._left
            if data:
                return data
        return b""

    async def read_all(self) -> bytes:
        parts = []
        while data := await self.read():
            parts.append(data)
        return b"".join(parts)

    def close(self) -> None:
        self._writer.transport.abort()


class Client:
    def __init__(self, url: str, key: str | None) -> None:
        parts = urlsplit(url)
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._address = parts.hostname, parts.port or (443 if self._tls else 80)
        self._prefix = quote(parts.path, safe="/%:@")
        self._headers = f"Host: {parts.netloc}\r\nContent-Type: application/json\r\n"
        self._headers += f"Authorization: Bearer {key}\r\n" if key else ""
        self._idle: deque[Connection] = deque()
        self._closed = False

    async def ask(self, path: str, body: bytes | None) -> Connection:
        """Send a GET, or a POST if there is a body. Returns the connection once the status is in: `release` it."""
        line = f"{'GET' if body is None else 'POST'} {self._prefix}{path} HTTP/1.1\r\n"
        request = f"{line}{self._headers}Content-Length: {len(body or b'')}\r\n\r\n".encode() + (body or b"")
        while self._idle and self._idle[0].idle_since < time.monotonic() - IDLE_SECONDS:
            self._idle.popleft().close()
        if self._idle:
            try:
                return await _asked(self._idle.pop(), request)
            except (ConnectionResetError, BrokenPipeError):
                pass  # the server closed it while it was idle
        async with asyncio.timeout(CONNECT_SECONDS):
            streams = await asyncio.open_connection(*self._address, ssl=self._tls, limit=READ_SIZE)
        return await _asked(Connection(*streams), request)

    def release(self, connection: Connection) -> None:
        if connection.reusable and not self._closed:
            connection.idle_since = time.monotonic()
            self._idle.append(connection)
        else:
            connection.close()

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop().close()


async def _asked(connection: Connection, request: bytes) -> Connection:
    try:
        await connection.ask(request)
    except BaseException:
        connection.close()
        raise
    return connection
