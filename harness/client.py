"""The gateway's admin routes, over HTTP."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from rolltap.traces.errors import RolltapError, describe
from rolltap.traces.types import EpisodeStatus, Sampling, Score


class GatewayError(RolltapError):
    """The gateway is gone, or refused the harness itself."""


@dataclass(frozen=True)
class Endpoint:
    """Where one episode's agent calls its model."""

    http: aiohttp.ClientSession
    episode_id: str
    base_url: str
    api_key: str

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}", "Content-Type": "application/json"}


def http_session() -> aiohttp.ClientSession:
    """With no limits of its own: the episode's timeout and the rollout's concurrency are the limits."""
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())


@dataclass(frozen=True)
class GatewayClient:
    http: aiohttp.ClientSession
    url: str
    admin_key: str

    async def open(self, task_id: str, group_id: str, metadata: dict[str, Any], sampling: Sampling) -> Endpoint:
        settings = {key: value for key, value in msgspec.structs.asdict(sampling).items() if key != "stop"}
        opened = await self._post("/episodes", task_id=task_id, group_id=group_id, metadata=metadata, sampling=settings)
        return Endpoint(self.http, opened["episode_id"], opened["base_url"], opened["api_key"])

    async def end(self, episode_id: str, status: EpisodeStatus, detail: str | None) -> EpisodeStatus:
        """Returns the status that the gateway recorded, which is "error" if the policy never got its chance."""
        ended: EpisodeStatus = (await self._post(f"/episodes/{episode_id}/end", status=status, detail=detail))["status"]
        return ended

    async def score(self, episode_id: str, score: Score) -> None:
        fields = {key: getattr(score, key) for key in ("name", "tier", "value", "evidence", "isolation")}
        await self._post(f"/episodes/{episode_id}/scores", **fields)

    async def publish(self, adapter: Path, version: int) -> None:
        await self._post("/weights", adapter=str(adapter.absolute()), version=version)

    async def _post(self, path: str, **body: Any) -> Any:
        try:
            headers = {"Authorization": f"Bearer {self.admin_key}"}
            async with self.http.post(self.url + path, json=body, headers=headers) as response:
                answer = await response.json()
        except aiohttp.ClientError as error:
            raise GatewayError(f"the gateway at {self.url} did not answer: {describe(error)}") from error
        if response.status != 200:
            raise GatewayError(f"the gateway refused {path}: {answer['error']['message']}")
        return answer
