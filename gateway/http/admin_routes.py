"""The routes of whoever runs the episodes: open, end and score them, and publish weights."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from aiohttp import web
from msgspec import Meta, Struct, field, to_builtins
from msgspec.structs import asdict, replace

from rolltap.gateway.calls import Gateway
from rolltap.gateway.confession.head import LoadedAdapter
from rolltap.gateway.engines.base import HostedEngine
from rolltap.gateway.engines.weights import kind_of, load_weights, shares_weights
from rolltap.gateway.episodes.cache import LiveEpisode
from rolltap.gateway.episodes.history import prefix_hashes
from rolltap.gateway.http.assessments import require_storable
from rolltap.gateway.http.auth import Access
from rolltap.gateway.json_body import read_json, typed, unread
from rolltap.gateway.recall.hooks import require_namespace
from rolltap.gateway.types import Request, RequestError
from rolltap.traces.samples import turns
from rolltap.traces.types import (
    MAX_SCORE,
    Assessment,
    Episode,
    MemoryGrant,
    Message,
    Origin,
    Sampling,
    Score,
    SideRule,
    Tier,
)

_Whole = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class _Sampling(Struct, forbid_unknown_fields=True):
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None
    seed: _Whole | None = None


class _Open(Struct, forbid_unknown_fields=True):
    task_id: str | int | None = None
    group_id: str | int | None = None
    metadata: dict[str, Any] | None = field(default_factory=dict)
    sampling: _Sampling | None = None
    side_calls: Annotated[tuple[SideRule, ...], Meta(max_length=64)] = ()
    origin: Origin = "policy"
    cue: Annotated[str, Meta(min_length=1)] | None = None
    memory: str | MemoryGrant | None = None


class _Script(Struct, forbid_unknown_fields=True):
    messages: Annotated[tuple[Message, ...], Meta(min_length=1)]
    reply: str


class _End(Struct, forbid_unknown_fields=True):
    status: Literal["done", "timeout", "crashed", "error"] = "done"
    detail: str | None = None
    turns: bool = False
    overrule: bool = False  # an earlier end, unless that was an error


class _Score(Struct, forbid_unknown_fields=True):
    value: Annotated[float, Meta(ge=-MAX_SCORE, le=MAX_SCORE)] | None
    name: str = "reward"
    tier: Tier = "tests"
    evidence: str = ""
    isolation: str | None = None
    turn_id: str | None = None


class _Weights(Struct, forbid_unknown_fields=True):
    adapter: str
    version: _Whole


class _Wait(Struct):
    seconds: float
    silence: float | None  # if the agent stopped waiting: how long the engine had sent nothing by then


def _waits(episode: LiveEpisode) -> list[_Wait]:
    """List how long each request to the policy took, by which the harness tells a frozen engine from a slow policy."""
    calls = [call for call in episode.history.calls.values() if call.purpose == "task" and call.new_chain != "choice"]
    return [
        _Wait(seconds=(call.recorded_at - call.started_at).total_seconds(), silence=episode.silences.get(call.call_id))
        for call in sorted(calls, key=lambda call: call.started_at)
    ]


class AdminRoutes:
    def __init__(self, gateway: Gateway, access: Access) -> None:
        self._gateway = gateway
        self._episodes = gateway.episodes
        self._access = access

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/episodes", self._open),
            web.post("/episodes/{episode}/script", self._script),
            web.post("/episodes/{episode}/end", self._end),
            web.post("/episodes/{episode}/scores", self._score),
            web.post("/episodes/{episode}/assessment", self._assess),
            web.post("/weights", self._weights),
        ]

    async def _open(self, request: web.Request) -> web.Response:
        body = await self._access.scorer_body(request, _Open)
        if not all(rule.model or rule.phrase for rule in body.side_calls):
            raise RequestError("invalid", "each rule in side_calls needs a model or a phrase", "side_calls")
        if (body.origin == "prompted") != bool(body.cue):
            raise RequestError("invalid", 'a cue and "origin": "prompted" go together', "cue")
        episode_id = self._episodes.worker.new_episode_id()
        grant = MemoryGrant(body.memory) if isinstance(body.memory, str) else body.memory
        if grant:
            require_namespace(grant.namespace)
        memory = self._gateway.require_memory() if grant else None
        row = Episode(
            episode_id=episode_id,
            task_id=None if body.task_id is None else str(body.task_id),
            group_id=None if body.group_id is None else str(body.group_id),
            metadata=json.dumps(body.metadata or {}, ensure_ascii=False),
            sampling=Sampling(**asdict(body.sampling)) if body.sampling else None,
            side_calls=body.side_calls,
            origin=body.origin,
            cue=body.cue,
            memory=grant,
        )
        await self._episodes.create(row)
        if memory:
            await memory.open(row)
        base_url = f"{request.scheme}://{request.host}/e/{episode_id}/v1"
        return web.json_response(
            {"episode_id": episode_id, "base_url": base_url, "api_key": self._access.key_for(episode_id)}
        )

    async def _script(self, request: web.Request) -> web.Response:
        """Record a call whose reply is given. It has no ids, so no policy is trained on it."""
        body = self._episodes.mask.apply(await self._access.admin_body(request, _Script))
        async with self._episodes.use(request.match_info["episode"]) as episode:
            await self._episodes.require_open(episode)
            if episode.row.origin != "scripted":
                raise RequestError(
                    "invalid", 'only an episode that was opened with "origin": "scripted" takes a script'
                )
            asked = Request(messages=body.messages)
            reply = Message("assistant", body.reply)
            hashes = prefix_hashes(asked.messages)
            call = replace(self._gateway.draft(asked, episode.row), model="script", trainable=False, reply=reply)
            call = episode.history.place(call, asked, hashes)
            call = replace(call, finish_reason="stop", history_hash=prefix_hashes([reply], hashes[-1])[0])
            await self._episodes.record(episode, [call])
        return web.json_response({"call_id": call.call_id})

    async def _end(self, request: web.Request) -> web.Response:
        body = await self._access.scorer_body(request, _End)
        async with self._episodes.use(request.match_info["episode"]) as episode:
            if episode.row.status == "open" or (body.overrule and episode.row.status != "error"):
                await self._episodes.end(episode, body.status, body.detail)
            row = episode.row
            calls = episode.history.all_calls()
            waits = _waits(episode)
        ended: dict[str, object] = {
            "episode_id": row.episode_id,
            "status": row.status,
            "detail": row.detail,
            "calls": len(calls),
        }
        if body.turns:
            ended["turns"] = to_builtins(turns(calls))
            ended["policy_seconds"] = sum(wait.seconds for wait in waits)
        ended["waits"] = to_builtins(waits)
        ended["traces"] = str(self._episodes.folder.absolute())
        return web.json_response(ended)

    async def _score(self, request: web.Request) -> web.Response:
        body = await self._access.scorer_body(request, _Score)
        async with self._episodes.use(request.match_info["episode"]) as episode:
            assessment = Assessment((Score(**asdict(body)),))
            require_storable(assessment, episode.history)
            await self._record(episode, assessment)
        return web.json_response({"episode_id": episode.row.episode_id, "name": body.name, "value": body.value})

    async def _assess(self, request: web.Request) -> web.Response:
        self._access.require_admin(request)
        data = read_json(await request.read() or b"{}")
        body = typed(data, Assessment)
        if unknown := next(unread(data, body), None):
            raise RequestError("invalid", f"an assessment has no field {unknown}", unknown)
        async with self._episodes.use(request.match_info["episode"]) as episode:
            require_storable(body, episode.history)
            if body != Assessment():
                await self._record(episode, body)
        return web.json_response({"episode_id": episode.row.episode_id})

    async def _record(self, episode: LiveEpisode, assessment: Assessment) -> None:
        await self._episodes.assess(episode, assessment)
        may_write_memory = episode.row.memory and episode.row.memory.write
        if self._gateway.memory and may_write_memory and assessment.scores:
            await self._gateway.memory.learn(await self._episodes.trace(episode))

    async def _weights(self, request: web.Request) -> web.Response:
        body = await self._access.admin_body(request, _Weights)
        engine = self._gateway.engine
        if isinstance(engine, HostedEngine):
            raise RequestError("invalid", "a hosted model takes no adapter", "adapter")
        kind = kind_of(Path(body.adapter))
        if not kind:
            raise RequestError("invalid", f"{body.adapter} holds no adapter_config.json or config.json", "adapter")
        if kind == "checkpoint" and shares_weights(engine) and self._needs_untrained_weights():
            reason = "a whole checkpoint would replace the untrained weights that a route or the head uses"
            raise RequestError("invalid", reason, "adapter")
        await load_weights(engine, kind, Path(body.adapter).absolute(), body.version)
        return web.json_response({"version": body.version})

    def _needs_untrained_weights(self) -> bool:
        head = self._gateway.head
        has_frozen_route = any(route.settings.is_frozen for route in self._gateway.routes.values())
        return has_frozen_route or isinstance(head and head.loaded, LoadedAdapter)
