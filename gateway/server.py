"""HTTP: routes to dialects, and errors in each dialect's shape."""

import ipaddress
import logging
from functools import partial
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from rolltap.gateway.access import Access
from rolltap.gateway.admin import AdminRoutes
from rolltap.gateway.calls import Gateway
from rolltap.gateway.dialects.base import Dialect, Route
from rolltap.gateway.dialects.chat import ChatDialect
from rolltap.gateway.types import Event, Finished, Refusal
from rolltap.traces.errors import RolltapError, describe

DIALECTS: tuple[Dialect, ...] = (ChatDialect(),)
MAX_BODY_BYTES = 32 << 20

log = logging.getLogger(__name__)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _is_local_page(origin: str) -> bool:
    try:
        return is_loopback(urlsplit(origin).hostname or "")
    except ValueError:
        return False


def build_app(gateway: Gateway, admin_key: str | None = None) -> web.Application:
    """Run it with `handler_cancellation=True`, so that a client that leaves cancels its call."""
    access = Access(admin_key)

    async def health(_: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def models(request: web.Request) -> web.Response:
        access.episode(request)
        entry = {"id": request.match_info.get("model", gateway.model), "object": "model", "created": 0}
        entry |= {"owned_by": "rolltap", "max_model_len": gateway.engine.context_window}
        return web.json_response(entry if "model" in request.match_info else {"object": "list", "data": [entry]})

    app = web.Application(middlewares=[_errors], client_max_size=MAX_BODY_BYTES)
    app.add_routes([web.get("/health", health), *AdminRoutes(gateway, access).routes()])
    for prefix in ("", "/e/{episode}"):
        app.add_routes([web.get(f"{prefix}/v1/models", models), web.get(f"{prefix}/v1/models/{{model:.+}}", models)])
        app.add_routes([web.post(prefix + p, partial(_call, gateway, access, d)) for d in DIALECTS for p in d.paths])
    return app


async def _call(gateway: Gateway, access: Access, dialect: Dialect, http: web.Request) -> web.StreamResponse:
    episode_id = access.episode(http)
    encoder = dialect.parse(await http.read(), Route(http.path, http.match_info, http.query, gateway.model))
    request = encoder.request
    response = web.StreamResponse(headers={"Cache-Control": "no-cache"})
    response.content_type = "text/event-stream" if request.stream else "application/json"

    async def send(event: Event) -> None:
        if isinstance(event, Finished):
            data = encoder.event(event) if request.stream else encoder.whole(event)
            if not request.stream:
                response.content_length = len(data)
            await response.prepare(http)
            await response.write_eof(data)
        elif request.stream:
            await response.prepare(http)  # not sooner, so that an early failure still gets its own status
            await response.write(encoder.event(event))

    try:
        await gateway.call(request, episode_id, send)
    except ConnectionError:
        pass  # recorded as undelivered
    except Refusal as refusal:
        if not response.prepared:
            raise
        await response.write_eof(encoder.error_event(refusal))
    return response


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    status = None
    try:
        if "Origin" in request.headers and not _is_local_page(request.headers["Origin"]):
            raise Refusal("forbidden", "a web page on another host may not call the gateway")
        return await handler(request)
    except Refusal as error:
        refusal = error
    except web.HTTPRequestEntityTooLarge:
        refusal = Refusal("too_large", f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
    except web.RequestPayloadError as error:
        refusal = Refusal("invalid", f"the body cannot be read: {describe(error)}")
    except web.HTTPClientError as error:
        refusal, status = (
            Refusal("invalid", f"{error.reason}: {request.method} {request.rel_url.raw_path}"),
            error.status,
        )
    except Exception as error:
        if not isinstance(error, RolltapError):
            log.exception("%s failed", request.rel_url.raw_path)
        refusal = Refusal("failed", describe(error))
    dialect = next((d for d in DIALECTS if request.path.endswith(d.paths)), DIALECTS[0])
    return web.Response(body=dialect.error(refusal), status=status or refusal.status, content_type="application/json")
