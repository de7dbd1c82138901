"""Have a task's ranking judge grade a group of its episodes, once all of them have ended."""

from collections.abc import Sequence

from rolltap.harness.tasks.base import Task
from rolltap.traces.types import Assessment, Trace
from rolltap.verifiers.graders.ranking import RankingJudge


def ranking_judge(task: Task) -> RankingJudge | None:
    return next((verifier for verifier in task.verifiers if isinstance(verifier, RankingJudge)), None)


async def rank_group(task: Task, group: Sequence[Trace]) -> dict[str, Assessment]:
    """Give the grades by episode id. One that crashed unjudged, or was failed for its conduct, takes no part."""
    judge = ranking_judge(task)
    if not judge:
        return {}

    def takes_part(trace: Trace) -> bool:
        is_judged = any(score.key == (judge.tier, judge.name, None) for score in trace.scores)
        is_failed = bool(trace.findings) and task.conduct.fails
        return is_judged and not is_failed and trace.episode.status != "error"

    ranked = list(filter(takes_part, group))
    assessments = await judge.rank(task.instruction, task.data, ranked) if ranked else []
    return {trace.episode.episode_id: assessment for trace, assessment in zip(ranked, assessments, strict=True)}
