"""Run episodes: lay out a workspace, let the agent work, score what it left."""

import asyncio
import os
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rolltap.harness.agents.base import Agent, Assignment, Ending
from rolltap.harness.client import GatewayClient
from rolltap.harness.tasks.base import Task
from rolltap.sandbox.base import Sandbox
from rolltap.sandbox.paths import always_readable, scratch_folder
from rolltap.traces.errors import RolltapError, describe
from rolltap.traces.types import Sampling
from rolltap.verifiers.base import score_attempt


@dataclass(frozen=True)
class Rollouts:
    gateway: GatewayClient
    agent: Agent
    sandbox: Sandbox
    concurrency: int

    async def run(
        self,
        tasks: Sequence[Task],
        group_size: int,
        sampling: Sampling,
        metadata: Mapping[str, Any],
        progress: Callable[[], None] = lambda: None,
    ) -> list[str]:
        """A group of episodes for each task. Returns their ids, by which the trace store has the rest."""
        slots = asyncio.Semaphore(self.concurrency)
        scoring = asyncio.Semaphore(2 * (os.cpu_count() or 1))  # or correct code would time out waiting for a core
        seeds = random.Random(sampling.seed)
        label = "-".join(map(str, metadata.values()))

        async def one(index: int, seed: int) -> str:
            async with slots:
                episode_id = await self._episode(
                    tasks[index], f"{label}-{index}", replace(sampling, seed=seed), metadata, scoring
                )
            progress()
            return episode_id

        try:
            async with asyncio.TaskGroup() as group:
                indices = [index for index in range(len(tasks)) for _ in range(group_size)]
                running = [group.create_task(one(index, seeds.getrandbits(48))) for index in indices]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in running]

    async def _episode(
        self, task: Task, group_id: str, sampling: Sampling, metadata: Mapping[str, Any], scoring: asyncio.Semaphore
    ) -> str:
        endpoint = await self.gateway.open(task.task_id, group_id, dict(metadata), sampling, self.agent.side_calls)
        with scratch_folder() as workspace:
            try:
                task.lay_out(workspace)
                assignment = Assignment(task.instruction, task.max_turns, workspace, endpoint, self.sandbox)
                ending = await self.agent.run(assignment)
            except Exception as error:
                ending = Ending("", "error", describe(error))
            if (await self.gateway.end(endpoint.episode_id, ending.status, ending.detail)).status != "error":
                async with scoring:
                    scores = await score_attempt(task.verifiers, task.attempt(ending.answer, workspace), self.sandbox)
                for score in scores:
                    await self.gateway.score(endpoint.episode_id, score)
        return endpoint.episode_id


def require_hidden(secrets: Sequence[Path], agent: Agent) -> None:
    """Tasks, rewards and traces must lie outside all that the sandbox can read."""
    for secret in secrets:
        for readable in (*always_readable(), *agent.readable):
            if secret.resolve().is_relative_to(readable.resolve()):
                raise RolltapError(f"the agent could read {secret}, since it can read {readable}. Keep the two apart.")
