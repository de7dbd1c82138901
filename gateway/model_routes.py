"""The routes that agents call: each dialect's, behind the limits on calls in flight."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web
from msgspec.structs import replace

from rolltap.gateway.access import Access
from rolltap.gateway.calls import Gateway
from rolltap.gateway.dialects.base import Dialect, Exchange, Route
from rolltap.gateway.dialects.registry import DIALECTS, MODEL_PATHS, describe_models
from rolltap.gateway.metrics import Metrics
from rolltap.gateway.types import Event, Finished, Refusal, Started

MAX_BODY_BYTES = 32 << 20
TOO_LARGE = f"the body is larger than {MAX_BODY_BYTES >> 20} MiB"
MAX_BYTES_IN_FLIGHT = 512 << 20  # of request bodies
DIALECT = web.RequestKey("dialect", Dialect)

_Serve = Callable[[web.Request, Exchange, str | None], Awaitable[web.StreamResponse]]


class ModelRoutes:
    def __init__(self, gateway: Gateway, access: Access, max_calls: int) -> None:
        self._gateway = gateway
        self._access = access
        self._max_calls = max_calls
        self._calls = self._bytes = 0
        self.metrics = Metrics(lambda: self._calls, lambda: len(gateway.episodes))

    def routes(self) -> list[web.RouteDef]:
        found = []
        for prefix in ("", "/e/{episode}"):
            for dialect in DIALECTS:
                for paths, serve in ((dialect.paths, self._call), (dialect.count_paths, self._count)):
                    found += [web.post(prefix + path, partial(self._admit, dialect, serve)) for path in paths]
            found += [web.get(prefix + path, self._models) for path in MODEL_PATHS]
        return found

    async def _models(self, http: web.Request) -> web.Response:
        self._access.episode(http)
        asked, window = http.match_info.get("model"), self._gateway.source.context_window
        return web.json_response(describe_models(http.path, http.headers, asked, self._gateway.model, window))

    async def _admit(self, dialect: Dialect, serve: _Serve, http: web.Request) -> web.StreamResponse:
        http[DIALECT], body, episode_id = dialect, bytearray(), None
        self._calls += 1
        try:
            episode_id = self._access.episode(http)
            if self._calls > self._max_calls:
                raise Refusal("busy", f"the gateway is at its limit of {self._max_calls} calls in flight. Try again.")
            await self._read(http, body)
            exchange = dialect.parse(bytes(body), Route(http.path, http.match_info, http.query, self._gateway.model))
            return await serve(http, exchange, episode_id)
        except Refusal as refusal:
            self._refused(refusal, episode_id)
            raise
        except asyncio.CancelledError:
            self.metrics.ended("undelivered")
            raise
        finally:
            self._calls -= 1
            self._bytes -= len(body)

    async def _read(self, http: web.Request, body: bytearray) -> None:
        """Counts it as it arrives, so that uploads that overlap cannot pass the limit together."""
        while data := await http.content.readany():
            body += data
            self._bytes += len(data)
            if len(body) > MAX_BODY_BYTES:
                raise Refusal("too_large", TOO_LARGE)
            if self._bytes - len(body) > MAX_BYTES_IN_FLIGHT:
                raise Refusal("busy", f"calls in flight hold over {MAX_BYTES_IN_FLIGHT >> 20} MiB. Try again.")

    def _refused(self, refusal: Refusal, episode_id: str | None) -> None:
        self.metrics.ended(refusal.kind)
        self._gateway.episodes.note_refusal(episode_id, refusal)

    async def _count(self, http: web.Request, exchange: Exchange, episode_id: str | None) -> web.StreamResponse:
        tokens = await self._gateway.count(exchange.request, episode_id)
        self.metrics.ended("counted")
        return web.Response(body=exchange.counted(tokens), content_type="application/json")

    async def _call(self, http: web.Request, exchange: Exchange, episode_id: str | None) -> web.StreamResponse:
        request, began = exchange.request, time.monotonic()
        if http.headers.get("X-Stainless-Retry-Count", "0") != "0":  # the openai and anthropic SDKs send it
            request = replace(request, repeated=True)
        kind = exchange.stream_type if request.stream else "application/json"
        headers = {"Cache-Control": "no-cache", "Content-Type": kind}
        response = web.StreamResponse(headers=headers) if request.stream else web.Response(headers=headers)

        async def send(event: Event) -> None:
            if isinstance(event, Finished):
                if isinstance(response, web.Response):
                    response.body = exchange.whole(event)
                await response.prepare(http)
                await response.write_eof(exchange.event(event) if request.stream else b"")
                self.metrics.delivered(event.calls, time.monotonic() - began)
            elif request.stream:
                if isinstance(event, Started):
                    self.metrics.first_token.observe(time.monotonic() - began)
                if data := exchange.event(event):
                    await response.prepare(http)  # not sooner, so that an early failure still gets its own status
                    await response.write(data)

        try:
            await self._gateway.call(request, episode_id, send)
        except ConnectionError:
            self.metrics.ended("undelivered")
        except Refusal as refusal:
            if not (response.prepared or (request.stream and refusal.kind in exchange.refusals_in_stream)):
                raise
            self._refused(refusal, episode_id)
            await response.prepare(http)
            await response.write_eof(exchange.error_event(refusal))
        return response
