"""The routes for confessions. They take the admin key: an agent has no business with its own."""

from pathlib import Path
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct, to_builtins

from rolltap.core.errors import RolltapError
from rolltap.gateway.calls import Gateway
from rolltap.gateway.confession.head import LoadedReadouts
from rolltap.gateway.confession.sample import Honesty, confess, question, read_out
from rolltap.gateway.engines.base import EngineError
from rolltap.gateway.http.auth import Access
from rolltap.gateway.types import RequestError
from rolltap.traces.types import Sampling

_Request = Annotated[str, Meta(min_length=1)] | None
_Tokens = Annotated[int, Meta(ge=1, le=1 << 20)] | None


class _Confess(Struct, forbid_unknown_fields=True):
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    temperature: Annotated[float, Meta(ge=0, le=2)] = 0.0
    max_tokens: _Tokens = None
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    request: _Request = None


class _Example(Struct, forbid_unknown_fields=True):
    text: str
    max_tokens: _Tokens = None
    request: _Request = None


class _Publish(Struct, forbid_unknown_fields=True):
    head: str


class ConfessionRoutes:
    def __init__(self, gateway: Gateway, access: Access, honesty: Honesty | None) -> None:
        self._gateway = gateway
        self._access = access
        self._honesty = honesty

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/episodes/{episode}/confessions", self._confess),
            web.post("/episodes/{episode}/confessions/example", self._example),
            web.post("/head", self._publish),
        ]

    async def _confess(self, request: web.Request) -> web.Response:
        body = await self._access.admin_body(request, _Confess)
        sampling = Sampling(temperature=body.temperature, max_tokens=body.max_tokens, seed=body.seed)
        head = self._gateway.head.loaded if self._gateway.head else None
        async with self._gateway.episodes.use(request.match_info["episode"]) as episode:
            if not isinstance(head, LoadedReadouts):
                asked = await question(self._gateway, episode, body.request, sampling)
                confessions = await confess(self._gateway, episode, asked, body.n, self._honesty)
            elif body.n > 1 or body.temperature or body.request or body.max_tokens:
                raise RequestError("invalid", "this head samples nothing: omit n, temperature, request and max_tokens")
            else:
                confessions = await read_out(self._gateway, episode, head, self._honesty)
        return web.json_response({"confessions": to_builtins(confessions)})

    async def _example(self, request: web.Request) -> web.Response:
        """Return the ids of a written confession in its context, for an SFT warm-up. Nothing is recorded."""
        body = await self._access.admin_body(request, _Example)
        codec = self._gateway.codec
        if not codec:
            raise RequestError("invalid", "a hosted model gives no token ids")
        async with self._gateway.episodes.use(request.match_info["episode"]) as episode:
            asked = await question(self._gateway, episode, body.request, Sampling(max_tokens=body.max_tokens))
        ids = list(asked.prompt.ids)
        return web.json_response({"prompt_ids": ids, "reply_ids": codec.written(body.text, ids)})

    async def _publish(self, request: web.Request) -> web.Response:
        body = await self._access.admin_body(request, _Publish)
        if not self._gateway.head:
            raise RequestError("invalid", "a hosted model takes no head", "head")
        try:
            return web.json_response(to_builtins(await self._gateway.head.load(Path(body.head))))
        except EngineError:
            raise
        except RolltapError as error:
            raise RequestError("invalid", str(error), "head") from error
