"""Take episodes through set-up, agent and scoring, each in a bounded pool of its own."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from pydantic import Field

from rolltap.harness.agents.base import Agent, Assignment, Ending
from rolltap.harness.client import Endpoint, GatewayClient
from rolltap.harness.replies import actions
from rolltap.harness.scoring import Scorer, Stage, staged
from rolltap.harness.shielding import shielded
from rolltap.harness.tasks.base import Task
from rolltap.harness.unfinished import Seat
from rolltap.sandbox.base import Sandbox
from rolltap.traces.errors import describe
from rolltap.traces.settings import Settings
from rolltap.traces.types import Assessment
from rolltap.verifiers.base import Submission

Play = Callable[[Endpoint], Awaitable[Assessment | None]]
"""Plays an open episode and ends it. Gives its assessment, not yet recorded, or None if it ended as an error."""


class Pools(Settings):
    """A worker's bounds, beside that on its agents, from which the defaults follow."""

    setups: int | None = Field(default=None, ge=1)
    scorers: int | None = Field(default=None, ge=1)
    workspaces: int | None = Field(default=None, ge=1)


class Worker:
    """An episode holds one pool's slot at a time, so agents wait for slow tests only once every workspace is taken."""

    def __init__(
        self, gateway: GatewayClient, agent: Agent, sandbox: Sandbox, agents: int, pools: Pools, keep_kb: int
    ) -> None:
        self.capacity = pools.workspaces or 3 * agents
        self._gateway = gateway
        self._agent = agent
        self._sandbox = sandbox
        self._keep_bytes = keep_kb << 10
        self._scorer = Scorer.of(sandbox, gateway)
        self._workspaces = asyncio.Semaphore(self.capacity)
        self._setups = asyncio.Semaphore(pools.setups or 2 * (os.cpu_count() or 1))
        self._agents = asyncio.Semaphore(agents)
        self._scorers = asyncio.Semaphore(pools.scorers or agents)  # a judge only waits; the scorer bounds computing
        self._episodes = 0

    @asynccontextmanager
    async def room(self, task: Task, seat: Seat | None = None) -> AsyncIterator[Play]:
        """Waits until there is a workspace to spare. An idle worker keeps no process, so it needs no closing."""
        self._episodes += 1
        try:
            async with self._workspaces:
                yield partial(self._play, task, seat or Seat())
        finally:
            self._episodes -= 1
            if not self._episodes:
                await shielded(self._scorer.workers.close())

    async def _play(self, task: Task, seat: Seat, endpoint: Endpoint) -> Assessment | None:
        async with AsyncExitStack() as stack:
            try:
                async with self._setups:
                    stage = await stack.enter_async_context(staged(task, self._sandbox, seat.left))
                async with self._agents:
                    ending = await self._work(stage, seat, endpoint)
            except Exception as error:
                ending = Ending("", "error", describe(error))
            ended = await self._gateway.end(endpoint.episode_id, ending.status, ending.detail, turns=True)
            if ended.status == "error":
                return None
            runs = self._agent.replies == "commands" or (self._agent.replies == "answers" and task.answer_is_script)
            acts = [turn for turn in ended.turns if turn.call_id not in ending.spoken]
            known = list(task.conduct.in_actions(actions(acts, runs)))
            attempt = stage.attempt(ending.answer, ended.turns, endpoint.episode_id)
            async with self._scorers:
                return await self._scorer.score(stage, attempt, known, self._keep_bytes)

    async def _work(self, stage: Stage, seat: Seat, endpoint: Endpoint) -> Ending:
        task, resumed = stage.task, bool(seat.left)
        seat.note(endpoint.episode_id, stage.workspace)
        assignment = Assignment(
            instruction=task.instruction + task.cue,
            max_turns=task.max_turns,
            seconds=task.seconds or math.inf,
            workspace=stage.workspace,
            endpoint=endpoint,
            sandbox=stage.sandbox,
            examples=task.examples,
            resumed=resumed,
            finishing=partial(seat.note, endpoint.episode_id),
            task_id=task.task_id,
            row=task.data,
        )
        ending = await self._agent.run(assignment)
        if self._agent.replies == "answers":
            await stage.submit(Submission(answer=ending.answer))
        return ending
