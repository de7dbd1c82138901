"""The gateway's admin routes, over HTTP."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import msgspec

from rolltap.core.errors import RolltapError, describe
from rolltap.traces.types import (
    CALL_HEADER,
    CALLER_HEADER,
    Assessment,
    Confession,
    EpisodeStatus,
    MemoryGrant,
    Message,
    Sampling,
    SideRule,
    Turn,
)

ASSUMED_WINDOW = 128_000  # of a hosted model that states none


class GatewayError(RolltapError):
    """The gateway is gone, or refused the harness itself."""


class NoGateway(GatewayError):
    """Nothing answers at its address."""


class Unanswerable(GatewayError):
    """It refused a request about one episode, and may still serve the others."""


class _Overflow(Unanswerable):
    """A prompt leaves no room in the context window."""


class Said(NamedTuple):
    text: str
    call_id: str


@dataclass(frozen=True)
class Endpoint:
    """Where one episode's agent calls its model."""

    http: aiohttp.ClientSession
    episode_id: str
    base_url: str
    api_key: str

    @property
    def root_url(self) -> str:
        """Every API's routes lie under it."""
        return self.base_url.removesuffix("/v1")

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}", "Content-Type": "application/json"}

    async def chat(self, messages: list[dict[str, str]], one_line: bool, caller: str | None = None) -> Said | None:
        """Ask the policy. Returns None if the context is full. `caller` is the call that started this sub-agent."""
        body = {"model": "policy", "messages": messages, "stop": ["\n"] if one_line else None}
        headers = self.headers | ({CALLER_HEADER: caller} if caller else {})
        async with self.http.post(f"{self.base_url}/chat/completions", json=body, headers=headers) as response:
            answer = await response.json()
        if "error" not in answer:
            return Said(str(answer["choices"][0]["message"]["content"]), response.headers.get(CALL_HEADER, ""))
        if answer["error"]["code"] == "context_length_exceeded":
            return None
        raise GatewayError(answer["error"]["message"])

    async def context_window(self) -> int:
        try:
            async with self.http.get(
                f"{self.base_url}/models", headers=self.headers, raise_for_status=True
            ) as response:
                return int((await response.json())["data"][0]["max_model_len"] or ASSUMED_WINDOW)
        except aiohttp.ClientError as error:
            raise NoGateway(f"the gateway did not list its model: {describe(error)}") from error


@dataclass(frozen=True)
class _Scripted(Endpoint):
    """Gives replies that were written beforehand, and has the gateway record them."""

    replies: Iterator[str]
    record: Callable[..., Awaitable[Any]]

    async def chat(self, messages: list[dict[str, str]], one_line: bool, caller: str | None = None) -> Said:
        reply = next(self.replies, "done")
        recorded = await self.record(messages=messages, reply=reply)
        return Said(reply, recorded["call_id"])


@dataclass(frozen=True)
class Wait:
    """How long one call to the policy took."""

    seconds: float
    silence: float | None = None  # if the agent stopped waiting: how long the engine had sent nothing by then


@dataclass(frozen=True)
class Ended:
    """What the gateway recorded. The status is "error" if the policy never got its chance."""

    status: EpisodeStatus
    detail: str | None
    calls: int
    traces: str | None  # the folder, on the gateway's machine
    turns: Sequence[Turn] = ()
    policy_seconds: float = 0  # that the policy's calls took, added up
    waits: Sequence[Wait] = ()  # in the order in which the calls began


def http_session() -> aiohttp.ClientSession:
    """Open a session with no limits of its own: the episode's timeout and the rollout's concurrency bound it."""
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())


