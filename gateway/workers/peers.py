"""Pass a client's request to a worker of the same gateway."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from rolltap.core.errors import describe
from rolltap.gateway.types import RequestError
from rolltap.gateway.workers.worker import Worker

# These describe one connection, or a body as it was before aiohttp read and unpacked it.
_NOT_PASSED = (
    "Connection",
    "Keep-Alive",
    "Upgrade",
    "Expect",
    "Transfer-Encoding",
    "Content-Length",
    "Content-Encoding",
)


class Peers:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._sessions: list[aiohttp.ClientSession] = []

    async def connected(self, _: web.Application) -> AsyncIterator[None]:
        """Hold a connection pool for each worker, for as long as the application runs."""
        async with AsyncExitStack() as stack:
            for index in range(self._worker.count):
                session = aiohttp.ClientSession(
                    connector=aiohttp.UnixConnector(str(self._worker.socket_of(index)), limit=0),
                    timeout=aiohttp.ClientTimeout(),
                    cookie_jar=aiohttp.DummyCookieJar(),
                    skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
                )
                self._sessions.append(await stack.enter_async_context(session))
            yield

    async def ask(self, index: int, request: web.Request, body: bytes = b"") -> web.Response:
        """Return a worker's whole answer to the request."""
        try:
            async with await self._send(index, request, body) as answer:
                return await _whole(answer)
        except aiohttp.ClientError as error:
            raise _no_answer(index, error) from error

    async def relay(self, index: int, request: web.Request, body: bytes | None = None) -> web.StreamResponse:
        """Stream a worker's answer to the client. If the client leaves, the worker sees its connection close.

        Unless it is given, the body streams too. So only the worker that serves a request has to limit its size.
        """
        response = web.StreamResponse()
        try:
            async with await self._send(index, request, _body(request) if body is None else body) as answer:
                if answer.content_length is not None:
                    return await _whole(answer)
                response = web.StreamResponse(status=answer.status, headers=_passed(answer.headers))
                await response.prepare(request)
                async for data in answer.content.iter_any():
                    await response.write(data)
        except (aiohttp.ClientError, ConnectionError) as error:
            if not response.prepared:
                raise request.content.exception() or _no_answer(index, error) from error
            if request.transport:
                request.transport.abort()  # or the client would take half a reply for a whole one
        return response

    async def _send(
        self, index: int, request: web.Request, body: bytes | aiohttp.StreamReader
    ) -> aiohttp.ClientResponse:
        url = URL(f"http://localhost{request.rel_url.raw_path_qs}", encoded=True)
        return await self._sessions[index].request(
            request.method, url, data=body, headers=_passed(request.headers), allow_redirects=False
        )


def _body(request: web.Request) -> bytes | aiohttp.StreamReader:
    """A body that has arrived whole goes on in one write."""
    return request.content.read_nowait() if request.content.is_eof() else request.content


async def _whole(answer: aiohttp.ClientResponse) -> web.Response:
    return web.Response(status=answer.status, headers=_passed(answer.headers), body=await answer.read())


def _passed(headers: Mapping[str, str]) -> CIMultiDict[str]:
    passed = CIMultiDict(headers)
    for name in _NOT_PASSED:
        passed.popall(name, None)
    return passed


def _no_answer(index: int, error: Exception) -> RequestError:
    return RequestError("failed", f"worker {index} of the gateway did not answer: {describe(error)}")
