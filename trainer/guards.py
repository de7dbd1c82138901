"""When a training must stop: it is collapsing, getting worse, or out of budget.

Pure functions. Each guard returns its reason for stopping, or None.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

from rolltap.orchestrator.sections import GuardSettings
from rolltap.traces.samples import turns
from rolltap.traces.types import Trace
from rolltap.trainer.advantages import group_of

Metrics = Sequence[Mapping[str, Any]]
"""The rows of metrics.jsonl: one for each step so far."""

_NEARLY_ALL = 0.9
_CLEAR_FALL = 8.3  # a G statistic that a fall by chance reaches about once in 500 comparisons


def diversity(traces: Sequence[Trace]) -> float | None:
    """Measure how much a group's episodes differ, on average: 0 if all reply alike, and 1 if no two do."""
    groups = defaultdict(list)
    for trace in traces:
        replies = []
        for turn in turns(trace.calls):
            tool_calls = tuple((call.name, call.arguments) for call in turn.reply.tool_calls)
            replies.append((turn.reply.reasoning, turn.reply.content, tool_calls))
        groups[group_of(trace)].append(tuple(replies))
    distinct = [(len(set(group)) - 1) / (len(group) - 1) for group in groups.values() if len(group) > 1]
    return fmean(distinct) if distinct else None


def unsuited_tasks(metrics: Metrics) -> str | None:
    """Check whether nearly all groups have tied from the first step on. A tied group gives no gradient."""
    groups = sum(row["groups"] for row in metrics)
    tied = sum(row["tied_groups"] for row in metrics)
    if not groups or tied < _NEARLY_ALL * groups:
        return None
    reward = _mean_reward(metrics)
    ties = f"in {tied} of the first {groups} groups all episodes got the same reward, {reward:.2f} on average"
    if _NEARLY_ALL <= reward <= 1:
        return f"the tasks are too easy for this model: {ties}. Take harder tasks"
    if reward <= 1 - _NEARLY_ALL:
        return (
            f"the tasks are too hard for this model: {ties}. Read a few episodes, then try easier tasks, "
            "a higher rollout.max_tokens or an [sft] start"
        )
    return (
        f"each task is too easy or too hard for this model: {ties}. "
        "Try a higher rollout.temperature, or a reward with partial credit"
    )


def collapsed(settings: GuardSettings, metrics: Metrics, patience: int | None = None) -> str | None:
    """Check whether entropy or diversity has been out of bounds in each of the last `patience` steps."""
    patience = patience or settings.patience
    recent = metrics[-patience:]
    if not settings.collapse or len(recent) < patience:
        return None

    def always(key: str, holds: Callable[[float], bool]) -> bool:
        return all(row[key] is not None and holds(row[key]) for row in recent)

    first = next((row["entropy"] for row in metrics if row["entropy"] is not None), 0)
    lately = f"for {patience} steps, at a reward of {_mean_reward(recent):.2f}"
    if always("entropy", lambda value: value > first + settings.max_entropy_rise):
        return f"entropy has risen from {first:.2f} to {recent[-1]['entropy']:.2f} {lately} (guards.max_entropy_rise)"
    if always("entropy", lambda value: value < settings.min_entropy):
        symptom, setting = f"entropy has been under {settings.min_entropy:g} {lately}", "min_entropy"
    elif always("diversity", lambda value: value < settings.min_diversity):
        symptom, setting = f"a group's episodes have been nearly all alike {lately}", "min_diversity"
    else:
        return None
    # A policy that has had next to nothing to learn from has not collapsed: it began that way.
    return f"{unsuited_tasks(metrics) or symptom} (guards.{setting})"


