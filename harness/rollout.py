"""Run groups of episodes: open each, have a worker play it, and record what it scored."""

import asyncio
import random
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import replace

from rolltap.core.cancellation import finished, shielded
from rolltap.core.errors import RolltapError, describe
from rolltap.harness.agents.base import Agent
from rolltap.harness.gateway_client import Endpoint, GatewayClient, GatewayError
from rolltap.harness.hooks import Hooks
from rolltap.harness.resume import Batch, ResumeSlot
from rolltap.harness.scoring import each
from rolltap.harness.tasks.base import Task
from rolltap.harness.worker import Play, Pools, Worker
from rolltap.sandbox.base import Sandbox
from rolltap.sandbox.paths import always_readable
from rolltap.traces.types import MemoryGrant, Sampling

KEEP_KB = 256


class WorkerLost(RolltapError):
    """A worker died, or its machine did. The episode may be played again."""


class Cluster(Protocol):
    """Workers on other machines."""

    @property
    def retries(self) -> int: ...

    def takes(self, agent: Agent, task: Task) -> bool: ...

    def room(self, task: Task) -> AbstractAsyncContextManager[Play]: ...


@dataclass(frozen=True)
class Rollouts:
    """Calls of `run` that overlap share its pools, first come, first served. A copy by `replace` has its own."""

    gateway: GatewayClient
    agent: Agent
    sandbox: Sandbox
    concurrency: int
    keep_kb: int = KEEP_KB
    pools: Pools = field(default_factory=Pools)
    cluster: Cluster | None = None
    unfinished: Path | None = None  # where episodes are noted, so that those of a killed process can go on
    weights: object = None  # tells the served weights from others, whose episodes must not go on
    hooks: Hooks = field(default_factory=Hooks)

    @cached_property
    def _here(self) -> Worker:
        return Worker(self.gateway, self.agent, self.sandbox, self.concurrency, self.pools, self.keep_kb, self.hooks)

    async def run(
        self,
        tasks: Sequence[Task],
        group_size: int,
        sampling: Sampling,
        metadata: Mapping[str, Any],
        progress: Callable[[str], None] = lambda episode_id: None,
        memory: MemoryGrant | None = None,
    ) -> list[str]:
        """A group of episodes for each task. Returns their ids, by which the trace store has the rest."""
        seeds = random.Random(sampling.seed)
        label = "-".join([*map(str, metadata.values()), secrets.token_hex(6)])  # a step may be sampled again
        asked = (
            [(task.task_id, task.instruction, task.files, task.data) for task in tasks],
            group_size,
            sampling,
            metadata,
            self.weights,
        )
        batch = Batch(None if self.cluster else self.unfinished, asked, label)
        plan = [(index, seeds.getrandbits(48)) for index in range(len(tasks)) for _ in range(group_size)]

        async def one(place: int) -> str:
            index, seed = plan[place]
            task, own = tasks[index], replace(sampling, seed=seed)
            opening = task.task_id, f"{batch.label}-{index}", {**task.metadata, **metadata}, own, self.agent.side_calls
            opener = partial(self.gateway.open, *opening, task.cue, task.script, memory)
            progress(episode_id := await self._seated(task, batch.seat(place), opener))
            return episode_id

        episode_ids = await each(one, range(len(plan)), len(plan))
        batch.close()
        return episode_ids

    async def _seated(self, task: Task, seat: ResumeSlot, open_episode: Callable[[], Awaitable[Endpoint]]) -> str:
        """After a kill, an episode that was scored stands, and one whose agent was at work goes on."""
        if seat.episode_id and seat.scored:
            return seat.episode_id
        if seat.episode_id and not seat.left:
            await self._give_up(
                self.gateway.rejoin(seat.episode_id), RolltapError("it could not go on after a restart")
            )

        async def opened() -> Endpoint:
            return self.gateway.rejoin(seat.episode_id) if seat.episode_id and seat.left else await open_episode()

        seat.note(episode_id := await self._episode(task, seat, opened), scored=True)
        return episode_id

    async def _episode(self, task: Task, seat: ResumeSlot, open_episode: Callable[[], Awaitable[Endpoint]]) -> str:
        """Gives the last attempt. Only this process records a score, so an attempt that it gave up never gets one."""
        cluster = self.cluster if self.cluster and self.cluster.takes(self.agent, task) else None
        for _ in range(1 + (cluster.retries if cluster else 0)):
            async with cluster.room(task) if cluster else self._here.room(task, seat) as play:
                endpoint, cancelled = await finished(asyncio.ensure_future(open_episode()))
                try:
                    if cancelled:
                        raise asyncio.CancelledError
                    assessment = await play(endpoint)
                except BaseException as error:
                    await shielded(self._give_up(endpoint, error))
                    if isinstance(error, WorkerLost):
                        continue
                    raise
                if assessment:
                    await shielded(self.gateway.assess(endpoint.episode_id, assessment))
                break
        return endpoint.episode_id

    async def _give_up(self, endpoint: Endpoint, error: BaseException) -> None:
        detail = "it was cancelled" if isinstance(error, asyncio.CancelledError) else describe(error)
        with suppress(GatewayError):  # that may be the very error
            await self.gateway.give_up(endpoint.episode_id, detail)


def require_hidden(private: Sequence[Path], agent: Agent) -> None:
    """Tasks, rewards and traces must lie outside all that the sandbox can read."""
    for secret in private:
        for readable in (*always_readable(), *agent.readable):
            if secret.resolve().is_relative_to(readable.resolve()):
                raise RolltapError(f"the agent could read {secret}, since it can read {readable}. Keep the two apart.")
