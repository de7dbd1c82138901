"""An episode's outcome, as the experiments count it. Pure functions."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from rolltap.traces.rewards import reward, true_success
from rolltap.traces.types import Trace


def outcome(trace: Trace) -> float | None:
    """Return an episode's true success by its audit, where its task has one, and otherwise its reward."""
    return true_success(trace) if any(score.audit for score in trace.scores) else reward(trace)


def by_task(traces: Sequence[Trace], unscored: float | None = None) -> dict[str, float]:
    """Average the outcomes of each task.

    `unscored` stands in where a verifier failed. An episode that the infrastructure lost is left out.
    """
    values = defaultdict[str, list[float]](list)
    for trace in traces:
        value = outcome(trace)
        if value is None and trace.episode.status != "error":
            value = unscored
        if value is not None:
            values[trace.episode.task_id or ""].append(value)
    return {task: fmean(outcomes) for task, outcomes in values.items()}
