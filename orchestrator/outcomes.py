"""An episode's outcome, as the experiments count it. Pure functions."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from rolltap.traces.rewards import reward, true_success
from rolltap.traces.types import Trace


def outcome(trace: Trace) -> float | None:
    """By its audit, where its task has one."""
    return true_success(trace) if any(score.audit for score in trace.scores) else reward(trace)


def by_task(traces: Sequence[Trace], unscored: float | None = None) -> dict[str, float]:
    """Each task's mean. `unscored` stands for a verifier's fault. An episode lost to the infrastructure is left out."""
    values = defaultdict[str, list[float]](list)
    for trace in traces:
        value = unscored if (found := outcome(trace)) is None and trace.episode.status != "error" else found
        if value is not None:
            values[trace.episode.task_id or ""].append(value)
    return {task: fmean(own) for task, own in values.items()}
