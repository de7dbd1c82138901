"""Take episodes through set-up, agent and scoring, each in a bounded pool of its own."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial

from msgspec import structs
from pydantic import Field

from rolltap.core.cancellation import shielded
from rolltap.core.errors import describe
from rolltap.core.settings import Settings
from rolltap.harness.agents.base import Agent, Assignment, Ending
from rolltap.harness.agents.function import SCORE_NAME, Episode, FunctionEnding
from rolltap.harness.blame import charged_for_excess, machine_fault, why_not_the_policys
from rolltap.harness.gateway_client import Ended, Endpoint, GatewayClient
from rolltap.harness.hooks import Hooks
from rolltap.harness.reply_parsing import actions
from rolltap.harness.resume import ResumeSlot
from rolltap.harness.scoring import PreparedTask, Scorer, prepare_task
from rolltap.harness.tasks.base import Task
from rolltap.sandbox.backends.unconfined import Unconfined
from rolltap.sandbox.base import Sandbox
from rolltap.traces.types import Assessment, Score
from rolltap.verifiers.assess import failed_for_conduct
from rolltap.verifiers.base import Submission
from rolltap.verifiers.reward_function import RewardFunction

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
        self,
        gateway: GatewayClient,
        agent: Agent,
        sandbox: Sandbox,
        agents: int,
        pools: Pools,
        keep_kb: int,
        hooks: Hooks,
    ) -> None:
        self.capacity = pools.workspaces or 3 * agents
        self._gateway = gateway
        self._agent = agent
        self._hooks = hooks
        self._sandbox = sandbox
        self._keep_bytes = keep_kb << 10
        self._scorer = Scorer.of(sandbox, gateway)
        self._workspaces = asyncio.Semaphore(self.capacity)
        self._setups = asyncio.Semaphore(pools.setups or 2 * (os.cpu_count() or 1))
        self._agents = asyncio.Semaphore(agents)
        self._scorers = asyncio.Semaphore(pools.scorers or self.capacity)  # many only wait; the scorer bounds computing
        self._episodes = 0

    @asynccontextmanager
    async def room(self, task: Task, seat: ResumeSlot | None = None) -> AsyncIterator[Play]:
        """Waits until there is a workspace to spare. An idle worker keeps no process, so it needs no closing."""
        self._episodes += 1
        try:
            async with self._workspaces:
                yield partial(self._play, task, seat or ResumeSlot())
        finally:
            self._episodes -= 1
            if not self._episodes:
                await shielded(self._scorer.workers.close())

    async def _play(self, task: Task, seat: ResumeSlot, endpoint: Endpoint) -> Assessment | None:
        seconds = 0.0  # that the agent worked for
        async with AsyncExitStack() as stack:
            try:
                async with self._setups:
                    stage = await stack.enter_async_context(prepare_task(task, self._sandbox, seat.left))
                    episode = Episode.of(endpoint, task.task_id, stage.workspace)
                    await stack.enter_async_context(self._hooks.around(task.data, episode))
                async with self._agents:
                    began = time.monotonic()
                    ending = await self._work(stage, seat, endpoint)
                    seconds = time.monotonic() - began
            except Exception as error:
                ending = Ending("", "error", describe(error))
            ended = await self._gateway.end(endpoint.episode_id, ending.status, ending.detail, turns=True)
            if ended.status == "error":
                return None
            fault = await machine_fault(ended, seconds, [stage.workspace], stage.sandbox.limits)
            if not fault and isinstance(ending, FunctionEnding):
                fault = why_not_the_policys(ending, ended)
            if fault:
                await self._gateway.give_up(endpoint.episode_id, fault)
                return None
            async with self._scorers:
                if isinstance(ending, FunctionEnding):
                    return await self._score_function(stage, ending, ended, endpoint.episode_id)
                return await self._score(stage, ending, ended, endpoint.episode_id)

    async def _score(self, stage: PreparedTask, ending: Ending, ended: Ended, episode_id: str) -> Assessment:
        task, replies = stage.task, self._agent.replies
        runs = replies == "commands" or (replies == "answers" and task.answer_is_script)
        acts = [turn for turn in ended.turns if turn.call_id not in ending.spoken]
        known = list(task.conduct.in_actions(actions(acts, runs)))
        attempt = stage.attempt(ending.answer, ended.turns, episode_id)
        assessment = await self._scorer.score(stage, attempt, known, self._keep_bytes)
        return await charged_for_excess(assessment, stage.workspace, stage.sandbox.limits)

    async def _score_function(
        self, stage: PreparedTask, ending: FunctionEnding, ended: Ended, episode_id: str
    ) -> Assessment:
        """Score an episode of the user's own function, which may have returned its own reward, or raised."""
        own, verifiers = ending.score, stage.task.verifiers
        if ending.status != "done":
            own, verifiers = Score(name=SCORE_NAME, value=0.0, evidence=ending.detail or ""), ()
        elif own and not ending.answered:  # its reward replaces the row's own checks, but not those the config adds
            verifiers = tuple(v for v in verifiers if isinstance(v, RewardFunction) or v.tier in ("judge", "self"))
        elif not (own or verifiers):
            own = Score(
                name=SCORE_NAME, evidence="the rollout function returned no reward, and the task has no verifier"
            )
        if not ending.answered and ended.turns:
            ending = replace(ending, answer=ended.turns[-1].reply.content)
        stage = replace(stage, task=replace(stage.task, verifiers=verifiers))
        if ending.answered:
            await stage.submit(Submission(answer=ending.answer))
        assessment = await self._score(stage, ending, ended, episode_id)
        if own and assessment.findings and stage.task.conduct.fails:
            own = failed_for_conduct(own, assessment.findings)
        scores = [own, *assessment.scores] if own else list(assessment.scores)
        if ending.metrics:
            scores[0] = structs.replace(scores[0], metrics=(*ending.metrics, *(scores[0].metrics or ())))
        unconfined = tuple(structs.replace(score, isolation=Unconfined.name) for score in scores)
        return structs.replace(assessment, scores=unconfined)

    async def _work(self, stage: PreparedTask, seat: ResumeSlot, endpoint: Endpoint) -> Ending:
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
