"""The HTTP link to one engine server. Whatever goes wrong on it is an `EngineError` that names the server."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiohttp
import msgspec

from rolltap.gateway.engines.base import EngineError
from rolltap.traces.errors import describe

T = TypeVar("T")

UNLIMITED = aiohttp.ClientTimeout(sock_connect=10)  # a call may queue, and a reply may be long


class Rejected(EngineError):
    """The server answered, with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Fault(msgspec.Struct):
    """An error inside a stream that began with 200."""

    message: str = ""
    code: int | None = None

    def error(self, product: str) -> Rejected:
        return Rejected(f"{product} failed: {self.message[:400]}", self.code or 500)


class Link:
    def __init__(self, product: str, url: str, key: str | None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._key = key
        self.name = f"{product} at {self._url}"
        self._http = aiohttp.ClientSession(
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            skip_auto_headers=("Accept-Encoding",),
            cookie_jar=aiohttp.DummyCookieJar(),
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),  # the servers drop an idle one at 5 s
            read_bufsize=1 << 20,
        )

    @asynccontextmanager
    async def request(
        self, path: str, body: Any = None, timeout: aiohttp.ClientTimeout = UNLIMITED
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A POST if there is a body. Leaving before the answer's end hangs up, which makes a server stop its work."""
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            async with self._http.request(
                method, self._url + path, data=data, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status != 200:
                    text = (await response.read()).decode(errors="replace")
                    text = text.replace(self._key, "[key]") if self._key else text
                    raise Rejected(f"{self.name} answered {response.status} to {path}: {text[:400]}", response.status)
                yield response
        except (aiohttp.ClientError, OSError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise EngineError(f"{self.name} did not answer {path}: {describe(error)}") from error

    async def fetch(self, path: str, kind: type[T], body: Any = None) -> T:
        async with self.request(path, body, aiohttp.ClientTimeout(30)) as response:
            return msgspec.json.decode(await response.read(), type=kind)

    async def tell(self, path: str, body: Any = None, seconds: float = 600) -> None:
        async with self.request(path, body, aiohttp.ClientTimeout(seconds, sock_connect=10)) as response:
            await response.read()

    async def close(self) -> None:
        await self._http.close()