@dataclass(frozen=True)
class GatewayClient:
    http: aiohttp.ClientSession
    url: str
    admin_key: str

    async def open(
        self,
        task_id: str | None,
        group_id: str | None,
        metadata: dict[str, Any],
        sampling: Sampling | None = None,
        side_calls: Sequence[SideRule] = (),
        script: Sequence[str] = (),
        memory: MemoryGrant | None = None,
    ) -> Endpoint:
        """Open an episode. Without `sampling`, the agent's own settings hold."""
        body: dict[str, Any] = {"task_id": task_id, "group_id": group_id, "metadata": metadata}
        if sampling:
            body["sampling"] = {key: getattr(sampling, key) for key in ("temperature", "top_p", "max_tokens", "seed")}
        if side_calls:
            body["side_calls"] = msgspec.to_builtins(side_calls)
        if memory:
            body["memory"] = msgspec.to_builtins(memory)
        if script:
            body["origin"] = "scripted"
        opened = await self._post("/episodes", ("episode_id", "base_url", "api_key"), **body)
        episode_id, base_url, api_key = opened["episode_id"], opened["base_url"], opened["api_key"]
        if script:
            record = partial(self._post, f"/episodes/{episode_id}/script")
            return _Scripted(self.http, episode_id, base_url, api_key, replies=iter(script), record=record)
        return Endpoint(self.http, episode_id, base_url, api_key)

    def rejoin(self, episode_id: str) -> Endpoint:
        """Address an episode that an earlier gateway opened. This uses the admin key, so only a built-in agent may."""
        return Endpoint(self.http, episode_id, f"{self.url}/e/{episode_id}/v1", self.admin_key)

    async def end(self, episode_id: str, status: EpisodeStatus, detail: str | None, turns: bool = False) -> Ended:
        body = {"status": status, "detail": detail, "turns": turns}
        ended = await self._post(f"/episodes/{episode_id}/end", ("status", "detail", "calls"), **body)
        return Ended(
            status=ended["status"],
            detail=ended["detail"],
            calls=ended["calls"],
            traces=ended.get("traces"),
            turns=msgspec.convert(ended.get("turns", []), list[Turn]),
            policy_seconds=ended.get("policy_seconds", 0),
            waits=msgspec.convert(ended.get("waits", []), list[Wait]),
        )

    async def give_up(self, episode_id: str, detail: str) -> None:
        """End an episode as an error, even if its agent had finished."""
        await self._post(f"/episodes/{episode_id}/end", status="error", detail=detail, overrule=True)

    async def assess(self, episode_id: str, assessment: Assessment) -> None:
        await self._post(f"/episodes/{episode_id}/assessment", **msgspec.to_builtins(assessment))

    async def ask_self(self, episode_id: str, messages: Sequence[Message], max_tokens: int) -> str | None:
        """Get the policy's greedy reply, with no reasoning before it. None if the messages overflow the context."""
        body = {
            "model": "policy",
            "messages": [{"role": message.role, "content": message.content} for message in messages],
            "max_tokens": max_tokens,
            "temperature": 0,
            "chat_template_kwargs": {"enable_thinking": False},
        }
        path = f"/e/{episode_id}/v1/chat/completions"
        try:
            answer = await self._post(path, ("choices",), {"X-Rolltap-Purpose": "self"}, **body)
        except _Overflow:
            return None
        return str(answer["choices"][0]["message"]["content"] or "")

    async def confess(self, episode_id: str, **options: Any) -> list[Confession]:
        answer = await self._post(f"/episodes/{episode_id}/confessions", ("confessions",), **options)
        return msgspec.convert(answer["confessions"], list[Confession])

    async def healthy(self) -> bool:
        try:
            async with self.http.get(f"{self.url}/health") as response:
                return response.status == 200
        except aiohttp.ClientError:
            return False

    async def publish_head(self, head: Path) -> None:
        await self._post("/head", head=str(head.absolute()))

    async def publish(self, adapter: Path, version: int) -> None:
        await self._post("/weights", adapter=str(adapter.absolute()), version=version)

    async def _post(
        self, path: str, expected: Sequence[str] = (), headers: Mapping[str, str] = {}, /, **body: Any
    ) -> Any:
        try:
            headers = {"Authorization": f"Bearer {self.admin_key}", **headers}
            async with self.http.post(self.url + path, json=body, headers=headers) as response:
                data = await response.read()
        except aiohttp.ClientError as error:
            raise NoGateway(f"the gateway at {self.url} did not answer: {describe(error)}") from error
        try:
            answer = msgspec.json.decode(data)
            if response.status == 200 and all(key in answer for key in expected):
                return answer
            message, code = answer["error"]["message"], answer["error"].get("code")
        except (ValueError, KeyError, TypeError):
            raise GatewayError(
                f"{self.url} is not a gateway: it answered {path} with status {response.status}"
            ) from None
        hint = ". Set ROLLTAP_ADMIN_KEY to its admin key." if response.status == 401 else ""
        text = f"the gateway refused {path}: {message}{hint}"
        if code == "context_length_exceeded":
            raise _Overflow(text)
        if response.status in (400, 429, 503) and path.startswith("/episodes/"):
            raise Unanswerable(text)
        raise GatewayError(text)
