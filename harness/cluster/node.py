"""A worker as it runs on a node of the cluster, and what it is sent. Ray makes it an actor."""

import asyncio
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import aiohttp

from rolltap.core.errors import RolltapError, describe
from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.agents.choose import choose_agent, usual_concurrency
from rolltap.harness.gateway_client import Endpoint, GatewayClient, NoGateway, http_session
from rolltap.harness.hooks import Hooks
from rolltap.harness.rollout import require_hidden
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.inline import INLINE, InlineTasks
from rolltap.harness.tasks.load import all_tasks
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.harness.worker import Pools, Worker
from rolltap.sandbox.base import SandboxSettings
from rolltap.sandbox.choose import choose_sandbox
from rolltap.traces.types import Assessment


@dataclass(frozen=True)
class WorkerSpec:
    """All that a worker needs of a run."""

    gateway_url: str
    admin_key: str = field(repr=False)
    tasks: TaskSettings
    agent: AgentSettings
    sandbox: SandboxSettings
    pools: Pools
    concurrency: int | None
    keep_kb: int
    private: Sequence[Path]  # what no agent may read


@dataclass(frozen=True)
class TaskRef:
    """Names a task. A worker loads its own copy, since verifiers hold what cannot travel, such as a user's function."""

    task_id: str
    digest: str
    verifiers: tuple[str, ...]  # a run may have left some out
    row: Mapping[str, Any] | None  # of an inline task

    @classmethod
    def of(cls, task: Task) -> Self:
        digest = hashlib.sha256(ascii((task.instruction, sorted(task.files.items()), task.data)).encode()).hexdigest()
        names = tuple(f"{verifier.tier}/{verifier.name}" for verifier in task.verifiers)
        return cls(task.task_id, digest, names, task.data if task.place == INLINE else None)


class Node:
    def __init__(self, outfit: WorkerSpec) -> None:
        self._outfit = outfit
        self._inline = InlineTasks(outfit.tasks)
        self._playing: dict[str, asyncio.Task[Assessment | None]] = {}
        self._unwanted: set[str] = set()

    async def start(self) -> tuple[int, str]:
        """Gives how many episodes it can hold, and its sandbox."""
        outfit = self._outfit
        self._gateway = GatewayClient(http_session(), outfit.gateway_url, outfit.admin_key)
        try:
            async with asyncio.timeout(30), self._gateway.http.get(f"{outfit.gateway_url}/health"):
                pass
        except (aiohttp.ClientError, TimeoutError) as error:
            raise NoGateway(
                f"it cannot reach the gateway at {outfit.gateway_url} ({describe(error)}). Set cluster.gateway_host."
            ) from None
        self._tasks = all_tasks(outfit.tasks, for_function=bool(outfit.agent.function))
        agent = choose_agent(outfit.agent, outfit.private)
        if outfit.sandbox.kind != "unconfined":
            require_hidden(outfit.private, agent)
        self._sandbox = await choose_sandbox(outfit.sandbox, lambda _: None)
        agents = outfit.concurrency or usual_concurrency(outfit.agent)
        hooks = Hooks.of(outfit.agent)
        self._worker = Worker(self._gateway, agent, self._sandbox, agents, outfit.pools, outfit.keep_kb, hooks)
        return self._worker.capacity, self._sandbox.name

    async def play(self, order: TaskRef, episode_id: str, base_url: str, api_key: str) -> Assessment | None:
        """If it is stopped, this returns once nothing of the episode is left."""
        if episode_id in self._unwanted:
            self._unwanted.remove(episode_id)
            return None
        endpoint = Endpoint(self._gateway.http, episode_id, base_url, api_key)
        playing = self._playing[episode_id] = asyncio.create_task(self._play(order, endpoint))
        await asyncio.wait([playing])
        del self._playing[episode_id]
        return None if playing.cancelled() else playing.result()

    async def stop(self, episode_id: str) -> None:
        if playing := self._playing.get(episode_id):
            playing.cancel()
        else:
            self._unwanted.add(episode_id)  # Ray does not keep the order of an async actor's calls

    async def _play(self, order: TaskRef, endpoint: Endpoint) -> Assessment | None:
        task = await asyncio.to_thread(self._inline.read, order.row) if order.row else self._tasks.get(order.task_id)
        own = TaskRef.of(task) if task else None
        if not (task and own and own.digest == order.digest and {*order.verifiers} <= {*own.verifiers}):
            raise RolltapError(
                f"its copy of task {order.task_id!r} is not the run's. Every node needs the same "
                f"{self._outfit.tasks.origin}, and the same rolltap."
            )
        verifiers = (v for v, name in zip(task.verifiers, own.verifiers, strict=True) if name in order.verifiers)
        async with self._worker.room(replace(task, verifiers=tuple(verifiers))) as play:
            return await play(endpoint)
