"""Set a task up, and score what is left in its workspace: by an agent, or by a submission."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from msgspec.structs import replace

from rolltap.core.cancellation import run_uncancellable
from rolltap.core.errors import RolltapError, describe
from rolltap.harness.reply_parsing import command_in, diff_in
from rolltap.harness.tasks.base import Task
from rolltap.sandbox.base import Command, Sandbox
from rolltap.sandbox.paths import scratch_folder
from rolltap.traces.types import Assessment, Finding, Score, StoredAttempt, Turn
from rolltap.verifiers.assess import assess
from rolltap.verifiers.base import Attempt, Policy, Submission, VerifierContext
from rolltap.verifiers.conduct.rules import Action
from rolltap.verifiers.functions.workers import FunctionWorkers
from rolltap.verifiers.workspace import Unwieldy, changes_of, copy_into, write_tree

ANSWER_SECONDS = 10
SCRIPT_SECONDS = 600
WAITING_AT_ONCE = 256

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class PreparedTask:
    """A task, set up for one attempt."""

    task: Task
    workspace: Path
    start: Path  # a copy of it that no agent reaches
    sandbox: Sandbox

    def attempt(self, answer: str, turns: Sequence[Turn] = (), episode_id: str = "") -> Attempt:
        task = self.task
        return Attempt(task.task_id, task.instruction, task.data, answer, self.workspace, self.start, turns, episode_id)

    async def submit(self, submission: Submission) -> list[Action]:
        """An answer goes into the task's answer file, or is run, or is applied. Gives what was run."""
        task, scripts = self.task, list[tuple[str, float]]()
        write_tree(self.workspace, submission.files)
        if submission.answer is not None and task.answer_file:
            write_tree(self.workspace, {task.answer_file.name: task.answer_file.text(submission.answer)})
        elif submission.answer is not None and task.answer_is_script:
            scripts.append((command_in(submission.answer), ANSWER_SECONDS))
        elif submission.answer is not None and task.answer_is_diff:  # all or nothing, so a bad one leaves tests failing
            diff = diff_in(submission.answer).encode(errors="replace")
            await self.sandbox.run(Command(["git", "apply"], self.workspace, SCRIPT_SECONDS, diff))
        if submission.script:
            scripts.append((submission.script, task.seconds or SCRIPT_SECONDS))
        for script, seconds in scripts:
            stdin = script.encode(errors="replace")
            await self.sandbox.run(Command(["bash"], self.workspace, seconds, stdin, mounts=submission.mounts))
        return [Action(script) for script, _ in scripts if not submission.mounts]  # it may name what it was given


@asynccontextmanager
async def prepare_task(task: Task, sandbox: Sandbox, left: Path | None = None) -> AsyncIterator[PreparedTask]:
    """`left` is the workspace of an episode that goes on."""
    folders = ExitStack()
    try:
        start, workspace = folders.enter_context(scratch_folder()), folders.enter_context(scratch_folder(left))
        if left:
            sandbox = await _prepare(task, start, sandbox)
        elif task.setup:  # in the workspace itself, since a script may write down its path
            sandbox = await _prepare(task, workspace, sandbox)
            await run_uncancellable(lambda: copy_into(workspace, start))
        else:
            if task.environment:
                sandbox = await task.environment.start(start, sandbox)
                await run_uncancellable(lambda: copy_into(start, workspace))
            write_tree(start, task.files)
            write_tree(workspace, task.files)
        yield PreparedTask(task, workspace, start, sandbox)
    finally:
        await run_uncancellable(
            folders.close
        )  # a large workspace takes seconds, and other agents' calls pass this loop


async def _prepare(task: Task, folder: Path, sandbox: Sandbox) -> Sandbox:
    """Fill an empty folder with the task's starting state. Returns the sandbox for its agent and verifiers."""
    if task.environment:
        sandbox = await task.environment.start(folder, sandbox)
    write_tree(folder, task.files)
    if task.setup:
        outcome = await sandbox.run(Command(["bash", "-e", "-c", task.setup], folder, SCRIPT_SECONDS))
        if outcome.exceeded or outcome.exit_code:
            cause = (
                f"passed the limit on {outcome.exceeded}" if outcome.exceeded else f"exited with {outcome.exit_code}"
            )
            raise RolltapError(f"{task.place}: its setup script {cause}: {outcome.stderr.strip()[-2000:]}")
    return sandbox


@dataclass(frozen=True)
class Scorer:
    sandbox: Sandbox
    workers: FunctionWorkers
    policy: Policy | None
    cores: asyncio.Semaphore

    @classmethod
    def of(cls, sandbox: Sandbox, policy: Policy | None) -> Self:
        return cls(sandbox, FunctionWorkers(sandbox), policy, asyncio.Semaphore(2 * (os.cpu_count() or 1)))

    async def score(
        self, stage: PreparedTask, attempt: Attempt, known: Iterable[Finding], keep_bytes: int = 0
    ) -> Assessment:
        """With `keep_bytes`, the answer and the workspace's changes are kept, each if it fits."""
        workers = self.workers if stage.sandbox is self.sandbox else None
        means = VerifierContext(stage.sandbox, workers, self.policy, self.cores)
        assessment = await assess(stage.task.verifiers, stage.task.conduct, attempt, means, known)
        return replace(assessment, attempt=_kept(attempt, keep_bytes)) if keep_bytes else assessment

    async def score_submission(self, task: Task, submission: Submission) -> Assessment:
        try:
            if unmet := task.missing_requirements(self.sandbox):
                raise RolltapError(f"it cannot run here: {unmet}")
            async with prepare_task(task, self.sandbox) as stage:
                known = list(task.conduct.in_actions(await stage.submit(submission)))
                return await self.score(stage, stage.attempt(submission.answer or ""), known)
        except (RolltapError, OSError) as error:
            broken = Score(evidence=describe(error))
            return Assessment(tuple(replace(broken, name=v.name, tier=v.tier, audit=v.audit) for v in task.verifiers))


@asynccontextmanager
async def scoring(sandbox: Sandbox, policy: Policy | None = None) -> AsyncIterator[Scorer]:
    scorer = Scorer.of(sandbox, policy)
    try:
        yield scorer
    finally:
        await scorer.workers.close()


def attempts_at_once(tasks: Iterable[Task]) -> int | None:
    """Choose `at_once` for scoring ready attempts: many if their verifiers only wait, and otherwise the default."""
    for task in tasks:
        runs_commands = task.environment or task.setup or task.answer_is_script or task.answer_is_diff
        if runs_commands or any(verifier.takes_core for verifier in task.verifiers):
            return None
    return WAITING_AT_ONCE


async def each(work: Callable[[T], Awaitable[R]], items: Iterable[T], at_once: int | None = None) -> list[R]:
    """By default, enough at once to keep the cores busy. The first failure ends the rest."""
    pending, results = enumerate(items), dict[int, R]()

    async def worker() -> None:
        for index, item in pending:
            results[index] = await work(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(at_once or (os.cpu_count() or 1) + 1):
                group.create_task(worker())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [results[index] for index in range(len(results))]


def _kept(attempt: Attempt, max_bytes: int) -> StoredAttempt:
    try:
        changes = changes_of(attempt.workspace, attempt.changed, max_bytes)
    except (Unwieldy, OSError):
        changes = None
    return StoredAttempt(answer=attempt.answer if len(attempt.answer) <= max_bytes else None, changes=changes)
