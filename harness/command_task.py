"""The task and the reward of a command that `rolltap run` records."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from msgspec import structs

from rolltap.core.errors import RolltapError, describe
from rolltap.core.plugins import load_plugin
from rolltap.harness.gateway_client import Ended
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.harness.tasks.sources import read_tasks
from rolltap.sandbox.backends.unconfined import Unconfined
from rolltap.sandbox.base import SandboxSettings
from rolltap.traces.types import MAX_SCORE, Assessment, Score, StoredAttempt, Tier
from rolltap.verifiers.answers.verifier import ExpectedAnswer
from rolltap.verifiers.base import Attempt, Verdict, Verifier, VerifierContext
from rolltap.verifiers.reward_function import RewardFunction

MAX_KEPT_ANSWER = 256 << 10  # characters

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class _GivenReward(Verifier):
    value: float
    name: str = "reward"
    tier: Tier = "tests"
    reads_answer: ClassVar[bool] = False

    async def verify(self, attempt: Attempt, context: VerifierContext) -> Verdict:
        return Verdict(Score(value=self.value, evidence="given with --reward"))


def load_task(task_id: str, file: Path | None, instruction: str | None, reward: str | None) -> Task:
    """Build the task that the flags describe. `reward` is a number, or names a function."""
    if not task_id.strip():
        raise RolltapError("--task: the id is empty")
    if file and instruction is not None:
        raise RolltapError("--instruction and --tasks both give the instruction. Give one of the two.")
    if file:
        task = _from_file(task_id, file)
    else:
        task = Task(task_id, instruction or "", data={"task_id": task_id, "instruction": instruction or ""})
    if reward is not None:
        task = replace(task, verifiers=(*task.verifiers, _reward(reward)))
    return task


def _from_file(task_id: str, file: Path) -> Task:
    tasks = {task.task_id: task for task in read_tasks(TaskSettings(source=str(file.absolute())), for_function=True)}
    if task_id not in tasks:
        raise RolltapError(f"--task: {file} has no task {task_id!r}. Its ids start {', '.join(list(tasks)[:5])}.")
    task = tasks[task_id]
    if task.files or task.environment or not all(isinstance(each, ExpectedAnswer) for each in task.verifiers):
        raise RolltapError(
            f"{task.place}: task {task_id!r} has files or tests, which need a workspace of their own. "
            "`rolltap run` works in the current folder: use `rolltap eval` or `rolltap train`."
        )
    return task


def _reward(reward: str) -> Verifier:
    if not _NUMBER.fullmatch(reward):
        return RewardFunction(load_plugin(reward, "--reward"))
    if abs(float(reward)) > MAX_SCORE:
        raise RolltapError(f"--reward: {reward} is not within ±{MAX_SCORE:g}")
    return _GivenReward(float(reward))


async def score(task: Task, episode_id: str, ended: Ended, output: str | None) -> Assessment:
    """Run the task's verifiers on what the command printed, which is None if none of them reads it.

    The current folder is the user's own, so no conduct is audited in it.
    """
    attempt = Attempt(
        task_id=task.task_id,
        instruction=task.instruction,
        data=task.data,
        answer=(output or "").strip(),
        workspace=Path.cwd(),
        turns=ended.turns,
        episode_id=episode_id,
    )
    scores = [await _score(verifier, attempt) for verifier in task.verifiers]
    keeps_answer = output is not None and len(attempt.answer) <= MAX_KEPT_ANSWER
    return Assessment(scores=tuple(scores), attempt=StoredAttempt(answer=attempt.answer) if keeps_answer else None)


async def _score(verifier: Verifier, attempt: Attempt) -> Score:
    context = VerifierContext(Unconfined(SandboxSettings()))  # none of these verifiers executes the answer
    try:
        found = (await verifier.verify(attempt, context)).score
    except Exception as error:  # a broken verifier is not a zero
        found = Score(evidence=describe(error))
    return structs.replace(found, name=verifier.name, tier=verifier.tier)
