"""Estimate a checkpoint's pass@k or mean reward, and compare two checkpoints. Pure functions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from rolltap.core.figures import less
from rolltap.core.statistics import Interval, gain_interval, mean_interval, pass_at_k, rate_interval
from rolltap.traces.rewards import reward
from rolltap.traces.types import Trace

MEAN = "mean_reward"

Rewards = Mapping[str, Sequence[float]]  # by task, of its scored episodes. A task that has none is absent


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval | None
    tasks: int


def rewards_by_task(traces: Sequence[Trace]) -> Rewards:
    rewards: dict[str, list[float]] = {}
    for trace in traces:
        value = reward(trace)
        if value is not None:
            rewards.setdefault(trace.episode.task_id or "", []).append(value)
    return rewards


def estimates(rewards: Rewards) -> dict[str, Estimate]:
    """Estimate pass@k for each k if all rewards are 0 or 1, and otherwise the mean reward."""
    binary = _binary(rewards)
    interval = rate_interval if binary else mean_interval
    found = {}
    for name, by_task in _by_task(rewards, binary).items():
        values = list(by_task.values())
        found[name] = Estimate(fmean(values), interval(values), tasks=len(values))
    return found


def differences(ours: Rewards, theirs: Rewards) -> dict[str, Estimate]:
    """Estimate the gain in each figure, over the tasks that both checkpoints have a score for."""
    binary = _binary(ours) and _binary(theirs)
    interval = gain_interval if binary else mean_interval
    their_figures = _by_task(theirs, binary)
    found = {}
    for name, by_task in _by_task(ours, binary).items():
        gains = list(less(by_task, their_figures.get(name, {})).values())
        if gains:
            found[name] = Estimate(fmean(gains), interval(gains), tasks=len(gains))
    return found


def _binary(rewards: Rewards) -> bool:
    return all(value in (0, 1) for values in rewards.values() for value in values)


def _by_task(rewards: Rewards, binary: bool) -> dict[str, dict[str, float]]:
    """Compute each figure on each task. With fewer than k scored episodes, a task has no unbiased pass@k."""
    if not binary:
        return {MEAN: {task: fmean(values) for task, values in rewards.items()}}
    figures: dict[str, dict[str, float]] = {}
    for task, values in rewards.items():
        samples = len(values)
        passed = round(sum(values))
        for k in range(1, samples + 1):
            figures.setdefault(f"pass@{k}", {})[task] = pass_at_k(samples, passed, k)
    return figures


def estimate_lines(found: Mapping[str, Estimate], tasks: int, signed: bool = False) -> Iterator[str]:
    """Yield a line for each k that is a power of two, and for the last."""
    sign = "+" if signed else ""
    for k, (name, estimate) in enumerate(found.items(), 1):
        if k.bit_count() == 1 or k == len(found):
            form = sign + (".3f" if name == MEAN else ".1%")
            ends = [format(end, form) for end in estimate.interval or ()]
            interval = f"95% interval {' to '.join(ends)}" if ends else "no interval, since no two tasks differ"
            counted = f"{tasks} tasks"
            if estimate.tasks < tasks:
                counted = f"{estimate.tasks} of {counted}; the rest have too few scored episodes"
            yield f"  {name:<8} {format(estimate.value, form):>7}  ({interval}, over {counted})"
