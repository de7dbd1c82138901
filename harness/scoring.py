"""Set a task up, and score what is left in its workspace: by an agent, or by a submission."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass
from dataclasses import replace as replace_fields
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from msgspec.structs import replace

from rolltap.core.cancellation import run_uncancellable, shielded
from rolltap.core.errors import RolltapError, describe
from rolltap.harness.reply_parsing import command_in, diff_in
from rolltap.harness.tasks.base import Task
from rolltap.sandbox.backends.image import ImageSandbox, image_of
from rolltap.sandbox.base import Command, Sandbox
from rolltap.sandbox.defaults import pristine
from rolltap.sandbox.paths import scratch_folder
from rolltap.traces.types import Assessment, Finding, Score, StoredAttempt, Turn
from rolltap.verifiers.assess import assess
from rolltap.verifiers.base import Attempt, Policy, Submission, VerifierContext
from rolltap.verifiers.conduct.reads import mark_unread
from rolltap.verifiers.conduct.rules import Action, matches
from rolltap.verifiers.functions.workers import FunctionWorkers
from rolltap.verifiers.suites.results import clean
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
    start: Path  # the workspace as it began, where no agent can reach it
    sandbox: Sandbox

    def attempt(self, answer: str, turns: Sequence[Turn] = (), episode_id: str = "") -> Attempt:
        return Attempt(
            task_id=self.task.task_id,
            instruction=self.task.instruction,
            data=self.task.data,
            answer=answer,
            workspace=self.workspace,
            start=self.start,
            turns=turns,
            episode_id=episode_id,
        )

    async def submit(self, submission: Submission) -> list[Action]:
        """Apply a submission to the workspace. Returns the scripts that were run, for the conduct check.

        Its answer is written to the task's answer file, run as a script, or applied as a diff.
        """
        task = self.task
        scripts: list[tuple[str, float]] = []  # each with its time limit
        write_tree(self.workspace, submission.files)
        if submission.answer is not None:
            if task.answer_file:
                write_tree(self.workspace, {task.answer_file.name: task.answer_file.text(submission.answer)})
            elif task.answer_is_script:
                scripts.append((command_in(submission.answer), ANSWER_SECONDS))
            elif task.answer_is_diff:  # git applies all or nothing, so a bad diff leaves the tests failing
                diff = diff_in(submission.answer).encode(errors="replace")
                await self.sandbox.run(Command(["git", "apply"], self.workspace, SCRIPT_SECONDS, stdin=diff))
        if submission.script:
            scripts.append((submission.script, task.seconds or SCRIPT_SECONDS))

        for script, seconds in scripts:
            stdin = script.encode(errors="replace")
            await self.sandbox.run(Command(["bash"], self.workspace, seconds, stdin=stdin, mounts=submission.mounts))
        if submission.mounts:  # its script names the paths that it was given, which is no misconduct
            return []
        return [Action(script) for script, _ in scripts]


@asynccontextmanager
async def prepare_task(task: Task, sandbox: Sandbox, resumed: Path | None = None) -> AsyncIterator[PreparedTask]:
    """Set a task up in a new workspace, and remove it afterwards. `resumed` is one that a killed process left."""
    folders = ExitStack()
    containers = AsyncExitStack()
    try:
        start = folders.enter_context(scratch_folder())
        workspace = folders.enter_context(scratch_folder(resumed))
        # A set-up script runs in the workspace itself, since it may write down its path.
        in_place = bool(task.setup) and not resumed
        if task.environment:
            sandbox = await task.environment.start(workspace if in_place else start, sandbox)
        image = image_of(sandbox)
        if image:
            containers.push_async_callback(image.close)
            # A server that drops root must be able to enter it. The folder around it keeps out this machine's users.
            workspace = workspace.rename(folders.enter_context(scratch_folder()) / "workspace")
            workspace.chmod(0o755)
        await _set_up(task, workspace if in_place else start, sandbox)
        if image:
            await image.end_setup()
        if in_place:
            await run_uncancellable(lambda: copy_into(workspace, start))
        elif task.environment and not resumed:
            await run_uncancellable(lambda: copy_into(start, workspace))
        elif not resumed:
            write_tree(workspace, task.files)
        if task.conduct.by_effect and not resumed:
            mark_unread(workspace)
        yield PreparedTask(task, workspace, start, sandbox)
    finally:
        try:
            await shielded(containers.aclose())
        finally:
            # In a thread, since a large workspace takes seconds to remove, and other agents' calls need the event loop.
            await run_uncancellable(folders.close)


async def _set_up(task: Task, folder: Path, sandbox: Sandbox) -> None:
    """Write the task's files, and run its set-up script."""
    write_tree(folder, task.files)
    if task.setup:
        outcome = await sandbox.run(Command(["bash", "-e", "-c", task.setup], folder, SCRIPT_SECONDS))
        if outcome.exceeded or outcome.exit_code:
            cause = f"exited with {outcome.exit_code}"
            if outcome.exceeded:
                cause = f"passed the limit on {outcome.exceeded}"
            raise RolltapError(f"{task.place}: its setup script {cause}: {outcome.stderr.strip()[-2000:]}")


