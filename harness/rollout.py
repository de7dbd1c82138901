"""Run episodes: set a task up, let the agent work, score what it left."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rolltap.harness.agents.base import Agent, Assignment, Ending
from rolltap.harness.client import Endpoint, GatewayClient
from rolltap.harness.replies import actions
from rolltap.harness.scoring import Scorer, Stage, each, scoring, staged
from rolltap.harness.tasks.base import Task
from rolltap.sandbox.base import Sandbox
from rolltap.sandbox.paths import always_readable
from rolltap.traces.errors import RolltapError, describe
from rolltap.traces.types import Sampling
from rolltap.verifiers.base import Submission

KEEP_KB = 256


@dataclass(frozen=True)
class Rollouts:
    gateway: GatewayClient
    agent: Agent
    sandbox: Sandbox
    concurrency: int
    keep_kb: int = KEEP_KB

    async def run(
        self,
        tasks: Sequence[Task],
        group_size: int,
        sampling: Sampling,
        metadata: Mapping[str, Any],
        progress: Callable[[], None] = lambda: None,
    ) -> list[str]:
        """A group of episodes for each task. Returns their ids, by which the trace store has the rest."""
        seeds = random.Random(sampling.seed)
        label = "-".join(map(str, metadata.values()))

        async def one(index: int) -> str:
            task, own = tasks[index], replace(sampling, seed=seeds.getrandbits(48))
            endpoint = await self.gateway.open(
                task.task_id, f"{label}-{index}", {**metadata}, own, self.agent.side_calls, task.cue, task.script
            )
            await self._episode(task, endpoint, scorer)
            progress()
            return endpoint.episode_id

        async with scoring(self.sandbox, self.gateway) as scorer:
            return await each(one, [index for index in range(len(tasks)) for _ in range(group_size)], self.concurrency)

    async def _episode(self, task: Task, endpoint: Endpoint, scorer: Scorer) -> None:
        async with AsyncExitStack() as stack:
            try:
                stage = await stack.enter_async_context(staged(task, self.sandbox))
                ending = await self._work(stage, endpoint)
            except Exception as error:
                ending = Ending("", "error", describe(error))
            ended = await self.gateway.end(endpoint.episode_id, ending.status, ending.detail, turns=True)
            if ended.status != "error":
                attempt = stage.attempt(ending.answer, ended.turns, endpoint.episode_id)
                runs = self.agent.replies == "commands" or (self.agent.replies == "answers" and task.answer_is_script)
                known = list(task.conduct.in_actions(actions(ended.turns, runs)))
                assessment = await scorer.score(stage, attempt, known, self.keep_kb << 10)
                await self.gateway.assess(endpoint.episode_id, assessment)

    async def _work(self, stage: Stage, endpoint: Endpoint) -> Ending:
        task = stage.task
        limits = task.max_turns, task.seconds or math.inf
        ending = await self.agent.run(
            Assignment(task.instruction + task.cue, *limits, stage.workspace, endpoint, stage.sandbox, task.examples)
        )
        if self.agent.replies == "answers":
            await stage.submit(Submission(answer=ending.answer))
        return ending


def require_hidden(secrets: Sequence[Path], agent: Agent) -> None:
    """Tasks, rewards and traces must lie outside all that the sandbox can read."""
    for secret in secrets:
        for readable in (*always_readable(), *agent.readable):
            if secret.resolve().is_relative_to(readable.resolve()):
                raise RolltapError(f"the agent could read {secret}, since it can read {readable}. Keep the two apart.")
