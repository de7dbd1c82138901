"""The gateway's admin routes, over HTTP."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from rolltap.traces.errors import RolltapError, describe
from rolltap.traces.types import Assessment, EpisodeStatus, Message, Sampling, SideRule, Turn

ASSUMED_WINDOW = 128_000  # of a hosted model that states none


class GatewayError(RolltapError):
    """The gateway is gone, or refused the harness itself."""


class NoGateway(GatewayError):
    """Nothing answers at its address."""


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

    async def chat(self, messages: list[dict[str, str]], one_line: bool) -> str | None:
        """None if the context window is full."""
        body = {"model": "policy", "messages": messages, "stop": ["\n"] if one_line else None}
        async with self.http.post(f"{self.base_url}/chat/completions", json=body, headers=self.headers) as response:
            answer = await response.json()
        if "error" not in answer:
            return str(answer["choices"][0]["message"]["content"])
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
class Ended:
    """What the gateway recorded. The status is "error" if the policy never got its chance."""

    status: EpisodeStatus
    detail: str | None
    calls: int
    traces: str | None  # the folder, on the gateway's machine
    turns: Sequence[Turn] = ()


def http_session() -> aiohttp.ClientSession:
    """With no limits of its own: the episode's timeout and the rollout's concurrency are the limits."""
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
    ) -> Endpoint:
        """Without `sampling`, the agent's own settings hold."""
        body: dict[str, Any] = {"task_id": task_id, "group_id": group_id, "metadata": metadata}
        if sampling:
            body["sampling"] = {key: value for key, value in msgspec.structs.asdict(sampling).items() if key != "stop"}
        if side_calls:
            body["side_calls"] = msgspec.to_builtins(side_calls)
        opened = await self._post("/episodes", ("episode_id", "base_url", "api_key"), **body)
        return Endpoint(self.http, opened["episode_id"], opened["base_url"], opened["api_key"])

    async def end(self, episode_id: str, status: EpisodeStatus, detail: str | None, turns: bool = False) -> Ended:
        body = {"status": status, "detail": detail, "turns": turns}
        ended = await self._post(f"/episodes/{episode_id}/end", ("status", "detail", "calls"), **body)
        said = msgspec.convert(ended.get("turns", []), list[Turn])
        return Ended(ended["status"], ended["detail"], ended["calls"], ended.get("traces"), said)

    async def assess(self, episode_id: str, assessment: Assessment) -> None:
        await self._post(f"/episodes/{episode_id}/assessment", **msgspec.to_builtins(assessment))

    async def ask_self(self, episode_id: str, messages: Sequence[Message], max_tokens: int) -> str | None:
        raise NotImplementedError

    async def publish(self, adapter: Path, version: int) -> None:
        await self._post("/weights", adapter=str(adapter.absolute()), version=version)

    async def _post(self, path: str, expected: Sequence[str] = (), /, **body: Any) -> Any:
        try:
            headers = {"Authorization": f"Bearer {self.admin_key}"}
            async with self.http.post(self.url + path, json=body, headers=headers) as response:
                data = await response.read()
        except aiohttp.ClientError as error:
            raise NoGateway(f"the gateway at {self.url} did not answer: {describe(error)}") from error
        try:
            answer = msgspec.json.decode(data)
            if response.status == 200 and all(key in answer for key in expected):
                return answer
            message = answer["error"]["message"]
        except (ValueError, KeyError, TypeError):
            raise GatewayError(
                f"{self.url} is not a gateway: it answered {path} with status {response.status}"
            ) from None
        hint = ". Set ROLLTAP_ADMIN_KEY to its admin key." if response.status == 401 else ""
        raise GatewayError(f"the gateway refused {path}: {message}{hint}")
