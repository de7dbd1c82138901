"""Score traffic with the config's own verifiers and judge.

An episode that shows one of the config's training tasks gets that task's verifiers. Any other gets those that the
config adds to every task. Either way they see its conversation, and its last reply as the answer. An agent's files are
out of reach.
"""

import json
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from rolltap.core.errors import RolltapError, describe
from rolltap.core.terminal import say
from rolltap.harness.ranking import rank_group
from rolltap.harness.scoring import Scorer, each, prepare_task, scoring
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.identity import TaskIndex
from rolltap.harness.tasks.load import added_verifiers
from rolltap.orchestrator.collector import Collector
from rolltap.orchestrator.run import Run
from rolltap.traces.samples import turns
from rolltap.traces.types import Assessment, Trace
from rolltap.verifiers.base import Submission, Verifier
from rolltap.verifiers.conduct.rules import Conduct
from rolltap.verifiers.reward_function import RewardFunction


class Verifying:
    def __init__(self, run: Run, collector: Collector) -> None:
        config = run.config
        self._collector = collector
        self._sandbox = run.sandbox
        self._tasks = TaskIndex(run.tasks["train"])
        self._added = tuple(v for v in added_verifiers(config.tasks) if v.tier in config.train.tiers)
        self._conduct = Conduct(fails=config.tasks.findings == "fail")
        self._has_warned = False

    async def score(self, traces: Sequence[Trace]) -> None:
        """Record the scores of those episodes that some verifier can score."""
        gateway = self._collector.rollouts.gateway

        async def score_one(trace: Trace) -> None:
            task = self._task_of(trace)
            if not task.verifiers:
                return
            try:
                assessment = await _assessed(task, trace, scorer)
            except (RolltapError, OSError) as error:
                return self._warn(trace, describe(error))
            broken = [score for score in assessment.scores if score.value is None]
            if broken:  # stored, it would leave the episode unscored even when its own score arrives
                return self._warn(trace, f"{broken[0].name}: {broken[0].evidence}")
            await gateway.assess(trace.episode.episode_id, assessment)

        async with scoring(self._sandbox, gateway) as scorer:
            await each(score_one, traces, at_once=self._collector.config.concurrency)

    async def rank(self, groups: Sequence[Sequence[Trace]]) -> list[Trace]:
        """Have a ranking judge grade again, together, the episodes of each task that repeats.

        These grades are for the step alone. The stored ones stay, since live rewards must compare across groups.
        """

        async def rank_one(group: Sequence[Trace]) -> list[Trace]:
            assessments = await rank_group(self._task_of(group[0]), group) if len(group) > 1 else {}
            for episode_id, assessment in assessments.items():
                await self._collector.rollouts.gateway.assess(episode_id, Assessment(calls=assessment.calls))
            return [_regraded(trace, assessments.get(trace.episode.episode_id, Assessment())) for trace in group]

        return [trace for group in await each(rank_one, groups, at_once=len(groups)) for trace in group]

    def _task_of(self, trace: Trace) -> Task:
        with suppress(RolltapError):
            return self._tasks.task_of(trace)
        asked = [message.content for message in turns(trace.calls)[0].messages if message.role in ("system", "user")]
        return Task(
            task_id=trace.episode.task_id or trace.episode.episode_id,
            instruction="\n\n".join(asked),
            verifiers=self._added,
            conduct=self._conduct,
            data=json.loads(trace.episode.metadata),
        )

    def _warn(self, trace: Trace, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            say(
                f"warning: the verifiers cannot score episode {trace.episode.episode_id}: {cause[:400]}. Such episodes "
                "wait for the scores route. Set learn.verify=false if that is to score them all."
            )


def _regraded(trace: Trace, assessment: Assessment) -> Trace:
    grades = {score.key: score for score in assessment.scores if score.value is not None}
    return replace(trace, scores=tuple(grades.get(score.key, score) for score in trace.scores))


def _needs_files(verifier: Verifier) -> bool:
    can_do_without = isinstance(verifier, RewardFunction) or verifier.tier in ("judge", "self")
    return verifier.reads_workspace and not can_do_without


async def _assessed(task: Task, trace: Trace, scorer: Scorer) -> Assessment:
    conversation = turns(trace.calls)
    is_placed = task.answer_file or task.answer_is_script or task.answer_is_diff
    if any(map(_needs_files, task.verifiers)) and not (is_placed and len(conversation) == 1):
        raise RolltapError("its tests need the agent's files")
    answer = conversation[-1].reply.content
    async with prepare_task(task, scorer.sandbox) as prepared:
        actions = await prepared.submit(Submission(answer=answer))
        attempt = prepared.attempt(answer, conversation, trace.episode.episode_id)
        return await scorer.score(prepared, attempt, task.conduct.in_actions(actions))
