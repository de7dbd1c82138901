"""The HTTP application: its routes, and errors in each dialect's shape."""

import logging
from collections.abc import AsyncIterator
from contextlib import nullcontext

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from rolltap.core.errors import RolltapError, describe
from rolltap.gateway.calls import Gateway
from rolltap.gateway.confession.routes import ConfessionRoutes
from rolltap.gateway.confession.sample import Honesty
from rolltap.gateway.dialects.registry import likeliest_dialect
from rolltap.gateway.engines.base import HostedEngine
from rolltap.gateway.http.admin_routes import AdminRoutes
from rolltap.gateway.http.auth import Access
from rolltap.gateway.http.limits import MAX_BODY_BYTES, TOO_LARGE, Limits
from rolltap.gateway.http.model_routes import DIALECT, ModelRoutes
from rolltap.gateway.http.upstream import UpstreamRoutes
from rolltap.gateway.recall.dreamer import Dreamer
from rolltap.gateway.recall.routes import MemoryRoutes
from rolltap.gateway.settings import MAX_CALLS, UpstreamSettings
from rolltap.gateway.types import RequestError
from rolltap.gateway.workers.dispatch import Dispatcher

_ADVICE = {"busy": {"Retry-After": "1"}, "ended": {"X-Should-Retry": "false"}}  # the SDKs would retry a 409

log = logging.getLogger(__name__)


def build_app(
    gateway: Gateway,
    access: Access,
    max_calls: int = MAX_CALLS,
    honesty: Honesty | None = None,
    upstream: UpstreamSettings | None = None,
) -> web.Application:
    """Build the application. Run it with `handler_cancellation=True`, so that a client who leaves cancels its call."""
    limits = Limits(max_calls)
    models = ModelRoutes(gateway, access, limits)
    upstream_routes = UpstreamRoutes(gateway, access, limits, upstream)

    async def health(_: web.Request) -> web.Response:
        if not await gateway.episodes.health.can_record():
            return web.json_response({"status": "calls cannot be recorded"}, status=503)
        if isinstance(gateway.engine, HostedEngine) or await gateway.engine.healthy():
            return web.json_response({"status": "ok"})
        return web.json_response({"status": "no engine answers"}, status=503)

    async def metrics(request: web.Request) -> web.Response:
        access.require_scorer(request)
        return web.Response(body=models.metrics.text(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    @web.middleware
    async def local_clients_only(request: web.Request, handler: Handler) -> web.StreamResponse:
        access.require_local_client(request)
        return await handler(request)

    app = web.Application(middlewares=[_errors, local_clients_only], client_max_size=MAX_BODY_BYTES)
    if gateway.episodes.worker.has_peers:
        dispatcher = Dispatcher(gateway.episodes.worker, access)
        app.middlewares.append(dispatcher.dispatch)
        app.cleanup_ctx.append(dispatcher.peers.connected)
    app.add_routes([*models.routes(), *AdminRoutes(gateway, access).routes()])
    app.add_routes(ConfessionRoutes(gateway, access, honesty).routes())
    app.add_routes(MemoryRoutes(gateway, access).routes())
    app.add_routes(upstream_routes.routes())
    app.cleanup_ctx.append(upstream_routes.connected)
    if gateway.memory:
        _dream_when_idle(app, Dreamer(gateway.memory.file))
    app.add_routes([web.get("/health", health), web.get("/metrics", metrics)])
    return app


def _dream_when_idle(app: web.Application, dreamer: Dreamer) -> None:
    @web.middleware
    async def waking(request: web.Request, handler: Handler) -> web.StreamResponse:
        with nullcontext() if request.method == "GET" else dreamer.awake():  # health checks never stop
            return await handler(request)

    async def dreaming(_: web.Application) -> AsyncIterator[None]:
        async with dreamer.running():
            yield

    app.middlewares.append(waking)
    app.cleanup_ctx.append(dreaming)


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    status = None
    try:
        return await handler(request)
    except RequestError as error:
        reported = error
    except web.HTTPRequestEntityTooLarge:
        reported = RequestError("too_large", TOO_LARGE)
    except web.RequestPayloadError as error:
        reported = RequestError("invalid", f"the body cannot be read: {describe(error)}")
    except web.HTTPClientError as error:
        status = error.status
        message = f"{error.reason}: {request.method} {request.rel_url.raw_path}"
        reported = RequestError("not_found" if status == 404 else "invalid", message)
    except Exception as error:
        if not isinstance(error, RolltapError):
            log.exception("%s failed", request.rel_url.raw_path)
        reported = RequestError("failed", describe(error))
    dialect = request.get(DIALECT) or likeliest_dialect(request.path, request.headers)
    return web.Response(
        body=dialect.error(reported),
        status=status or reported.status,
        content_type="application/json",
        headers=_ADVICE.get(reported.kind),
    )
