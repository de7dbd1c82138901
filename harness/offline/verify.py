"""Score ready answers, with no agent and no model."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, StrictInt

from rolltap.core.disk import atomic_write
from rolltap.core.errors import RolltapError
from rolltap.core.progress import progress
from rolltap.core.settings import validated
from rolltap.core.tables import read_table
from rolltap.harness.offline.settings import ScoringSettings
from rolltap.harness.scoring import attempts_at_once, each, scoring
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.identity import TaskIndex
from rolltap.harness.tasks.load import all_tasks
from rolltap.harness.tasks.readers.cells import NumberColumn, refuse_error
from rolltap.harness.tasks.readers.names import column_named
from rolltap.sandbox.choose import choose_sandbox
from rolltap.traces.rewards import fooled_tiers, reward_of
from rolltap.verifiers.base import Submission


class Sample(BaseModel):
    task_id: StrictInt | str
    completion: str = Field(coerce_numbers_to_str=True)
    instruction: Any = None  # tells its task where ids are only row numbers


def _task_of(answer: Sample, place: str, tasks: TaskIndex, origin: str) -> Task:
    """Find a sample's task by its id. Where that is a row's number, the sample's own instruction comes first."""
    task = tasks.with_id(str(answer.task_id)) or tasks.with_id(str(answer.task_id).strip())
    if isinstance(answer.instruction, str) and (not task or task.numbered):
        same = tasks.with_instruction(answer.instruction)
        if task and any(other is task for other in same):
            return task
        if len(same) != 1:
            raise RolltapError(f"{place}: {len(same)} tasks in {origin} have its instruction, and its id names none")
        return same[0]
    if not task:
        raise RolltapError(f"{place}: there is no task {answer.task_id!r} in {origin}")
    return task


def read_samples(path: Path, settings: ScoringSettings) -> list[tuple[Sample, Task]]:
    """Read a file of samples, each with its task."""
    tasks = TaskIndex(all_tasks(settings.tasks, for_function=settings.for_function).values())
    origin = "tasks.sets, where an id is written SET/ID" if settings.tasks.sets else settings.tasks.source
    table = read_table(path)
    samples: list[tuple[Sample, Task]] = []
    for place, record in table.records:
        cells = dict.fromkeys(table.columns, "") | record  # an empty cell is an empty completion
        columns = {field: column_named(field, cells) for field in Sample.model_fields}
        values = {field: cells[column] for field, column in columns.items() if column}
        if values.get("instruction") == "":
            del values["instruction"]
        sample = validated(Sample, values, place)
        if table.separator:
            refuse_error(sample.completion, f"{place}: completion")
        task = _task_of(sample, place, tasks, origin)
        task.require_answer_read(place)
        samples.append((sample, task))
    if not samples:
        raise RolltapError(f"{path}: there are no samples in it")

    if table.separator == ";":  # the spreadsheet has given a decimal comma to each completion that is a number
        numbers = NumberColumn((sample.completion for sample, _ in samples), table.separator)
        for (place, _), (sample, task) in zip(table.records, samples, strict=True):
            expected = task.data.get("expected_answer")
            if expected is not None and sample.completion.strip() != expected:
                sample.completion = numbers.read(sample.completion, f"{place}: completion")
    return samples


async def verify(settings: ScoringSettings, samples: Path, out: Path, say: Callable[[str], None]) -> None:
    """Score each sample, and write a line of `out` for it, in order. Every sample is read before any is run."""
    inputs = [path.resolve() for path in (samples, *settings.tasks.private_paths)]
    if out.is_dir() or out.resolve() in inputs:
        raise RolltapError(f"--out: {out} is a folder or one of the inputs. Name a file of its own.")
    answers = read_samples(samples, settings)
    out.parent.mkdir(parents=True, exist_ok=True)

    async def score_sample(sample: tuple[Sample, Task]) -> dict[str, Any]:
        answer, task = sample
        result = await scorer.score_submission(task, Submission(answer=answer.completion))
        tracker.advance()
        scores = result.scores
        return {
            "task_id": answer.task_id,
            "reward": reward_of(scores),
            "evidence": "; ".join(score.evidence for score in scores),
            "scores": [{"name": score.name, "tier": score.tier, "value": score.value} for score in scores],
            "findings": sorted({finding.kind for finding in result.findings}),
            "fooled": fooled_tiers(scores),
        }

    sandbox = await choose_sandbox(settings.sandbox, say)
    async with scoring(sandbox) as scorer:
        with progress("samples", len(answers)) as tracker:
            lines = await each(score_sample, answers, at_once=attempts_at_once(task for _, task in answers))
    with atomic_write(out) as partial:
        partial.write_text("".join(json.dumps(line) + "\n" for line in lines))

    rewards = [line["reward"] for line in lines if line["reward"] is not None]
    passed = sum(reward >= 1 for reward in rewards)
    say(f"{passed} of {len(lines)} passed, {len(lines) - len(rewards)} unscored; wrote {out}")
    for key, what in ("findings", "have findings"), ("fooled", "are rated far higher by a lower tier"):
        count = sum(bool(line[key]) for line in lines)
        if count:
            say(f"{count} {what}")
    by_number = sum(task.numbered and not isinstance(answer.instruction, str) for answer, task in answers)
    if by_number:
        say(f"{by_number} were matched by row number. If rows may have moved, give each sample its `instruction`.")