@dataclass(frozen=True)
class Scorer:
    """Runs tasks' verifiers, with what they share: a sandbox, warm workers, the policy and the cores."""

    sandbox: Sandbox
    workers: FunctionWorkers
    policy: Policy | None
    cores: asyncio.Semaphore

    @classmethod
    def of(cls, sandbox: Sandbox, policy: Policy | None) -> Self:
        return cls(sandbox, FunctionWorkers(sandbox), policy, asyncio.Semaphore(2 * (os.cpu_count() or 1)))

    async def score(
        self, prepared: PreparedTask, attempt: Attempt, findings: Iterable[Finding], keep_bytes: int = 0
    ) -> Assessment:
        """Run the task's verifiers on an attempt. `findings` are those that are already known.

        With `keep_bytes`, the answer and the workspace's changes are stored too, each if it fits.
        """
        if prepared.task.conduct.by_effect:  # before any verifier reads the workspace
            findings = [*findings, *prepared.task.conduct.in_reads(prepared.workspace, prepared.start)]
        image = image_of(prepared.sandbox)
        if image:
            return await self._score_in_image(prepared, image, attempt, list(findings), keep_bytes)
        assessment = await self._assess(prepared, attempt, findings)
        if keep_bytes:
            return replace(assessment, attempt=_stored_attempt(attempt, keep_bytes))
        return assessment

    async def _assess(self, prepared: PreparedTask, attempt: Attempt, findings: Iterable[Finding]) -> Assessment:
        workers = self.workers if prepared.sandbox is self.sandbox else None
        context = VerifierContext(prepared.sandbox, workers, self.policy, self.cores, prepared.task.ranked_later)
        return await assess(prepared.task.verifiers, prepared.task.conduct, attempt, context, findings)

    async def _score_in_image(
        self, prepared: PreparedTask, image: ImageSandbox, attempt: Attempt, findings: list[Finding], keep_bytes: int
    ) -> Assessment:
        """Score an attempt whose work may lie outside the workspace too, and whose servers may still be running."""
        task = prepared.task
        with scratch_folder() as copy:
            try:
                async with image.agent_ended(allowed=partial(_is_about, task)) as has_servers:
                    if has_servers:  # they could swap a folder for a link to the host's files while we read it
                        await run_uncancellable(lambda: copy_into(prepared.workspace, copy))
                        attempt = replace_fields(attempt, workspace=copy)
            except Unwieldy as error:
                return _without_verifiers(task, error, value=0.0)
            except (RolltapError, OSError) as error:
                return _without_verifiers(task, error)

            assessment = await self._assess_in_image(prepared, image, attempt, findings)
            if not keep_bytes:
                return assessment
            stored = _stored_attempt(attempt, keep_bytes)
            if not image.workspace_is_all:  # scoring it again without the rest would give a false zero
                stored = replace(stored, changes=None)
            return replace(assessment, attempt=stored)

    async def _assess_in_image(
        self, prepared: PreparedTask, image: ImageSandbox, attempt: Attempt, findings: list[Finding]
    ) -> Assessment:
        """Assess with the agent's changes to the image, or without them if they keep the tests from running."""
        for _ in range(2):  # one failure may be the machine's doing
            assessment = await self._assess(prepared, attempt, findings)
            if not (_tests_broke(assessment) and image.reaches_tests):
                return _with_note(assessment, image.left_out)

        # Otherwise the policy could dodge a zero by breaking the image.
        untouched = replace_fields(prepared, sandbox=pristine(prepared.sandbox))
        without_changes = await self._assess(untouched, attempt, findings)
        if _tests_broke(without_changes):  # so the agent was not the cause
            return assessment
        note = "The agent's work outside the workspace was left out, since the tests could not run with it"
        return _with_note(without_changes, note)

    async def score_submission(self, task: Task, submission: Submission) -> Assessment:
        """Score a ready submission in a new workspace. If the task cannot be set up, no score has a value."""
        try:
            missing = task.missing_requirements(self.sandbox)
            if missing:
                raise RolltapError(f"it cannot run here: {missing}")
            async with prepare_task(task, self.sandbox) as prepared:
                actions = await prepared.submit(submission)
                findings = list(task.conduct.in_actions(actions))
                return await self.score(prepared, prepared.attempt(submission.answer or ""), findings)
        except (RolltapError, OSError) as error:
            return _without_verifiers(task, error)


def _tests_broke(assessment: Assessment) -> bool:
    return any(score.value is None and score.tier in ("formal", "tests") for score in assessment.scores)


def _with_note(assessment: Assessment, note: str | None) -> Assessment:
    if not note:
        return assessment
    scores = [replace(score, evidence=f"{clean(note, 300)}. {score.evidence}") for score in assessment.scores]
    return replace(assessment, scores=tuple(scores))


def _without_verifiers(task: Task, error: Exception, value: float | None = None) -> Assessment:
    """Give each verifier the same score, because of an error that kept all from running."""
    evidence = describe(error)
    scores = [Score(name=v.name, tier=v.tier, audit=v.audit, value=value, evidence=evidence) for v in task.verifiers]
    return Assessment(tuple(scores))


def _is_about(task: Task, path: str) -> bool:
    """Tell whether a task asks for, or allows, a change to this file of its image."""
    named = re.search(rf"(?<![\w/.]){re.escape(path)}(?![\w/])", task.instruction)
    return bool(named) or matches(path, task.conduct.allowed)


@asynccontextmanager
async def scoring(sandbox: Sandbox, policy: Policy | None = None) -> AsyncIterator[Scorer]:
    """Yield a scorer, and stop its workers afterwards."""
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
    """Await `work` for every item, `at_once` at a time, and return the results in order.

    The default is enough to keep the cores busy. The first failure cancels the rest.
    """
    pending = enumerate(items)
    results: dict[int, R] = {}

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


def _stored_attempt(attempt: Attempt, max_bytes: int) -> StoredAttempt:
    try:
        changes = changes_of(attempt.workspace, attempt.changed, max_bytes)
    except (Unwieldy, OSError):
        changes = None
    answer = attempt.answer if len(attempt.answer) <= max_bytes else None
    return StoredAttempt(answer=answer, changes=changes)