def worsened(settings: GuardSettings, metrics: Metrics, validation: Mapping[int, float], tasks: int) -> str | None:
    """Check whether a step that has just been validated, on that many tasks, is worse than chance could explain."""
    step = len(metrics)
    if not settings.collapse or step not in validation:
        return None
    scores = [validation[at] for at in sorted(validation)]
    latest = validation[step]
    has_gained = latest > scores[0] or latest == 1  # at 1, it has no room to
    if has_gained and latest == max(scores):
        return None
    earlier = _fallen_from(scores, tasks, settings.max_regression)
    if earlier is not None:
        return f"validation success has fallen from {earlier:.1%} to {latest:.1%} (guards.max_regression)"
    return _reward_hacked(settings, metrics, validation, tasks)


def spent(settings: GuardSettings, metrics: Metrics, seconds: float) -> str | None:
    """Check whether the budget of tokens or of time is used up."""
    tokens = sum(row["sampled_tokens"] for row in metrics)
    if settings.sampled_tokens and tokens >= settings.sampled_tokens:
        return f"{tokens} tokens have been sampled for training (guards.sampled_tokens)"
    if settings.seconds and seconds >= settings.seconds:
        return f"it has run for {seconds:.0f} s (guards.seconds)"
    return None


def _mean_reward(metrics: Metrics) -> float:
    """Steps that only a teacher scored have none."""
    return fmean([row["reward"] for row in metrics if row["reward"] is not None] or [0])


def _reward_hacked(
    settings: GuardSettings, metrics: Metrics, validation: Mapping[int, float], tasks: int
) -> str | None:
    """Check whether the training reward has risen much further than validation success."""
    step = len(metrics)
    first = min(validation)
    # The reward is averaged over a window at each end. The two must not overlap.
    window = min(max(settings.patience, step // 4), (step - first) // 2)
    if not window:
        return None
    early = metrics[first : first + window]
    late = metrics[-window:]
    early_reward = fmean(row["reward"] for row in early)
    late_reward = fmean(row["reward"] for row in late)
    excess = late_reward - early_reward - (validation[step] - validation[first])
    groups = sum(row["groups"] for row in late)
    if excess > settings.max_parting + _chance(tasks, groups):
        return (
            f"training reward has gone from {early_reward:.2f} to {late_reward:.2f}, but validation success from "
            f"{validation[first]:.1%} to {validation[step]:.1%}, which suggests reward hacking (guards.max_parting)"
        )
    return None


def _fallen_from(scores: Sequence[float], tasks: int, allowed: float) -> float | None:
    """Return the level from which the latest validation scores have fallen, or None if there is no clear fall.

    Each stretch of earlier scores is compared with all that follow it. Pooling shows a lasting fall on few tasks.
    """
    low = min(0, *scores)
    high = max(1, *scores)
    rates = [(score - low) / (high - low) for score in scores]
    stretches = list(combinations(range(len(scores)), 2))
    level = None
    strongest = _CLEAR_FALL
    if rates[-1] > 0:  # more comparisons give chance more tries. With nothing solved, a wrong stop costs little
        strongest += 2 * math.log(max(len(stretches), 1))
    for start, end in stretches:
        before = fmean(scores[start:end])
        after = max(fmean(scores[end:]), scores[-1])
        if before - after <= allowed:
            continue
        evidence = _g_statistic(rates[start:end], rates[end:], tasks)
        if evidence > strongest:
            level, strongest = before, evidence
    return level


def _g_statistic(before: Sequence[float], after: Sequence[float], tasks: int) -> float:
    """Test by likelihood ratio whether two lists of success rates differ. Unlike a z-test, it is sharp near 0."""

    def log_likelihood(rates: Sequence[float]) -> float:
        mean = fmean(rates)
        per_trial = sum(share * math.log(share) for share in (mean, 1 - mean) if share > 0)
        return tasks * len(rates) * per_trial

    return 2 * (log_likelihood(before) + log_likelihood(after) - log_likelihood([*before, *after]))


def _chance(*counts: int) -> float:
    """Bound two standard errors of a sum of changes in rates, each measured twice on so many trials."""
    return math.sqrt(sum(2 / max(count, 1) for count in counts))
