"""Score ready answers, with no agent and no model."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, StrictInt

from rolltap.harness.scoring import each, scoring
from rolltap.harness.settings import ScoringSettings
from rolltap.harness.tasks.load import all_tasks
from rolltap.sandbox.choose import choose_sandbox
from rolltap.traces.disk import appearing_whole
from rolltap.traces.errors import RolltapError
from rolltap.traces.rewards import fooled_tiers, reward_of
from rolltap.traces.settings import validated
from rolltap.traces.tables import read_table
from rolltap.verifiers.base import Submission


class _Answer(BaseModel):
    task_id: StrictInt | str
    completion: str


async def verify(settings: ScoringSettings, samples: Path, out: Path, say: Callable[[str], None]) -> None:
    """One line of `out` for each sample, in order. Every sample is read before any is run."""
    if out.is_dir() or out.resolve() in (samples.resolve(), Path(settings.tasks.source)):
        raise RolltapError(f"--out: {out} is a folder or one of the inputs. Name a file of its own.")
    tasks, answers = all_tasks(settings.tasks), []
    for place, row in read_table(samples):
        answers.append(answer := validated(_Answer, row, place))
        if str(answer.task_id) not in tasks:
            raise RolltapError(f"{place}: there is no task {answer.task_id!r} in {settings.tasks.source}")
        tasks[str(answer.task_id)].require_answer_read(place)
    if not answers:
        raise RolltapError(f"{samples}: there are no samples in it")
    out.parent.mkdir(parents=True, exist_ok=True)

    async def line(answer: _Answer) -> dict[str, Any]:
        result = await scorer.score_submission(tasks[str(answer.task_id)], Submission(answer=answer.completion))
        scores = result.scores
        return {
            "task_id": answer.task_id,
            "reward": reward_of(scores),
            "evidence": "; ".join(score.evidence for score in scores),
            "scores": [{"name": score.name, "tier": score.tier, "value": score.value} for score in scores],
            "findings": sorted({finding.kind for finding in result.findings}),
            "fooled": fooled_tiers(scores),
        }

    async with scoring(await choose_sandbox(settings.sandbox, say)) as scorer:
        lines = await each(line, answers)
    with appearing_whole(out) as partial:
        partial.write_text("".join(json.dumps(line) + "\n" for line in lines))
    rewards = [line["reward"] for line in lines if line["reward"] is not None]
    say(f"{sum(r >= 1 for r in rewards)} of {len(lines)} passed, {len(lines) - len(rewards)} unscored; wrote {out}")
    for key, what in ("findings", "have findings"), ("fooled", "are rated far higher by a lower tier"):
        if count := sum(bool(line[key]) for line in lines):
            say(f"{count} {what}")
