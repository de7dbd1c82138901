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
from rolltap.verifiers.base import Verifier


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
    ranked_later: bool

    @classmethod
    def of(cls, task: Task) -> Self:
        content = (task.instruction, sorted(task.files.items()), task.data)
        return cls(
            task_id=task.task_id,
            digest=hashlib.sha256(ascii(content).encode()).hexdigest(),
            verifiers=tuple(map(_verifier_key, task.verifiers)),
            row=task.data if task.place == INLINE else None,
            ranked_later=task.ranked_later,
        )

    def matches(self, task: Task) -> bool:
        """Tell whether a worker's copy has the same content, and all the verifiers that the run uses."""
        copy = TaskRef.of(task)
        return copy.digest == self.digest and set(self.verifiers) <= set(copy.verifiers)


def _verifier_key(verifier: Verifier) -> str:
    return f"{verifier.tier}/{verifier.name}"


class Node:
    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self._inline = InlineTasks(spec.tasks)
        self._running: dict[str, asyncio.Task[Assessment | None]] = {}
        self._unwanted: set[str] = set()

    async def start(self) -> tuple[int, str]:
        """Load the tasks and build the worker. Returns how many episodes it can hold, and its sandbox's name."""
        spec = self._spec
        self._gateway = GatewayClient(http_session(), spec.gateway_url, spec.admin_key)
        try:
            async with asyncio.timeout(30), self._gateway.http.get(f"{spec.gateway_url}/health"):
                pass
        except (aiohttp.ClientError, TimeoutError) as error:
            raise NoGateway(
                f"it cannot reach the gateway at {spec.gateway_url} ({describe(error)}). Set cluster.gateway_host."
            ) from None
        self._tasks = all_tasks(spec.tasks, for_function=bool(spec.agent.function))
        agent = choose_agent(spec.agent, spec.private)
        if spec.sandbox.kind != "unconfined":
            require_hidden(spec.private, agent)
        self._sandbox = await choose_sandbox(spec.sandbox, lambda _: None)
        self._worker = Worker(
            self._gateway,
            agent,
            self._sandbox,
            concurrency=spec.concurrency or usual_concurrency(spec.agent),
            pools=spec.pools,
            keep_kb=spec.keep_kb,
            hooks=Hooks.of(spec.agent),
        )
        return self._worker.capacity, self._sandbox.name

    async def run_episode(self, ref: TaskRef, episode_id: str, base_url: str, api_key: str) -> Assessment | None:
        """Run an open episode. If it is stopped, this returns None once nothing of the episode is left."""
        if episode_id in self._unwanted:
            self._unwanted.remove(episode_id)
            return None
        endpoint = Endpoint(self._gateway.http, episode_id, base_url, api_key)
        running = asyncio.create_task(self._run_episode(ref, endpoint))
        self._running[episode_id] = running
        await asyncio.wait([running])
        del self._running[episode_id]
        return None if running.cancelled() else running.result()

    async def stop(self, episode_id: str) -> None:
        if episode_id in self._running:
            self._running[episode_id].cancel()
        else:
            self._unwanted.add(episode_id)  # Ray does not keep the order of an async actor's calls

    async def _run_episode(self, ref: TaskRef, endpoint: Endpoint) -> Assessment | None:
        task = await asyncio.to_thread(self._inline.read, ref.row) if ref.row else self._tasks.get(ref.task_id)
        if not task or not ref.matches(task):
            raise RolltapError(
                f"its copy of task {ref.task_id!r} is not the run's. Every node needs the same "
                f"{self._spec.tasks.origin}, and the same rolltap."
            )
        verifiers = tuple(verifier for verifier in task.verifiers if _verifier_key(verifier) in ref.verifiers)
        task = replace(task, verifiers=verifiers, ranked_later=ref.ranked_later)
        async with self._worker.reserve(task) as run_episode:
            return await run_episode(endpoint)
