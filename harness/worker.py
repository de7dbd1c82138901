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
from rolltap.core.errors import RolltapError, describe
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
from rolltap.sandbox.backends.image import image_of
from rolltap.sandbox.backends.unconfined import Unconfined
from rolltap.sandbox.base import Sandbox
from rolltap.traces.types import Assessment, Score
from rolltap.verifiers.assess import failed_for_conduct
from rolltap.verifiers.base import Submission, Verifier
from rolltap.verifiers.reward_function import RewardFunction, scores_of_turns

RunEpisode = Callable[[Endpoint], Awaitable[Assessment | None]]
"""Runs an open episode and ends it. Returns its assessment, not yet recorded, or None if it ended as an error."""


class Pools(Settings):
    """How many set-ups, scorings and workspaces a worker has at once."""

    setups: int | None = Field(default=None, ge=1)
    scorers: int | None = Field(default=None, ge=1)
    workspaces: int | None = Field(default=None, ge=1)


class Worker:
    """Runs episodes on this machine.

    An episode holds one pool's slot at a time, so agents wait for slow tests only once every workspace is taken.
    """

    def __init__(
        self,
        gateway: GatewayClient,
        agent: Agent,
        sandbox: Sandbox,
        concurrency: int,
        pools: Pools,
        keep_kb: int,
        hooks: Hooks,
    ) -> None:
        self.capacity = pools.workspaces or 3 * concurrency
        self._gateway = gateway
        self._agent = agent
        self._hooks = hooks
        self._sandbox = sandbox
        self._keep_bytes = keep_kb << 10
        self._scorer = Scorer.of(sandbox, gateway)
        self._workspaces = asyncio.Semaphore(self.capacity)
        self._setups = asyncio.Semaphore(pools.setups or 2 * (os.cpu_count() or 1))
        self._agents = asyncio.Semaphore(concurrency)
        self._scorers = asyncio.Semaphore(pools.scorers or self.capacity)  # many only wait; the scorer bounds computing
        self._episodes = 0

    @asynccontextmanager
    async def reserve(self, task: Task, slot: ResumeSlot | None = None) -> AsyncIterator[RunEpisode]:
        """Wait for a free workspace, and yield the function that runs the task's episode in it.

        An idle worker keeps no process, so it needs no closing.
        """
        self._episodes += 1
        try:
            async with self._workspaces:
                yield partial(self._run_episode, task, slot or ResumeSlot())
        finally:
            self._episodes -= 1
            if not self._episodes:
                await shielded(self._scorer.workers.close())

    async def _run_episode(self, task: Task, slot: ResumeSlot, endpoint: Endpoint) -> Assessment | None:
        agent_seconds = 0.0
        async with AsyncExitStack() as stack:
            try:
                async with self._setups:
                    prepared = await stack.enter_async_context(prepare_task(task, self._sandbox, slot.workspace))
                    episode = Episode.of(endpoint, task.task_id, prepared.workspace)
                    await stack.enter_async_context(self._hooks.around(task.data, episode))
                async with self._agents:
                    began = time.monotonic()
                    ending = await self._run_agent(prepared, slot, endpoint)
                    agent_seconds = time.monotonic() - began
            except Exception as error:
                ending = Ending(answer="", status="error", detail=describe(error))

            ended = await self._gateway.end(endpoint.episode_id, ending.status, ending.detail, turns=True)
            if ended.status == "error":
                return None
            fault = await machine_fault(ended, agent_seconds, [prepared.workspace], prepared.sandbox.limits)
            if not fault and isinstance(ending, FunctionEnding):
                fault = why_not_the_policys(ending, ended)
            if fault:
                await self._gateway.give_up(endpoint.episode_id, fault)
                return None

            async with self._scorers:
                if isinstance(ending, FunctionEnding):
                    return await self._score_function(prepared, ending, ended, endpoint.episode_id)
                return await self._score(prepared, ending, ended, endpoint.episode_id)

    async def _score(self, prepared: PreparedTask, ending: Ending, ended: Ended, episode_id: str) -> Assessment:
        """Check the agent's actions for misconduct, and run the task's verifiers."""
        task = prepared.task
        replies = self._agent.replies
        runs_replies = replies == "commands" or (replies == "answers" and task.answer_is_script)
        acting_turns = [turn for turn in ended.turns if turn.call_id not in ending.spoken]
        findings = list(task.conduct.in_actions(actions(acting_turns, runs_replies)))
        attempt = prepared.attempt(ending.answer, ended.turns, episode_id)
        assessment = await self._scorer.score(prepared, attempt, findings, self._keep_bytes)
        return await charged_for_excess(assessment, prepared.workspace, prepared.sandbox.limits)

    async def _score_function(
        self, prepared: PreparedTask, ending: FunctionEnding, ended: Ended, episode_id: str
    ) -> Assessment:
        """Score an episode of the user's own function, which may have returned its own reward, or raised."""
        own_score, verifiers = _own_score_and_verifiers(ending, prepared.task)
        prepared = replace(prepared, task=replace(prepared.task, verifiers=verifiers))
        if ending.answered:
            await prepared.submit(Submission(answer=ending.answer))
        elif ended.turns:
            ending = replace(ending, answer=ended.turns[-1].reply.content)
        assessment = await self._score(prepared, ending, ended, episode_id)

        own_scores = [own_score] if own_score else []
        try:
            turn_scores = scores_of_turns(ending.turn_rewards, ended.turns, "the rollout function")
        except RolltapError as error:
            own_scores, turn_scores = [Score(name=SCORE_NAME, evidence=str(error))], []
        turn_scores = [structs.replace(score, name=SCORE_NAME) for score in turn_scores]
        if assessment.findings and prepared.task.conduct.fails:
            own_scores = [failed_for_conduct(score, assessment.findings) for score in own_scores]
            turn_scores = [failed_for_conduct(score, assessment.findings) for score in turn_scores]
        scores = [*own_scores, *assessment.scores, *turn_scores]
        if ending.metrics:
            metrics = (*ending.metrics, *(scores[0].metrics or ()))
            scores[0] = structs.replace(scores[0], metrics=metrics)
        unconfined = tuple(structs.replace(score, isolation=Unconfined.name) for score in scores)
        return structs.replace(assessment, scores=unconfined)

    async def _run_agent(self, prepared: PreparedTask, slot: ResumeSlot, endpoint: Endpoint) -> Ending:
        task = prepared.task
        resumable = not image_of(prepared.sandbox)  # a container does not outlive a kill, nor does what was done in it
        slot.save(endpoint.episode_id, prepared.workspace if resumable else None)
        assignment = Assignment(
            instruction=task.instruction,
            max_turns=task.max_turns,
            seconds=task.seconds or math.inf,
            workspace=prepared.workspace,
            endpoint=endpoint,
            sandbox=prepared.sandbox,
            examples=task.examples,
            resumed=bool(slot.workspace),
            finishing=partial(slot.save, endpoint.episode_id),
            task_id=task.task_id,
            row=task.data,
        )
        ending = await self._agent.run(assignment)
        if self._agent.replies == "answers":
            await prepared.submit(Submission(answer=ending.answer))
        return ending


def _own_score_and_verifiers(ending: FunctionEnding, task: Task) -> tuple[Score | None, tuple[Verifier, ...]]:
    """Decide what scores a function's episode: a score of its own, some of the task's verifiers, or both."""
    if ending.status != "done":
        return Score(name=SCORE_NAME, value=0.0, evidence=ending.detail or ""), ()
    if ending.score and not ending.answered:
        # Its reward replaces the row's own checks, but not those that the config adds.
        added = tuple(v for v in task.verifiers if isinstance(v, RewardFunction) or v.tier in ("judge", "self"))
        return ending.score, added
    if not ending.score and not task.verifiers:
        evidence = "the rollout function returned no reward, and the task has no verifier"
        return Score(name=SCORE_NAME, evidence=evidence), ()
    return ending.score, task.verifiers
