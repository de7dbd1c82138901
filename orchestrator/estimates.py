"""What the rewards of each task say of one checkpoint, and of two. Pure functions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from rolltap.core.statistics import Interval, gain_interval, mean_interval, pass_at_k, rate_interval
from rolltap.traces.rewards import reward
from rolltap.traces.types import Trace

MEAN = "mean_reward"
_NAMED = 10  # tasks in a printed list

Rewards = Mapping[str, Sequence[float]]  # by task, of its scored episodes. A task that has none is absent


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval | None
    tasks: int


@dataclass(frozen=True)
class Comparison:
    """Of the tasks that both checkpoints have a score for. A task is won by the higher mean reward."""

    differences: dict[str, Estimate]
    won: list[str]
    lost: list[str]
    tied: int


def rewards_by_task(traces: Sequence[Trace]) -> Rewards:
    rewards: dict[str, list[float]] = {}
    for trace in traces:
        if (value := reward(trace)) is not None:
            rewards.setdefault(trace.episode.task_id or "", []).append(value)
    return rewards


def estimates(rewards: Rewards) -> dict[str, Estimate]:
    interval = rate_interval if (binary := _binary(rewards)) else mean_interval
    columns = {name: list(values.values()) for name, values in _by_task(rewards, binary).items()}
    return {name: Estimate(fmean(values), interval(values), len(values)) for name, values in columns.items()}


def compare(ours: Rewards, theirs: Rewards) -> Comparison:
    interval = gain_interval if (binary := _binary(ours) and _binary(theirs)) else mean_interval
    differences, others = {}, _by_task(theirs, binary)
    for name, own in _by_task(ours, binary).items():
        other = others.get(name, {})
        if gains := [value - other[task] for task, value in own.items() if task in other]:
            differences[name] = Estimate(fmean(gains), interval(gains), len(gains))
    means = {task: (fmean(ours[task]), fmean(theirs[task])) for task in ours if task in theirs}
    ahead = {task: mine > rival for task, (mine, rival) in means.items() if not math.isclose(mine, rival)}
    won, lost = ([task for task in ahead if ahead[task] == side] for side in (True, False))
    return Comparison(differences, won, lost, len(means) - len(ahead))


def _binary(rewards: Rewards) -> bool:
    return all(value in (0, 1) for values in rewards.values() for value in values)


def _by_task(rewards: Rewards, binary: bool) -> dict[str, dict[str, float]]:
    """Each figure's value on each task. With fewer than k scored episodes, a task has no unbiased pass@k."""
    if not binary:
        return {MEAN: {task: fmean(values) for task, values in rewards.items()}}
    counts = {task: (len(values), round(sum(values))) for task, values in rewards.items()}
    return {
        f"pass@{k}": {task: pass_at_k(n, passed, k) for task, (n, passed) in counts.items() if n >= k}
        for k in range(1, max(map(len, rewards.values()), default=0) + 1)
    }


def estimate_lines(found: Mapping[str, Estimate], tasks: int, signed: bool = False) -> Iterator[str]:
    """For each k that is a power of two, and the last."""
    for k, (name, estimate) in enumerate(found.items(), 1):
        if k.bit_count() == 1 or k == len(found):
            form = "+" * signed + (".3f" if name == MEAN else ".1%")
            ends = [format(end, form) for end in estimate.interval or ()]
            interval = f"95% interval {' to '.join(ends)}" if ends else "no interval, since no two tasks differ"
            counted = f"{tasks} tasks"
            if estimate.tasks < tasks:
                counted = f"{estimate.tasks} of {counted}; the rest have too few scored episodes"
            yield f"  {name:<8} {format(estimate.value, form):>7}  ({interval}, over {counted})"


def comparison_lines(comparison: Comparison, tasks: int) -> Iterator[str]:
    yield from estimate_lines(comparison.differences, tasks, signed=True)
    yield f"  tasks: {len(comparison.won)} won, {len(comparison.lost)} lost, {comparison.tied} tied"
    for label, names in (("won", comparison.won), ("lost", comparison.lost)):
        if names:
            more = f" and {len(names) - _NAMED} more" if names[_NAMED:] else ""
            yield f"  {label}: {', '.join(names[:_NAMED])}{more}"
