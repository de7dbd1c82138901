"""Pass the OpenAI routes that the gateway does not serve, such as embeddings, to another API. None is recorded."""

import secrets
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp import web

from rolltap.core.errors import describe
from rolltap.gateway.calls import Gateway
from rolltap.gateway.dialects.registry import DIALECTS, likeliest_dialect
from rolltap.gateway.http.auth import Access, is_loopback
from rolltap.gateway.http.limits import Limits
from rolltap.gateway.http.model_routes import PREFIXES
from rolltap.gateway.masking import read_variable
from rolltap.gateway.settings import UpstreamSettings, api_base
from rolltap.gateway.types import RequestError

CONNECT_SECONDS = 30

# All that lies under a route of ours is ours too, or an agent could reach a model without being recorded.
_OWN = "chat|completions|messages|models|responses"
_SEGMENT = r"[A-Za-z0-9_:-][A-Za-z0-9_.:@-]*"  # none is empty or starts with a dot, so no path leaves the base URL
_FOREIGN_PATH = f"/v1/{{path:(?!(?i:{_OWN})(?:/|$)){_SEGMENT}(?:/{_SEGMENT})*}}"
# Lists of what may pass, since any other header could hold one of our keys.
_HEADERS_IN = ("Accept", "Content-Type", "Idempotency-Key", "OpenAI-Beta", "OpenAI-Organization", "OpenAI-Project")
_HEADERS_OUT = ("Content-Type", "Content-Disposition", "Retry-After", "X-Request-Id", "X-Should-Retry")
_REDIRECTS = (301, 302, 303, 307, 308)


class UpstreamRoutes:
    def __init__(self, gateway: Gateway, access: Access, limits: Limits, settings: UpstreamSettings | None) -> None:
        self._gateway = gateway
        self._access = access
        self._limits = limits
        self._settings = settings
        self._via = f"1.1 rolltap-{secrets.token_hex(4)}"
        self._headers = {"Via": self._via}
        if settings and settings.api_key_env:
            self._headers["Authorization"] = f"Bearer {read_variable(settings.api_key_env, 'upstream.api_key_env')}"
        self._session: aiohttp.ClientSession | None = None

    def routes(self) -> list[web.RouteDef]:
        return [web.route("*", prefix + _FOREIGN_PATH, self._handle) for prefix in PREFIXES]

    async def connected(self, _: web.Application) -> AsyncIterator[None]:
        """Hold a connection pool for as long as the application runs."""
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=_proxy_for(self._settings.url) if self._settings else None,
        ) as self._session:
            yield

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if likeliest_dialect(request.path, request.headers) is not DIALECTS[0]:
            raise web.HTTPNotFound  # it is meant for another provider than the upstream
        episode_id = self._access.episode(request)
        url = self._destination(request)
        self._access.require_no_browser(request)
        with self._limits.admitted(episode_id) as body:
            while data := await request.content.readany():
                self._limits.receive(episode_id, body, data)
            if not episode_id:
                return await self._relay(request, url, bytes(body), note_fault=lambda fault: None)
            async with self._gateway.episodes.use(episode_id, create=True) as episode:
                await self._gateway.episodes.require_open(episode)
                return await self._relay(request, url, bytes(body), note_fault=episode.note_upstream_fault)

    def _destination(self, request: web.Request) -> str:
        path = request.match_info["path"]
        if not self._settings:
            raise RequestError(
                "not_found",
                f"the gateway does not serve {request.method} /v1/{path}. To pass it to another API, start the "
                "gateway with --upstream URL, or set upstream.url in the run's config.",
            )
        allowed = self._settings.paths
        if allowed and not any(f"{path}/".startswith(f"{prefix}/") for prefix in allowed):
            raise RequestError("forbidden", f"/v1/{path} is not among upstream.paths: {', '.join(allowed)}")
        if request.headers.get("Via") == self._via:
            raise RequestError("invalid", f"the upstream, {self._settings.url}, is this gateway itself")
        return f"{api_base(self._settings.url)}/{path}"

    async def _relay(
        self, request: web.Request, url: str, body: bytes, note_fault: Callable[[str | None], None]
    ) -> web.StreamResponse:
        assert self._session
        response = web.StreamResponse()
        try:
            async with self._session.request(
                request.method,
                url,
                params=[(name, value) for name, value in request.query.items() if name != "key"],
                data=body or None,
                headers=_only(_HEADERS_IN, request.headers) | self._headers,
                allow_redirects=False,  # the key is for this host alone
            ) as answer:
                note_fault(f"the upstream answered {answer.status} to {url}" if _is_fault(answer.status) else None)
                if answer.status in _REDIRECTS:
                    raise RequestError(
                        "failed", f"the upstream redirects {url}. Give its final address as the upstream."
                    )
                headers = _only(_HEADERS_OUT, answer.headers)
                if not answer.ok:  # an error may quote the key
                    said = self._gateway.episodes.mask.apply(await answer.read())
                    return web.Response(status=answer.status, headers=headers, body=said)
                response = web.StreamResponse(status=answer.status, headers=headers)
                await _copy(answer, request, response)
        except aiohttp.ClientError as error:
            fault = f"the upstream did not answer {url}: {describe(error)}"
            note_fault(fault)
            if not response.prepared:
                raise RequestError("failed", fault) from None
            if request.transport:
                request.transport.abort()  # or the client would take half a reply for a whole one
        return response


async def _copy(answer: aiohttp.ClientResponse, request: web.Request, response: web.StreamResponse) -> None:
    with suppress(ConnectionResetError):  # the client has gone
        await response.prepare(request)
        async for chunk in answer.content.iter_any():
            await response.write(chunk)
        await response.write_eof()


def _is_fault(status: int) -> bool:
    """Whether the status tells of the upstream or its set-up, and not of what the agent asked."""
    return status in (401, 429, *_REDIRECTS) or status >= 500


def _only(names: Sequence[str], headers: Mapping[str, str]) -> dict[str, str]:
    return {name: headers[name] for name in names if name in headers}


def _proxy_for(url: str) -> str | None:
    """Find the proxy that the environment names. aiohttp's `trust_env` would also send the passwords in ~/.netrc."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    return None if is_loopback(host) or proxy_bypass(host) else getproxies().get(parts.scheme)
