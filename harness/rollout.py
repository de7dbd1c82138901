"""Run groups of episodes: open each at the gateway, have a worker run it, and record its scores."""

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
from rolltap.harness.resume import ResumableBatch, ResumeSlot
from rolltap.harness.scoring import each
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.content import without_numpy
from rolltap.harness.worker import Pools, RunEpisode, Worker
from rolltap.sandbox.base import Sandbox
from rolltap.sandbox.paths import always_readable
from rolltap.traces.comparison.results import FIELDS
from rolltap.traces.types import MemoryGrant, Sampling

KEEP_KB = 256
FIELD_CHARACTERS = 80  # the longest value of a task's field that its episodes record

_OpenEpisode = Callable[[], Awaitable[Endpoint]]


class WorkerLost(RolltapError):
    """A worker died, or its machine did. The episode may be run again."""


class Cluster(Protocol):
    """Workers on other machines."""

    @property
    def retries(self) -> int: ...

    def takes(self, agent: Agent, task: Task) -> bool: ...

    def reserve(self, task: Task) -> AbstractAsyncContextManager[RunEpisode]: ...


@dataclass(frozen=True)
class Rollouts:
    """Runs an agent on tasks.

    Overlapping calls of `run` share its pools, first come, first served. A copy made by `replace` has its own.
    """

    gateway: GatewayClient
    agent: Agent
    sandbox: Sandbox
    concurrency: int
    keep_kb: int = KEEP_KB
    pools: Pools = field(default_factory=Pools)
    cluster: Cluster | None = None
    unfinished: Path | None = None  # where episodes are noted, so that a killed process can resume them
    weights: object = None  # identifies the served weights: episodes of other weights are not resumed
    hooks: Hooks = field(default_factory=Hooks)

    @cached_property
    def _local_worker(self) -> Worker:
        return Worker(
            self.gateway,
            self.agent,
            self.sandbox,
            concurrency=self.concurrency,
            pools=self.pools,
            keep_kb=self.keep_kb,
            hooks=self.hooks,
        )

    async def run(
        self,
        tasks: Sequence[Task],
        group_size: int,
        sampling: Sampling,
        metadata: Mapping[str, Any],
        progress: Callable[[str], None] = lambda episode_id: None,
        memory: MemoryGrant | None = None,
    ) -> list[str]:
        """Run a group of episodes for each task. Returns their ids in order; the trace store has the rest."""
        label = "-".join([*map(str, metadata.values()), secrets.token_hex(6)])  # a step may be sampled again
        contents = [(task.task_id, task.instruction, task.files, task.data) for task in tasks]
        batch = ResumableBatch(
            root=None if self.cluster else self.unfinished,
            request=(contents, group_size, sampling, metadata, self.weights),
            label=label,
        )
        rng = random.Random(sampling.seed)
        seeds = [rng.getrandbits(48) for _ in range(len(tasks) * group_size)]

        async def rollout(position: int) -> str:
            group = position // group_size
            task = tasks[group]
            open_episode = partial(
                self.gateway.open,
                task_id=task.task_id,
                group_id=f"{batch.label}-{group}",
                metadata={**recorded_metadata(task), **metadata},
                sampling=replace(sampling, seed=seeds[position]),
                side_calls=self.agent.side_calls,
                script=task.script,
                memory=memory,
            )
            episode_id = await self._run_or_resume(task, batch.slot(position), open_episode)
            progress(episode_id)
            return episode_id

        episode_ids = await each(rollout, range(len(seeds)), at_once=len(seeds))
        batch.close()
        return episode_ids

    async def _run_or_resume(self, task: Task, slot: ResumeSlot, open_episode: _OpenEpisode) -> str:
        """Run one episode. After a restart, keep one that was scored, and resume one whose agent was at work."""
        if slot.episode_id and slot.scored:
            return slot.episode_id
        if slot.episode_id and not slot.workspace:
            abandoned = self.gateway.rejoin(slot.episode_id)
            await self._give_up(abandoned, RolltapError("it could not be resumed after a restart"))

        async def rejoin_or_open() -> Endpoint:
            if slot.episode_id and slot.workspace:
                return self.gateway.rejoin(slot.episode_id)
            return await open_episode()

        episode_id = await self._run_with_retries(task, slot, rejoin_or_open)
        slot.save(episode_id, scored=True)
        return episode_id

    async def _run_with_retries(self, task: Task, slot: ResumeSlot, open_episode: _OpenEpisode) -> str:
        """Run an episode, and open a new one if its worker is lost. Returns the id of the last attempt.

        Only this process records scores, so an attempt that it gave up on never gets one.
        """
        cluster = self.cluster if self.cluster and self.cluster.takes(self.agent, task) else None
        retries = cluster.retries if cluster else 0
        for _ in range(1 + retries):
            reservation = cluster.reserve(task) if cluster else self._local_worker.reserve(task, slot)
            async with reservation as run_episode:
                # A cancellation waits for the episode to open, so that it can be ended and is not left open.
                endpoint, cancelled = await finished(asyncio.ensure_future(open_episode()))
                try:
                    if cancelled:
                        raise asyncio.CancelledError
                    assessment = await run_episode(endpoint)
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
        with suppress(GatewayError):  # the gateway may be what failed
            await self.gateway.give_up(endpoint.episode_id, detail)


def recorded_metadata(task: Task) -> dict[str, Any]:
    """Give what a task's episodes record about it: its metadata, and the short columns of its row."""
    fields = {}
    for name, value in task.data.items():
        value = without_numpy(value)
        if not isinstance(value, str | int | float):
            continue
        text = str(value)
        if name != "instruction" and len(text) <= FIELD_CHARACTERS and f"{name}{text}".isprintable():
            fields[str(name)] = text
    return {**task.metadata, FIELDS: fields}


def require_hidden(private: Sequence[Path], agent: Agent) -> None:
    """Raise if the agent could read a private path, such as that of the tasks, the rewards or the traces."""
    for secret in private:
        for readable in (*always_readable(), *agent.readable):
            if secret.resolve().is_relative_to(readable.resolve()):
                raise RolltapError(f"the agent could read {secret}, since it can read {readable}. Keep the two apart.")
