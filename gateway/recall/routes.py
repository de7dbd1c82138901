"""The routes under /memory. All need the admin key, but that an episode's key may search its own namespace."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Struct

from rolltap.gateway.calls import Gateway
from rolltap.gateway.http.auth import Access
from rolltap.gateway.json_body import read_json, typed
from rolltap.gateway.recall.hooks import episode_memory
from rolltap.gateway.types import RequestError
from rolltap.memory.api import Memory, found, over
from rolltap.memory.episodes import snapshot_of
from rolltap.memory.store.forget_in_traces import episodes_holding
from rolltap.memory.store.namespace import LATEST
from rolltap.memory.types import BadInput, Unknown, View
from rolltap.traces.types import Role

T = TypeVar("T")


class _Write(Struct, forbid_unknown_fields=True):
    text: str
    role: Role | None = None
    at: str | float | None = None
    expires: str | float | None = None


class _Update(Struct, forbid_unknown_fields=True):
    text: str
    at: str | float | None = None
    expires: str | float | None = None


class _Search(Struct, forbid_unknown_fields=True):
    query: str
    k: int = 5
    view: View | None = None


class _Forget(Struct, forbid_unknown_fields=True):
    ids: tuple[int, ...] = ()
    text: str | None = None
    everything: bool = False
    dry_run: bool = False


class MemoryRoutes:
    def __init__(self, gateway: Gateway, access: Access) -> None:
        self._gateway = gateway
        self._access = access

    def routes(self) -> list[web.RouteDef]:
        prefix = "/memory/{namespace}"
        record = prefix + r"/records/{id:\d{1,18}}"
        return [
            web.get("/memory", _answering(self._namespaces)),
            web.get(f"{prefix}/records", _answering(self._records)),
            web.post(f"{prefix}/records", _answering(self._write)),
            web.put(record, _answering(self._update)),
            web.delete(record, _answering(self._delete)),
            web.post(f"{record}/restore", _answering(self._restore)),
            web.post(f"{prefix}/search", _answering(self._search)),
            web.post(f"{prefix}/dream", _answering(self._dream)),
            web.post(f"{prefix}/forget", _answering(self._forget)),
        ]

    async def _admin(self, request: web.Request, work: Callable[[Memory, str], T]) -> T:
        self._access.require_admin(request)
        memory = over(self._gateway.require_memory().file)
        return await asyncio.to_thread(work, memory, request.match_info.get("namespace", ""))

    async def _namespaces(self, request: web.Request) -> object:
        return {"namespaces": await self._admin(request, lambda memory, _: memory.namespaces())}

    async def _records(self, request: web.Request) -> object:
        return {"records": await self._admin(request, Memory.records)}

    async def _write(self, request: web.Request) -> object:
        body = await self._access.admin_body(request, _Write)
        text = self._gateway.episodes.mask.apply(body.text)
        role = body.role or "user"
        return await self._admin(request, lambda memory, name: memory.write(name, text, role, body.at, body.expires))

    async def _update(self, request: web.Request) -> object:
        body = await self._access.admin_body(request, _Update)
        key = int(request.match_info["id"])
        text = self._gateway.episodes.mask.apply(body.text)
        return await self._admin(request, lambda memory, name: memory.update(name, key, text, body.at, body.expires))

    async def _restore(self, request: web.Request) -> object:
        return await self._admin(request, lambda memory, name: memory.restore(name, int(request.match_info["id"])))

    async def _dream(self, request: web.Request) -> object:
        return {"steps": await self._admin(request, Memory.dream)}

    async def _delete(self, request: web.Request) -> object:
        return await self._erase(request, _Forget(ids=(int(request.match_info["id"]),)))

    async def _forget(self, request: web.Request) -> object:
        return await self._erase(request, await self._access.admin_body(request, _Forget))

    async def _erase(self, request: web.Request, body: _Forget) -> object:
        """Erase records. The answer names the traced episodes that still hold the text."""

        def erase(memory: Memory, name: str) -> dict[str, Any]:
            erased = memory.forget(name, ids=body.ids, text=body.text, everything=body.everything, dry_run=body.dry_run)
            traced = episodes_holding(self._gateway.episodes.folder, name, erased, body.text)
            answer = {
                "records": erased.records,
                "events": erased.events,
                "episode_ids": traced.episode_ids,
                "unsearched": len(traced.unreadable),
            }
            if body.dry_run:
                return answer | {"texts": erased.texts, "messages": erased.messages, "kept": erased.kept}
            return answer

        return await self._admin(request, erase)

    async def _search(self, request: web.Request) -> object:
        name = request.match_info["namespace"]
        own_memory = None
        if own := self._access.own_episode(request):
            async with self._gateway.episodes.use(own, create=True) as episode:
                own_memory = episode_memory(episode.row)
                if not own_memory or own_memory.namespace != name:
                    raise RequestError(
                        "forbidden", "an episode's key opens only the namespace that its episode was given"
                    )
                await self._gateway.episodes.require_open(episode)
        else:
            self._access.require_admin(request)
        body = typed(read_json(await request.read() or b"{}"), _Search)
        memory_file = self._gateway.require_memory().file
        seen = await asyncio.to_thread(snapshot_of, memory_file, own_memory) if own_memory else LATEST
        return {"records": await asyncio.to_thread(found, memory_file, name, body.query, body.k, body.view, seen)}


def _answering(route: Callable[[web.Request], Awaitable[object]]) -> Handler:
    async def handler(request: web.Request) -> web.Response:
        try:
            return web.Response(body=msgspec.json.encode(await route(request)), content_type="application/json")
        except BadInput as error:
            raise RequestError("not_found" if isinstance(error, Unknown) else "invalid", str(error)) from error

    return handler
