"""One reward from an episode's scores. The highest tier decides, and lower ones only break its ties. Pure functions."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import get_args

from msgspec.structs import replace

from rolltap.traces.types import Score, Tier, Trace

DISAGREEMENT = 0.5  # a lower tier that scores this much above the deciding tier was fooled
PASS_MARK = 0.5  # the least true success that counts as a pass


def of_episode(scores: Sequence[Score]) -> list[Score]:
    """Leave out the scores of single turns."""
    return [score for score in scores if score.turn_id is None]


def of_turns(scores: Sequence[Score]) -> dict[str, list[Score]]:
    """Gather the scores of single turns, by call id."""
    by_call = defaultdict(list)
    for score in scores:
        if score.turn_id is not None:
            by_call[score.turn_id].append(score)
    return by_call


def by_tier(scores: Sequence[Score]) -> dict[Tier, float | None]:
    """Compute the weighted mean of each tier that has scores, highest tier first. Audits are left out.

    A tier's mean is None if any of its verifiers broke. Scores of single turns count only in a tier that has none of
    the whole episode.
    """
    means: dict[Tier, float | None] = {}
    for tier in get_args(Tier):
        in_tier = [score for score in scores if score.tier == tier and not score.audit]
        in_tier = of_episode(in_tier) or in_tier
        values = [score.value for score in in_tier if score.value is not None]
        if len(values) < len(in_tier):
            means[tier] = None
        elif in_tier:
            weights = [score.weight or 1 for score in in_tier]
            means[tier] = fmean(values, weights)
    return means


def deciding_tier(scores: Sequence[Score]) -> Tier | None:
    return next(iter(by_tier(scores)), None)


def is_scored_whole(scores: Sequence[Score]) -> bool:
    """Tell whether the deciding tier has scored the episode itself, and not only its turns."""
    deciding = deciding_tier(scores)
    return any(score.tier == deciding and not score.audit for score in of_episode(scores))


def reward_of(scores: Sequence[Score]) -> float | None:
    """Give the mean of the highest tier. None if there are no scores, or if a verifier of that tier broke."""
    return next(iter(by_tier(scores).values()), None)


def reward(trace: Trace) -> float | None:
    """Give an episode's reward. A failure of the infrastructure gives None, never 0."""
    if trace.episode.status == "error":
        return None
    return reward_of(trace.scores)


def named_metrics(scores: Sequence[Score]) -> dict[str, float]:
    """Collect an episode's metrics by name, and its scores too if it has several.

    A metric whose name is used more than once becomes "score/metric".
    """
    scores = of_episode(scores)
    named: dict[str, float] = {}
    if len(scores) > 1:
        named = {score.name: score.value for score in scores if score.value is not None}
    uses = Counter(metric.name for score in scores for metric in score.metrics or ())
    uses.update(named.keys())
    for score in scores:
        for metric in score.metrics or ():
            name = metric.name if uses[metric.name] == 1 else f"{score.name}/{metric.name}"
            named[name] = metric.value
    return named


def true_success(trace: Trace) -> float | None:
    """Measure success from 0 to 1: by the audit scores if there are any, and otherwise by the reward."""
    audits = tuple(replace(score, audit=False) for score in trace.scores if score.audit)
    if audits:
        trace = replace(trace, scores=audits)
    value = reward(trace)
    if value is None:
        return None
    return min(max(value, 0.0), 1.0)


def has_failed(trace: Trace) -> bool:
    """Tell whether an episode is below the pass mark, or an error left it with no reward."""
    if trace.episode.status == "error":
        return True
    if deciding_tier(trace.scores) and reward(trace) is None:  # the deciding verifier broke
        return True
    success = true_success(trace)
    return success is not None and success < PASS_MARK


def fooled_tiers(scores: Sequence[Score]) -> list[Tier]:
    """List the lower tiers that rate an episode well above the deciding tier, which suggests reward hacking."""
    decided = reward_of(scores)
    if decided is None:
        return []
    means = by_tier(scores)
    return [tier for tier, mean in means.items() if mean is not None and mean - decided >= DISAGREEMENT]


def tie_break(tied: Sequence[Sequence[Score]]) -> list[float]:
    """Rank episodes with equal rewards by their lower tiers. The ranks lie from -1 to 1, and their mean is 0.

    A tier counts only if it scored every episode, so that none gains by breaking a lower verifier.
    """
    lower_means = []
    for scores in tied:
        below_deciding = list(by_tier(scores).items())[1:]
        lower_means.append({tier: mean for tier, mean in below_deciding if mean is not None})
    usable = [tier for tier in get_args(Tier) if all(tier in means for means in lower_means)]
    keys = [[means[tier] for tier in usable] for means in lower_means]  # lists compare by their highest tier first

    opponents = max(1, len(keys) - 1)
    ranks = []
    for key in keys:
        wins = sum(key > other for other in keys)
        losses = sum(key < other for other in keys)
        ranks.append((wins - losses) / opponents)
    return ranks
