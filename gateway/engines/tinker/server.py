"""A session with a Tinker server, through its SDK. Whatever goes wrong in it is an `EngineError` that names the server.

The SDK retries a dead server for hours, so every wait here also watches the server's health.
"""

import asyncio
import os
import time
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, Self, TypeVar

import aiohttp
import tinker
from tinker.lib.base_url import DEFAULT_BASE_URL

from rolltap.core.errors import RolltapError, describe
from rolltap.gateway.engines.base import EngineError
from rolltap.gateway.settings import EngineSettings

KEY_VARIABLE = "TINKER_API_KEY"
CHECK_SECONDS = 5.0  # between health checks, and for each one
MAX_MISSED_CHECKS = 6

_NO_KEY = "tml-none"  # SkyRL asks for no key, but the SDK does
_SKYRL_NAME = "Tinker API Mock"  # what SkyRL calls itself

T = TypeVar("T")


class Server:
    def __init__(self, settings: EngineSettings) -> None:
        if len(settings.url) > 1:
            raise RolltapError("engine.url: the tinker engine takes one address at most")
        if not settings.url and os.environ.get("TINKER_BASE_URL"):
            raise RolltapError(
                "TINKER_BASE_URL is set. Give that address as engine.url, or unset it for hosted Tinker."
            )
        self.is_skyrl = bool(settings.url)
        self.url = settings.url[0].rstrip("/") if settings.url else DEFAULT_BASE_URL
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key or self.is_skyrl):
            raise RolltapError(f"hosted Tinker needs a key in {KEY_VARIABLE}. For a SkyRL server, set engine.url.")
        os.environ.setdefault("TINKER_TELEMETRY", "0")  # else the SDK reports its errors, with their tracebacks
        self.service = tinker.ServiceClient(base_url=self.url, api_key=self._key or _NO_KEY)
        self.context_window: int | None = None  # SkyRL states none
        self._checking = asyncio.Lock()
        self._next_check = 0.0
        self._missed_checks = 0

    def __str__(self) -> str:
        return f"SkyRL at {self.url}" if self.is_skyrl else "hosted Tinker"

    @classmethod
    async def connect(cls, settings: EngineSettings, model: str) -> Self:
        """Raises unless the server has this model: one model's ids are nonsense to another."""
        server = cls(settings)
        await server._identify()
        try:
            served = await server.wait("open a session", asyncio.to_thread(server._open_session))
            if model not in served:
                raise RolltapError(f"model.name: {server} has no {model}. It has {', '.join(served)}.")
        except BaseException:
            await server.close()
            raise
        server.context_window = served[model]
        return server

    async def wait(self, purpose: str, work: Awaitable[T]) -> T:
        """Wait for a call of the SDK, as long as the server lives. `purpose` is a verb's phrase, for the error."""
        task = asyncio.ensure_future(work)
        try:
            while True:
                await asyncio.wait([task], timeout=CHECK_SECONDS)
                if task.done():
                    return task.result()
                await self._require_alive()
        except Exception as error:  # the SDK raises its own errors, httpx's, and plain ValueErrors
            cause = describe(error).replace(self._key or _NO_KEY, "[key]")
            raise EngineError(f"{self} failed to {purpose}: {cause[:400]}") from error
        finally:
            task.cancel()

    async def healthy(self) -> bool:
        try:
            await self._ask("/api/v1/healthz")
        except EngineError:
            return False
        return True

    async def unload(self, model_id: str) -> None:
        """Free a model's place on SkyRL, which may have only one. Hosted Tinker frees it when the session ends."""
        if self.is_skyrl:
            with suppress(EngineError):  # it then expires with its session
                await self._ask("/api/v1/unload_model", {"model_id": model_id})

    async def close(self) -> None:
        with suppress(tinker.TinkerError, TimeoutError):  # SkyRL has no route that ends a session
            async with asyncio.timeout(CHECK_SECONDS):
                await self.service.close("success")

    async def _identify(self) -> None:
        """Check that the server answers. An address must be SkyRL's, since the backend allows for its loss."""
        if not self.is_skyrl:
            await self._ask("/api/v1/healthz")
        elif _SKYRL_NAME not in await self._ask("/"):
            raise RolltapError(f"engine.url: {self.url} is not the root of a SkyRL server. Hosted Tinker needs no URL.")

    def _open_session(self) -> dict[str, int | None]:
        """List the models, with their context windows. The SDK blocks as it connects, even in its async methods."""
        capabilities = self.service.get_server_capabilities()
        _ = self.service.holder
        return {
            model.model_name: model.max_context_length for model in capabilities.supported_models if model.model_name
        }

    async def _require_alive(self) -> None:
        async with self._checking:  # one check serves all the calls in flight
            if time.monotonic() >= self._next_check:
                self._missed_checks = 0 if await self.healthy() else self._missed_checks + 1
                self._next_check = time.monotonic() + CHECK_SECONDS
        if self._missed_checks >= MAX_MISSED_CHECKS:
            raise EngineError("it has stopped answering. Once it is back, the same command resumes a run.")

    async def _ask(self, path: str, body: Any = None) -> str:
        """Send a request that the SDK has no method for. Any answer but a server error shows that the server lives."""
        headers = {"X-API-Key": self._key or _NO_KEY}
        timeout = aiohttp.ClientTimeout(total=CHECK_SECONDS)
        try:
            async with (
                aiohttp.ClientSession(headers=headers, timeout=timeout, trust_env=True) as session,
                session.request(
                    "POST" if body else "GET", self.url + path, json=body, allow_redirects=False
                ) as response,
            ):
                if response.status >= 500:
                    raise EngineError(f"{self} answered {response.status} to {path}")
                return await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            cause = describe(error).replace(self._key or _NO_KEY, "[key]")
            raise EngineError(f"{self} did not answer: {cause[:400]}") from error
