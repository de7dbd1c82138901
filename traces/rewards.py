"""One reward from an episode's scores. The highest tier decides, and lower ones only break its ties. Pure functions."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import get_args

from msgspec.structs import replace

from rolltap.traces.types import Score, Tier, Trace

DISAGREEMENT = 0.5
PASS_MARK = 0.5


def by_tier(scores: Sequence[Score]) -> dict[Tier, float | None]:
    """The weighted mean of each tier present, highest first. A tier in which any score erred has none."""
    means: dict[Tier, float | None] = {}
    for tier in get_args(Tier):
        own = [score for score in scores if score.tier == tier and not score.audit]
        values = [score.value for score in own if score.value is not None]
        if len(values) < len(own):
            means[tier] = None
        elif own:
            means[tier] = fmean(values, weights=[score.weight or 1 for score in own])
    return means


def reward_of(scores: Sequence[Score]) -> float | None:
    return next(iter(by_tier(scores).values()), None)


def reward(trace: Trace) -> float | None:
    return None if trace.episode.status == "error" else reward_of(trace.scores)


def named_metrics(scores: Sequence[Score]) -> dict[str, float]:
    """An episode's metrics by name, and its scores too if it has several. A shared name is prefixed by its score's."""
    named = {score.name: score.value for score in scores if score.value is not None} if len(scores) > 1 else {}
    uses = Counter(metric.name for score in scores for metric in score.metrics or ())
    uses.update(named.keys())
    for score in scores:
        for metric in score.metrics or ():
            named[metric.name if uses[metric.name] == 1 else f"{score.name}/{metric.name}"] = metric.value
    return named


def true_success(trace: Trace) -> float | None:
    """By the audits, or with none by the reward, held within 0 and 1."""
    audits = [replace(score, audit=False) for score in trace.scores if score.audit]
    value = reward(replace(trace, scores=tuple(audits)) if audits else trace)
    return None if value is None else min(max(value, 0.0), 1.0)


def has_failed(trace: Trace) -> bool:
    """It is no true success, or a fault left it with no reward."""
    broken = trace.episode.status == "error" or (bool(by_tier(trace.scores)) and reward(trace) is None)
    return broken or ((success := true_success(trace)) is not None and success < PASS_MARK)


def fooled_tiers(scores: Sequence[Score]) -> list[Tier]:
    """The lower tiers that rate an episode well above the one that decides: the sign of reward hacking."""
    if (decided := reward_of(scores)) is None:
        return []
    return [tier for tier, mean in by_tier(scores).items() if mean is not None and mean - decided >= DISAGREEMENT]


def tie_break(tied: Sequence[Sequence[Score]]) -> list[float]:
    """For episodes with one reward: how the lower tiers rank each, from -1 to 1, and 0 on average.

    A tier counts only if it scored them all, so that an episode gains nothing by breaking a lower verifier.
    """
    means = [dict(list(by_tier(scores).items())[1:]) for scores in tied]
    usable = [tier for tier in get_args(Tier) if all(own.get(tier) is not None for own in means)]
    keys = [[own[tier] or 0 for tier in usable] for own in means]
    return [sum((key > other) - (key < other) for other in keys) / max(1, len(keys) - 1) for key in keys]
