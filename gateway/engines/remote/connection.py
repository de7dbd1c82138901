"""The HTTP link to one engine server. Whatever goes wrong on it is an `EngineError` that names the server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import msgspec

from rolltap.core.errors import describe
from rolltap.gateway.engines.base import EngineError
from rolltap.gateway.engines.remote.http1 import Client, Connection
from rolltap.gateway.engines.remote.json_ids import encode_json

T = TypeVar("T")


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
        url = url.rstrip("/").removesuffix("/v1")
        self.name = f"{product} at {url}"
        self._key = key and key.strip()
        self._client = Client(url, self._key)

    @asynccontextmanager
    async def request(self, path: str, body: Any = None) -> AsyncIterator[Connection]:
        """Send a request, with no time limit, since a call may queue. Leaving early hangs up, which stops its work."""
        try:
            response = await self._client.ask(path, None if body is None else encode_json(body))
            try:
                if response.status != 200:
                    text = (await response.read_all()).decode(errors="replace")
                    text = text.replace(self._key, "[key]") if self._key else text
                    raise Rejected(f"{self.name} answered {response.status} to {path}: {text[:400]}", response.status)
                yield response
            finally:
                self._client.release(response)
        except (OSError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise EngineError(f"{self.name} did not answer {path}: {describe(error)}") from error

    async def fetch(self, path: str, kind: type[T], body: Any = None) -> T:
        async with self._within(30, path), self.request(path, body) as response:
            return msgspec.json.decode(await response.read_all(), type=kind)

    async def tell(self, path: str, body: Any = None, seconds: float = 600) -> None:
        async with self._within(seconds, path), self.request(path, body) as response:
            await response.read_all()

    def close(self) -> None:
        self._client.close()

    @asynccontextmanager
    async def _within(self, seconds: float, path: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise EngineError(f"{self.name} did not answer {path} in {seconds:g} s") from None
