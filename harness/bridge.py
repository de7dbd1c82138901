"""One episode's Unix socket. It leads to that episode's model routes, and to nothing else."""

import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
from aiohttp import web

from rolltap.core.errors import describe
from rolltap.harness.gateway_client import Endpoint
from rolltap.sandbox.paths import scratch_folder
from rolltap.traces.types import CALL_HEADER, CALLER_HEADER

_MODEL_ROUTE = re.compile(r"/v1(?:beta)?(?:/[\w:-][\w.:@-]*)+", re.ASCII)  # no segment starts with a dot
# Lists of what may pass, since any other header could hold a key or name another episode.
_HEADERS_IN = (
    "anthropic-version",
    "anthropic-beta",
    "x-stainless-retry-count",
    "Content-Encoding",
    "Content-Type",
    CALLER_HEADER,
)
_HEADERS_OUT = ("Content-Type", "Retry-After", "x-should-retry", CALL_HEADER)


def _only(names: Sequence[str], headers: Mapping[str, str]) -> dict[str, str]:
    return {name: headers[name] for name in names if name in headers}


def _error(status: int, message: str) -> web.Response:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return web.json_response({"error": {"message": message, "type": kind}}, status=status)


@asynccontextmanager
async def bridge(endpoint: Endpoint) -> AsyncIterator[Path]:
    """Serve the episode's socket, and yield its path. Requests get their key here, so none enters the sandbox."""

    async def forward(request: web.BaseRequest) -> web.StreamResponse:
        if not _MODEL_ROUTE.fullmatch(request.path):
            return _error(404, "only the model routes under /v1/ and /v1beta/ are open to an agent")
        try:
            return await relay(request)
        except aiohttp.ClientError as error:
            return _error(503, f"the gateway did not answer: {describe(error)}")

    async def relay(request: web.BaseRequest) -> web.StreamResponse:
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        async with endpoint.http.request(
            request.method,
            endpoint.root_url + request.path,
            params=[(name, value) for name, value in request.query.items() if name != "key"],
            data=request.content if request.can_read_body else None,
            headers=endpoint.headers | _only(_HEADERS_IN, request.headers),
            allow_redirects=False,
        ) as upstream:
            response = web.StreamResponse(status=upstream.status, headers=_only(_HEADERS_OUT, upstream.headers))
            try:
                await response.prepare(request)
                async for chunk in upstream.content.iter_any():
                    await response.write(chunk)
                await response.write_eof()
            except (ConnectionError, aiohttp.ClientError):
                if request.transport:
                    request.transport.abort()  # or the agent would take half a reply for a whole one
            return response

    # A compressed body passes as it is: the gateway unpacks it, within its own limits.
    server = web.Server(forward, handler_cancellation=True, access_log=None, auto_decompress=False)
    runner = web.ServerRunner(server, shutdown_timeout=0.1)
    await runner.setup()
    with scratch_folder() as folder:  # closed to other users; the sandbox is handed the socket alone
        socket = folder / "sock"  # the whole path must fit 107 bytes
        try:
            await web.UnixSite(runner, socket).start()
            socket.chmod(0o666)
            yield socket
        finally:
            await runner.cleanup()
