"""The routes that agents call: each dialect's, behind the limits on calls in flight."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aiohttp import web
from msgspec.structs import replace

from rolltap.gateway.calls import Gateway
from rolltap.gateway.dialects.base import Dialect, Exchange, Route
from rolltap.gateway.dialects.registry import DIALECTS, MODEL_PATHS, describe_models
from rolltap.gateway.episodes.cache import require_own
from rolltap.gateway.grading import grade
from rolltap.gateway.http.auth import Access
from rolltap.gateway.http.limits import Limits
from rolltap.gateway.http.metrics import Metrics
from rolltap.gateway.logprobs import sampled_tokens
from rolltap.gateway.recall.hooks import require_namespace
from rolltap.gateway.types import HEAD_MODEL, PURPOSE_HEADER, Event, Finished, Held, Request, RequestError, Started
from rolltap.gateway.workers.worker import Misdirected
from rolltap.traces.types import CALL_HEADER, CALLER_HEADER, EPISODE_HEADER

DIALECT = web.RequestKey("dialect", Dialect)

PREFIXES = ("", "/e/{episode}", "/m/{namespace}", "/m/{namespace}/e/{episode}", "/e/{episode}/m/{namespace}")

KEEP_ALIVE_SECONDS = 10.0  # agents hang up on a silent stream: Codex after 300 s without an event

_Serve = Callable[[web.Request, Exchange, str | None], Awaitable[web.StreamResponse]]


class ModelRoutes:
    def __init__(self, gateway: Gateway, access: Access, limits: Limits) -> None:
        self._gateway = gateway
        self._access = access
        self._limits = limits
        self.metrics = Metrics(lambda: self._limits.calls, lambda: len(gateway.episodes))

    def routes(self) -> list[web.RouteDef]:
        found = []
        for prefix in PREFIXES:
            for dialect in DIALECTS:
                call = partial(self._admit, dialect, self._call)
                count = partial(self._admit, dialect, self._count)
                found += [web.post(prefix + path, call) for path in dialect.paths]
                found += [web.post(prefix + path, count) for path in dialect.count_paths]
            found += [web.get(prefix + path, self._models) for path in MODEL_PATHS]
        return found

    async def _models(self, http: web.Request) -> web.Response:
        self._access.episode(http)
        if asked := http.match_info.get("model"):
            return web.json_response(self._describe(http, asked))
        listing = self._describe(http, None)
        entries = listing["data"] if "data" in listing else listing["models"]
        entries += [self._describe(http, name) for name in self._gateway.routes]
        if "last_id" in listing:
            listing["last_id"] = entries[-1]["id"]
        return web.json_response(listing)

    def _describe(self, http: web.Request, name: str | None) -> Any:
        """Describe the model of that name. With no name, give a list that holds the policy."""
        served = self._gateway.routes.get(name or "") or self._gateway
        return describe_models(http.path, http.headers, name, served.model, served.source.context_window)

    async def _admit(self, dialect: Dialect, serve: _Serve, http: web.Request) -> web.StreamResponse:
        """Check the caller's key and the limits, read and parse the body, and hand the request to `serve`."""
        http[DIALECT] = dialect
        episode_id = None
        try:
            episode_id = self._access.episode(http)
            await self._check_namespace(http, episode_id)
            with self._limits.admitted(episode_id) as body:
                while data := await http.content.readany():
                    self._limits.receive(episode_id, body, data)
                route = Route(http.path, http.match_info, http.query, self._gateway.model)
                exchange = dialect.parse(bytes(body), route)
                if not episode_id:
                    self._require_own_previous(exchange.request, body)
                routed = self._gateway.routes.get(exchange.request.model)
                if routed and not routed.settings.is_frozen:
                    self._access.require_no_browser(http)
                return await serve(http, exchange, episode_id)
        except RequestError as error:
            self._note_error(http, error, episode_id)
            raise
        except asyncio.CancelledError:
            self.metrics.ended("undelivered")
            raise

    def _require_own_previous(self, request: Request, body: bytearray) -> None:
        """The id of an earlier response names its episode, which may be another worker's."""
        worker = self._gateway.episodes.worker
        owner = worker.owner(request.previous.episode_id if request.previous else None)
        if owner != worker.index:
            raise Misdirected(owner, bytes(body))

    async def _check_namespace(self, http: web.Request, episode_id: str | None) -> None:
        namespace = http.match_info.get("namespace")
        if namespace is None:
            return
        self._gateway.require_memory()
        require_namespace(namespace)
        if episode_id and self._access.is_confined(http):
            async with self._gateway.episodes.use(episode_id, create=True) as episode:
                require_own(episode.row, namespace)

    def _note_error(self, http: web.Request, error: RequestError, episode_id: str | None) -> None:
        self.metrics.ended(error.kind)
        if PURPOSE_HEADER not in http.headers:
            self._gateway.episodes.note_request_error(episode_id, error)

    async def _count(self, http: web.Request, exchange: Exchange, episode_id: str | None) -> web.StreamResponse:
        tokens = await self._gateway.count(_request(http, exchange), episode_id)
        self.metrics.ended("counted")
        return web.Response(body=exchange.counted(tokens), content_type="application/json")

    async def _call(self, http: web.Request, exchange: Exchange, episode_id: str | None) -> web.StreamResponse:
        """Pass a request to the gateway, and write its events back in the request's dialect."""
        request = _request(http, exchange)
        began = time.monotonic()
        # The openai and anthropic SDKs send this header. After a 429, it need not mean that a reply was lost.
        if http.headers.get("X-Stainless-Retry-Count", "0") != "0" and not self._limits.refused_lately:
            request = replace(request, repeated=True)
        kind = exchange.stream_type if request.stream else "application/json"
        headers = {"Cache-Control": "no-cache", "Content-Type": kind}
        response = web.StreamResponse(headers=headers) if request.stream else web.Response(headers=headers)
        written_at = began

        async def send(event: Event | Held) -> None:
            nonlocal written_at
            if isinstance(event, Finished):
                return await finish(event)
            now = time.monotonic()
            if isinstance(event, Started):
                response.headers.update({CALL_HEADER: event.call_id, EPISODE_HEADER: event.episode_id})
                if request.stream:
                    self.metrics.first_token.observe(now - began)
            if not request.stream:
                return
            data = b"" if isinstance(event, Held) else exchange.event(event)
            if not data and now - written_at >= KEEP_ALIVE_SECONDS:
                data = exchange.keep_alive()
            if data:
                written_at = now
                if not response.prepared:  # not sooner, so that an early failure still gets its own status
                    await response.prepare(http)
                await response.write(data)

        async def finish(event: Finished) -> None:
            if not response.prepared:
                first = event.calls[0]
                response.headers.update({CALL_HEADER: first.call_id, EPISODE_HEADER: first.episode_id})
            if request.logprobs_field:
                event = self._with_tokens(event)
            if isinstance(response, web.Response):
                response.body = exchange.whole(event)
            await response.prepare(http)
            await response.write_eof(exchange.event(event) if request.stream else b"")
            self.metrics.delivered(event.calls, time.monotonic() - began)

        try:
            if request.model == HEAD_MODEL:  # never a task call: the policy would be trained on the head's tokens
                self._access.require_admin(http)
                await grade(self._gateway, request, episode_id, "confession", send)
            elif PURPOSE_HEADER in http.headers:
                await grade(self._gateway, request, episode_id, self._access.grading(http), send)
            else:
                await self._gateway.call(request, episode_id, send)
        except ConnectionError:
            self.metrics.ended("undelivered")
        except RequestError as error:
            if not (response.prepared or (request.stream and error.kind in exchange.errors_in_stream)):
                raise
            self._note_error(http, error, episode_id)
            await response.prepare(http)
            await response.write_eof(exchange.error_event(error))
        return response

    def _with_tokens(self, finished: Finished) -> Finished:
        codec = self._gateway.codec
        assert codec  # a hosted model has refused the request
        return replace(finished, tokens=tuple(sampled_tokens(call, codec.tokenizer) for call in finished.calls))


def _request(http: web.Request, exchange: Exchange) -> Request:
    """Add to the parsed request what its path and headers say."""
    namespace = http.match_info.get("namespace")
    caller_id = http.headers.get(CALLER_HEADER) or None
    return replace(exchange.request, namespace=namespace, caller_id=caller_id)
