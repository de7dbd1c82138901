"""One episode's Unix socket. It leads to that episode's model routes, and to nothing else."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
from aiohttp import web

from rolltap.harness.client import Endpoint
from rolltap.sandbox.paths import scratch_folder

_MODEL_ROUTE = re.compile(r"/v1((?:/[\w:-][\w.:-]*)+)", re.ASCII)  # no segment starts with a dot


@asynccontextmanager
async def bridge(endpoint: Endpoint) -> AsyncIterator[Path]:
    """It adds the episode's key itself and passes on no header of the agent's, so no key enters the sandbox."""

    async def forward(request: web.BaseRequest) -> web.StreamResponse:
        if not (route := _MODEL_ROUTE.fullmatch(request.path)):
            error = {
                "message": "only the model routes under /v1/ are open to an agent",
                "type": "invalid_request_error",
            }
            return web.json_response({"error": error}, status=404)
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = request.content if request.can_read_body else None
        url = endpoint.base_url + route[1]
        async with endpoint.http.request(request.method, url, data=body, headers=endpoint.headers) as upstream:
            response = web.StreamResponse(status=upstream.status, headers={"Content-Type": upstream.content_type})
            with suppress(ConnectionError, aiohttp.ClientPayloadError):
                await response.prepare(request)
                async for chunk in upstream.content.iter_any():
                    await response.write(chunk)
                await response.write_eof()
            return response

    runner = web.ServerRunner(web.Server(forward, handler_cancellation=True, access_log=None), shutdown_timeout=0.1)
    await runner.setup()
    with scratch_folder() as folder:  # closed to other users; the sandbox is handed the socket alone
        try:
            await web.UnixSite(runner, folder / "bridge.sock").start()
            (folder / "bridge.sock").chmod(0o666)
            yield folder / "bridge.sock"
        finally:
            await runner.cleanup()
