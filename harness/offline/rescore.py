"""Score stored episodes again, from what was kept of their answers and workspaces."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path

from rolltap.core.errors import RolltapError, describe
from rolltap.core.progress import progress
from rolltap.harness.agents.function import SCORE_NAME
from rolltap.harness.offline.settings import ScoringSettings
from rolltap.harness.scoring import Scorer, attempts_at_once, each, prepare_task, scoring
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.identity import TaskIndex
from rolltap.harness.tasks.load import all_tasks
from rolltap.sandbox.choose import choose_sandbox
from rolltap.traces.rewards import reward, reward_of
from rolltap.traces.samples import turns
from rolltap.traces.store.reader import EPISODES_AT_ONCE, TraceReader, trace_folder
from rolltap.traces.store.writer import TraceWriter
from rolltap.traces.types import Assessment, Trace
from rolltap.verifiers.base import Verifier
from rolltap.verifiers.graders.ranking import RankingJudge
from rolltap.verifiers.reward_function import RewardFunction
from rolltap.verifiers.workspace import apply_changes


def _verifiers(task: Task, trace: Trace) -> tuple[Verifier, ...]:
    """Choose the verifiers to run again. The self tier needs the weights that ran the episode, so its score stays.

    So does a ranking judge's: a grade given alone cannot stand among those of a group that was ranked together.
    Where the user's function returned a reward in place of the row's own checks, it still stands for them.
    """
    scored_by = {score.name for score in trace.scores}
    verifiers = [verifier for verifier in task.verifiers if verifier.tier != "self"]
    if any(score.name == RankingJudge.name and score.value is not None for score in trace.scores):
        verifiers = [verifier for verifier in verifiers if not isinstance(verifier, RankingJudge)]
    if SCORE_NAME not in scored_by:
        return tuple(verifiers)
    if trace.episode.status != "done":
        return ()
    return tuple(
        verifier
        for verifier in verifiers
        if verifier.name in scored_by or isinstance(verifier, RewardFunction) or verifier.tier == "judge"
    )


async def _assessed(scorer: Scorer, tasks: TaskIndex, trace: Trace, by_id: bool) -> Assessment:
    """Score an episode again, or raise with the cause."""
    kept = trace.attempt
    if trace.episode.status in ("open", "error"):
        raise RolltapError("still open, or lost to a fault")
    task = tasks.with_id(trace.episode.task_id or "") if by_id else tasks.task_of(trace)
    if not task:
        raise RolltapError("its task is not among these")
    if not kept or kept.answer is None:
        raise RolltapError("its answer was not kept")
    missing = task.missing_requirements(scorer.sandbox)
    if missing:
        raise RolltapError(missing)
    verifiers = _verifiers(task, trace)
    if not verifiers:
        raise RolltapError("only the agent's function or its model can score it, or a judge with its whole group")
    if kept.changes is None and any(verifier.reads_workspace for verifier in verifiers):
        raise RolltapError("its workspace was not kept: see rollout.keep_kb. Nor is work elsewhere in an image")
    async with prepare_task(replace(task, verifiers=verifiers), scorer.sandbox) as prepared:
        apply_changes(prepared.workspace, kept.changes or ())
        attempt = prepared.attempt(kept.answer, turns(trace.calls), trace.episode.episode_id)
        findings = [finding for finding in trace.findings if kept.changes is None or finding.source == "actions"]
        assessment = await scorer.score(prepared, attempt, findings)
    for score in assessment.scores:
        if score.value is None:  # the earlier score is worth more than none
            raise RolltapError(f"{score.name} failed: {score.evidence[:200]}")
    return assessment


def _move(before: float | None, after: float | None) -> str:
    if before == after:
        return "stayed"
    if before is None or after is None:
        return "are new"
    return "fell" if after < before else "rose"


async def rescore(settings: ScoringSettings, folder: Path, say: Callable[[str], None], by_id: bool = False) -> bool:
    """Score a folder's episodes again. Returns whether any was scored.

    A new score replaces an earlier one of its name and tier. A task is found by its content, unless `by_id`.
    """
    folder = trace_folder(folder)
    listed = all_tasks(settings.tasks, for_function=settings.for_function).values()
    tasks = TaskIndex(listed)
    at_once = attempts_at_once(listed)
    reader = TraceReader(folder)
    traces = iter(reader)
    skipped: dict[str, list[str]] = {}
    moved: Counter[str] = Counter()

    async def rescore_episode(trace: Trace) -> None:
        try:
            assessment = await _assessed(scorer, tasks, trace, by_id)
        except (RolltapError, OSError) as error:
            skipped.setdefault(describe(error), []).append(trace.episode.episode_id)
            return
        finally:
            tracker.advance()
        rows = assessment.rows(trace.episode.episode_id)
        if rows:
            await writer.append(rows)
        scores = {score.key: score for score in (*trace.scores, *assessment.scores)}
        moved[_move(reward(trace), reward_of([*scores.values()]))] += 1

    sandbox = await choose_sandbox(settings.sandbox, say)
    async with scoring(sandbox) as scorer:
        writer = TraceWriter(folder)
        try:
            with progress("episodes", len(reader.episode_ids())) as tracker:
                while batch := await asyncio.to_thread(list, islice(traces, EPISODES_AT_ONCE)):
                    await each(rescore_episode, batch, at_once)
        finally:
            await writer.close()
    for cause, ids in skipped.items():
        say(f"left as they were: {len(ids)}, such as {ids[0]}: {cause}")
    counts = ", ".join(f"{count} {what}" for what, count in sorted(moved.items()))
    say(f"scored {moved.total()} episodes again" + (f". Rewards: {counts}" if moved else ""))
    return bool(moved)
