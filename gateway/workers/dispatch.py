"""Send each request to the worker, or the workers, that it is for.

Any worker may have accepted its connection, and one connection may carry many episodes, so this goes by request.
"""

import asyncio
from itertools import cycle
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Struct

from rolltap.gateway.engines.remote.sharing import file_lock
from rolltap.gateway.engines.weights import kind_of
from rolltap.gateway.http.auth import Access
from rolltap.gateway.http.metrics import merged_metrics
from rolltap.gateway.types import RequestError
from rolltap.gateway.workers.peers import Peers
from rolltap.gateway.workers.worker import FIRST, Misdirected, Worker

ANSWER_SECONDS = 20  # for /health and /metrics. An engine's own health check may take 10


class _Weights(Struct):
    adapter: str


class Dispatcher:
    def __init__(self, worker: Worker, access: Access) -> None:
        self.peers = Peers(worker)
        self._worker = worker
        self._access = access
        self._openers = cycle(range(worker.count))
        self._for_the_gateway = {
            "/episodes": self._open_episode,
            "/weights": self._publish_weights,
            "/head": self._publish,
            "/health": self._health,
            "/metrics": self._metrics,
        }

    @web.middleware
    async def dispatch(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.match_info.http_exception:
            return await handler(request)
        if serve := self._for_the_gateway.get(request.path):
            return await (handler if _is_from_peer(request) else serve)(request)
        owner = self._owner(request)
        if owner != self._worker.index:
            return await self.peers.relay(owner, request)
        try:
            return await handler(request)
        except Misdirected as misdirected:
            return await self.peers.relay(misdirected.owner, request, misdirected.body)

    def _owner(self, request: web.Request) -> int:
        try:
            episode_id = self._access.episode(request)
        except RequestError:
            return self._worker.index  # its route refuses it, in that route's own words
        if episode_id:
            return self._worker.owner(episode_id)
        return self._worker.index if _is_from_peer(request) else FIRST  # a peer may have read the body

    async def _open_episode(self, request: web.Request) -> web.StreamResponse:
        """Workers take turns, since each opens only episodes that it owns."""
        return await self.peers.relay(next(self._openers), request)

    async def _publish_weights(self, request: web.Request) -> web.StreamResponse:
        folder = (await self._access.admin_body(request, _Weights)).adapter
        # A whole checkpoint would replace the server's weights under the other workers' calls.
        if kind_of(Path(folder)) != "adapter":
            reason = f"{folder} holds no adapter_config.json, and a gateway with several workers takes only adapters"
            raise RequestError("invalid", reason, "adapter")
        return await self._publish(request)

    async def _publish(self, request: web.Request) -> web.StreamResponse:
        self._access.require_admin(request)
        body = await request.read()
        return await asyncio.shield(self._tell_each(request, body))  # half done, it would leave the workers unlike

    async def _tell_each(self, request: web.Request, body: bytes) -> web.Response:
        """Under the lock, all workers see publications in one order. What the first refuses reaches no other."""
        async with file_lock(self._worker.folder / "publishing"):
            first = await self.peers.ask(FIRST, request, body)
            if first.status != 200:
                return first
            others = range(1, self._worker.count)
            answers = await asyncio.gather(*(self.peers.ask(index, request, body) for index in others))
        return next((answer for answer in answers if answer.status != 200), first)

    async def _health(self, request: web.Request) -> web.StreamResponse:
        try:
            answers = await self._ask_all(request)
        except RequestError as error:
            return web.json_response({"status": str(error)}, status=503)
        return max(answers, key=lambda answer: answer.status)

    async def _metrics(self, request: web.Request) -> web.StreamResponse:
        self._access.require_admin(request)
        answers = await self._ask_all(request)
        worst = max(answers, key=lambda answer: answer.status)
        if worst.status == 200:
            worst.body = merged_metrics([answer.text or "" for answer in answers])
        return worst

    async def _ask_all(self, request: web.Request) -> list[web.Response]:
        async def ask(index: int) -> web.Response:
            try:
                async with asyncio.timeout(ANSWER_SECONDS):
                    return await self.peers.ask(index, request)
            except TimeoutError:
                reason = f"worker {index} of the gateway did not answer in {ANSWER_SECONDS} s"
                raise RequestError("failed", reason) from None

        return await asyncio.gather(*map(ask, range(self._worker.count)))


def _is_from_peer(request: web.Request) -> bool:
    """Whether it came by the worker's Unix socket, whose address is a path."""
    return isinstance(request.get_extra_info("sockname"), str)
