"""When a training must stop: it is collapsing, getting worse, or out of budget. Pure functions."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

from rolltap.orchestrator.sections import GuardSettings
from rolltap.traces.samples import turns
from rolltap.traces.types import Trace

Metrics = Sequence[Mapping[str, Any]]
"""A row for each step so far."""

_CLEAR_FALL = 8.3  # a G statistic that a fall by chance reaches about once in 500 comparisons


def diversity(traces: Sequence[Trace]) -> float | None:
    """0 if each group's episodes all reply alike, and 1 if no two do."""
    groups = defaultdict(list)
    for trace in traces:
        replies = [turn.reply for turn in turns(trace.calls)]
        said = tuple((r.reasoning, r.content, *((c.name, c.arguments) for c in r.tool_calls)) for r in replies)
        groups[trace.episode.group_id or trace.episode.episode_id].append(said)
    shares = [(len(set(group)) - 1) / (len(group) - 1) for group in groups.values() if len(group) > 1]
    return fmean(shares) if shares else None


def collapsed(settings: GuardSettings, metrics: Metrics, patience: int | None = None) -> str | None:
    recent = metrics[-(patience := patience or settings.patience) :]
    if not settings.collapse or len(recent) < patience:
        return None

    def always(key: str, holds: Callable[[float], bool]) -> bool:
        return all(row[key] is not None and holds(row[key]) for row in recent)

    first = next((row["entropy"] for row in metrics if row["entropy"] is not None), 0)
    lately = f"for {len(recent)} steps, at a reward of {fmean(row['reward'] for row in recent):.2f}"
    if always("entropy", lambda value: value < settings.min_entropy):
        return f"entropy has been under {settings.min_entropy:g} {lately} (guards.min_entropy)"
    if always("entropy", lambda value: value > first + settings.max_entropy_rise):
        return f"entropy has risen from {first:.2f} to {recent[-1]['entropy']:.2f} {lately} (guards.max_entropy_rise)"
    if always("diversity", lambda value: value < settings.min_diversity):
        return f"a group's episodes have been nearly all alike {lately} (guards.min_diversity)"
    return None


def worsened(settings: GuardSettings, metrics: Metrics, validation: Mapping[int, float], tasks: int) -> str | None:
    """Say how a step that has just been validated, on that many tasks, is worse than chance could explain."""
    step = len(metrics)
    if not settings.collapse or step not in validation:
        return None
    first, now = min(validation), validation[step]
    if now == max(validation.values()) and (now > validation[first] or now == 1):  # it has gained, or has no room to
        return None
    earlier = _fallen_from([validation[at] for at in sorted(validation)], tasks, settings.max_regression)
    if earlier is not None:
        return f"validation success has fallen from {earlier:.1%} to {now:.1%} (guards.max_regression)"
    span = min(max(settings.patience, step // 4), (step - first) // 2)
    if not span:
        return None
    early, late = metrics[first : first + span], metrics[-span:]
    start, end = (fmean(row["reward"] for row in rows) for rows in (early, late))
    groups = sum(row["groups"] for row in late)
    if end - start - (now - validation[first]) > settings.max_parting + _chance(tasks, groups):
        success = f"validation success from {validation[first]:.1%} to {now:.1%}"
        return f"the reward has gone from {start:.2f} to {end:.2f}, but {success} (guards.max_parting)"
    return None


def _fallen_from(scores: Sequence[float], tasks: int, allowed: float) -> float | None:
    """Return the level from which the latest validation scores have fallen, or None if there is no clear fall.

    Each stretch of earlier scores is compared with all that follow it. Pooling shows a lasting fall on few tasks.
    """
    low, high = min(0, *scores), max(1, *scores)
    rates = [(score - low) / (high - low) for score in scores]
    stretches = list(combinations(range(len(scores)), 2))
    level, strongest = None, _CLEAR_FALL
    if rates[-1] > 0:  # more comparisons give chance more tries. With nothing solved, a wrong stop costs little
        strongest += 2 * math.log(max(len(stretches), 1))
    for start, end in stretches:
        before = fmean(scores[start:end])
        if before - max(fmean(scores[end:]), scores[-1]) <= allowed:
            continue
        evidence = _g_statistic(rates[start:end], rates[end:], tasks)
        if evidence > strongest:
            level, strongest = before, evidence
    return level


def _g_statistic(before: Sequence[float], after: Sequence[float], tasks: int) -> float:
    """The likelihood-ratio test that two lists of success rates differ. Unlike a z-test, it is sharp near 0."""

    def log_likelihood(rates: Sequence[float]) -> float:
        mean = fmean(rates)
        return tasks * len(rates) * sum(share * math.log(share) for share in (mean, 1 - mean) if share > 0)

    return 2 * (log_likelihood(before) + log_likelihood(after) - log_likelihood([*before, *after]))


def _chance(*counts: int) -> float:
    """Two standard errors, at most, of a sum of changes in rates, each measured twice on so many trials."""
    return math.sqrt(sum(2 / max(count, 1) for count in counts))


def spent(settings: GuardSettings, metrics: Metrics, seconds: float) -> str | None:
    tokens = sum(row["sampled_tokens"] for row in metrics)
    if settings.sampled_tokens and tokens >= settings.sampled_tokens:
        return f"{tokens} tokens have been sampled for training (guards.sampled_tokens)"
    if settings.seconds and seconds >= settings.seconds:
        return f"it has run for {seconds:.0f} s (guards.seconds)"
    return None
