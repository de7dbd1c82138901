"""The little of an HTTP/1.1 client that engine servers need.

A server sends each token as an HTTP chunk of its own. This client only buffers what arrives, and later takes all the
chunks at once, where aiohttp's does some Python work for each. Also, aiohttp's client waits for ever after a damaged
chunk size in mid-answer, where this one fails the call.
"""

import asyncio
import re
import ssl
import time
from collections import deque
from typing import cast
from urllib.parse import quote, urlsplit

CONNECT_SECONDS = 10
IDLE_SECONDS = 3  # the servers drop an idle connection at 5
MAX_HEAD = 1 << 16
MAX_UNREAD = 1 << 20  # bytes, beyond which the server has to wait

_LAST_CHUNK = b"0\r\n\r\n"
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


class Wire(asyncio.Protocol):
    """A socket, and the bytes that have arrived on it. While they are held, they do not wake the reader."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.closed = False
        self._loop = asyncio.get_running_loop()
        self._unread = bytearray()
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._hold: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._unread += data
        if len(self._unread) > MAX_UNREAD:
            self.transport.pause_reading()
        elif self._hold and not self._unread.endswith(_LAST_CHUNK):
            return
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        self.closed = True
        self._error = error
        self._wake()

    def hold(self, period_ms: int) -> None:
        """Hold what arrives, but for the end of a chunked body, until the clock's next multiple of the period.

        So all streams wake in the same pass of the event loop, which costs less than a pass for each.
        """
        if not (self._hold or self._unread or self.closed):
            now_ms = round(self._loop.time() * 1000)
            self._hold = self._loop.call_later((period_ms - now_ms % period_ms) / 1000, self._wake)

    async def read(self) -> bytes:
        """Return all that has arrived, or nothing once the connection has closed."""
        while self._hold or not (self._unread or self.closed):
            self._waiter = self._loop.create_future()
            await self._waiter
        if self._error and not self._unread:
            raise self._error
        data = bytes(self._unread)
        self._unread.clear()
        if len(data) > MAX_UNREAD and not self.closed:
            self.transport.resume_reading()
        return data

    def _wake(self) -> None:
        if self._hold:
            self._hold.cancel()
            self._hold = None
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Connection:
    """One request at a time: `ask`, then `read` until it gives nothing."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self.status = 0
        self.ended = False
        self.idle_since = 0.0
        self._keep = False
        self._chunks: Chunks | None = None
        self._left: int | None = None  # with neither chunks nor a length, the body ends with the connection
        self._ahead = b""

    @property
    def reusable(self) -> bool:
        return self.ended and self._keep and not self._wire.transport.is_closing()

    async def ask(self, request: bytes) -> None:
        if self._wire.transport.is_closing():
            raise ConnectionResetError("it closed the connection")
        self._wire.transport.write(request)
        data = b""
        while b"\r\n\r\n" not in data:
            more = await self._wire.read()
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
            data = self._ahead or await self._wire.read()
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

    def hold(self, period_ms: int) -> None:
        """Let the next `read` gather what arrives for up to this long. It still returns as soon as the body ends."""
        if self._chunks and not self.ended:
            self._wire.hold(period_ms)

    async def read_all(self) -> bytes:
        parts = []
        while data := await self.read():
            parts.append(data)
        return b"".join(parts)

    def close(self) -> None:
        self._wire.transport.abort()


class Client:
    def __init__(self, url: str, key: str | None) -> None:
        parts = urlsplit(url)
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._address = parts.hostname or "", parts.port or (443 if self._tls else 80)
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
            _, wire = await asyncio.get_running_loop().create_connection(Wire, *self._address, ssl=self._tls)
        return await _asked(Connection(wire), request)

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
