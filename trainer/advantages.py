"""Turn scored episodes into training samples. An episode is one member of its group, however many chains it has."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress, pairwise
from statistics import fmean, stdev
from typing import TypeVar

from rolltap.core.errors import RolltapError
from rolltap.traces.rewards import deciding_tier, is_scored_whole, reward, tie_break
from rolltap.traces.samples import chains, samples
from rolltap.traces.types import Sample, Score, Trace
from rolltap.trainer.credit.turns import over_tokens, turn_advantages, within

MEASURED_TIED_GROUPS = 3  # the most tied groups in a step that each give one episode to `Batch.metrics_only`
TIE_BREAK = 0.1  # the most that lower tiers move an advantage

T = TypeVar("T")
Advantages = Callable[[list[float]], Sequence[float]]


@dataclass(frozen=True)
class TrainingSample:
    sample: Sample
    advantage: float
    metric_weight: float = 1  # how many episodes it counts for, in the step's entropy and log-probability gap
    weight: float = 1  # of each of its tokens in the loss, the KL term included
    group: str = ""  # for a baseline that only the backend can compute
    token_advantages: tuple[float, ...] = ()  # each is added to `advantage` at its token. Empty, or one for each id

    @property
    def mean_advantage(self) -> float:
        """Over the tokens that carry loss."""
        own = list(compress(self.token_advantages, self.sample.loss_mask))
        return float(self.advantage) + (fmean(own) if own else 0.0)


@dataclass(frozen=True)
class Batch:
    trained: list[TrainingSample]
    metrics_only: list[TrainingSample]  # from the groups that tied: they count in the metrics, and give no gradient
    tokens: int  # sampled in all scored episodes: the loss's denominator
    groups: int
    tied_groups: int
    tied: list[TrainingSample] = field(default_factory=list)  # all of the tied groups' samples, for a KL term
    metrics: dict[str, float] = field(default_factory=dict)  # for the step's row of metrics.jsonl

    def joined(self, other: "Batch") -> "Batch":
        """Add another batch's trained samples and tokens. The counts of groups stay this one's."""
        return replace(self, trained=self.trained + other.trained, tokens=self.tokens + other.tokens)

    def with_ties_trained(self) -> "Batch":
        """Train on the tied groups too, as a KL term does. Then nothing needs to be measured in their place."""
        if not self.tied:
            return self
        return replace(self, trained=self.trained + self.tied, metrics_only=[], tied=[])


def sample_records(trained: Sequence[TrainingSample], drill: bool = False) -> list[dict[str, object]]:
    """Describe samples for trained.jsonl. A sample's length tells which of its episode's chains it is."""
    return [
        {
            "episode": row.sample.episode_id,
            "length": len(row.sample.input_ids),
            "advantage": row.mean_advantage,
            "drill": drill,
        }
        for row in trained
    ]


def epochs(items: Sequence[T], rng: random.Random) -> Iterator[T]:
    """Yield the items for ever, in a new order each time round."""
    while items:
        yield from rng.sample(items, len(items))


def advantages(rewards: Sequence[float]) -> list[float]:
    """Standardise a group's rewards, as TRL does. A group that ties gives exact zeros."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean = fmean(rewards)
    spread = stdev(rewards)
    return [(value - mean) / (spread + 1e-4) for value in rewards]


def centred(rewards: Sequence[float]) -> list[float]:
    """Subtract the group's mean. A group that ties gives exact zeros."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean = fmean(rewards)
    return [value - mean for value in rewards]


def leave_one_out(rewards: Sequence[float]) -> list[float]:
    """Subtract from each reward the mean of the others."""
    others = max(len(rewards) - 1, 1)
    return [value * len(rewards) / others for value in centred(rewards)]


def with_ties_broken(
    group_advantages: Sequence[float], scores: Sequence[Sequence[Score]], limit: float = TIE_BREAK
) -> list[float]:
    """Order episodes of equal advantage by their lower tiers' scores.

    None moves as far as half way to the next advantage, so a lower tier never outranks a higher one.
    """
    step = min(limit, _tie_step(group_advantages))
    moved = list(group_advantages)
    for level in set(group_advantages):
        tied = [index for index, advantage in enumerate(group_advantages) if advantage == level]
        ranks = tie_break([scores[index] for index in tied])
        for index, rank in zip(tied, ranks, strict=True):
            moved[index] += step * rank
    return moved


def _tie_step(group_advantages: Sequence[float]) -> float:
    """The most that a lower tier may move an advantage in this group."""
    gaps = [high - low for low, high in pairwise(sorted(set(group_advantages)))]
    return min(TIE_BREAK, min(gaps, default=math.inf) / 4)


def group_of(trace: Trace) -> str:
    return trace.episode.group_id or trace.episode.episode_id


def scored_groups(traces: Sequence[Trace]) -> dict[str, list[tuple[Trace, float]]]:
    """Gather the scored episodes by group, each with its reward."""
    groups = defaultdict(list)
    for trace in traces:
        value = reward(trace)
        if value is not None:
            groups[group_of(trace)].append((trace, value))
    return groups


def build_batch(traces: Sequence[Trace], advantages: Advantages = advantages) -> Batch:
    """Give each episode's samples its advantage in its group. Unscored episodes stay out of the baseline.

    A turn that has a score of its own adds that score's advantage to its own tokens.
    """
    groups = scored_groups(traces)
    trained: list[TrainingSample] = []
    tied: dict[str, list[list[Sample]]] = {}  # by group, then by episode
    tokens = 0
    for group_id, scored in groups.items():
        group = [trace for trace, _ in scored]
        group_advantages, credit = _advantages_in(scored, advantages)
        episodes = [samples(trace) for trace in group]
        tokens += sum(sum(sample.loss_mask) for episode in episodes for sample in episode)
        if any(group_advantages) or any(credit.values()):
            for trace, episode, advantage in zip(group, episodes, group_advantages, strict=True):
                for calls, sample in zip(chains(trace), episode, strict=True):
                    by_token = over_tokens(calls, credit)
                    trained.append(TrainingSample(sample, advantage, group=group_id, token_advantages=by_token))
        else:
            tied[group_id] = episodes
    return Batch(
        trained,
        metrics_only=_stand_ins(list(tied.values())),
        tokens=tokens,
        groups=len(groups),
        tied_groups=len(tied),
        tied=[
            TrainingSample(sample, advantage=0.0, group=group_id)
            for group_id, episodes in tied.items()
            for sample in chain.from_iterable(episodes)
        ],
    )


def _advantages_in(
    scored: Sequence[tuple[Trace, float]], advantages: Advantages
) -> tuple[list[float], dict[str, float]]:
    """Give a group's advantages: each episode's, and each scored turn's by call id. Lower tiers only break ties."""
    group = [trace for trace, _ in scored]
    of_episodes = _episode_advantages(scored, advantages)
    by_tier = turn_advantages(group, advantages)
    of_turns = by_tier.pop(deciding_tier([score for trace in group for score in trace.scores]), {})
    step = min(_tie_step(of_episodes), _tie_step(list(of_turns.values())))
    for lower in by_tier.values():
        of_turns |= within(step, lower)
    scores = [_without_lower_turns(trace.scores) for trace in group]
    return with_ties_broken(of_episodes, scores, step), of_turns


def _episode_advantages(scored: Sequence[tuple[Trace, float]], advantages: Advantages) -> list[float]:
    """Compare a group's episodes. One whose reward is only the mean of its turns' gets 0: those have the credit."""
    rewards = {index: value for index, (trace, value) in enumerate(scored) if is_scored_whole(trace.scores)}
    given = advantages(list(rewards.values())) if rewards else []
    if len(given) != len(rewards):
        raise RolltapError(f"train.algorithm: `advantages` returned {len(given)} values for {len(rewards)} rewards")
    by_index = dict(zip(rewards, given, strict=True))
    return [by_index.get(index, 0.0) for index in range(len(scored))]


def _without_lower_turns(scores: Sequence[Score]) -> list[Score]:
    """Leave out the lower tiers' scores of turns, which break ties at those turns alone."""
    deciding = deciding_tier(scores)
    return [score for score in scores if score.turn_id is None or score.tier == deciding]


def mean_by_episode(batch: Batch, traces: Sequence[Trace], divisor: int | None = None) -> Batch:
    """Weigh the samples so that the loss is a mean over the scored episodes, and not over their tokens.

    An episode's loss is the sum over the tokens of all its chains, divided by `divisor`, or else by their number.
    `Batch.tokens` stays as it is, so that a joined batch keeps its share of the loss.
    """
    episodes = sum(reward(trace) is not None for trace in traces)
    lengths: Counter[str] = Counter()
    for row in batch.trained + batch.tied:
        lengths[row.sample.episode_id] += sum(row.sample.loss_mask)

    def weighted(row: TrainingSample) -> TrainingSample:
        length = divisor or max(lengths[row.sample.episode_id], 1)
        return replace(row, weight=batch.tokens / (episodes * length))

    return replace(batch, trained=list(map(weighted, batch.trained)), tied=list(map(weighted, batch.tied)))


def _stand_ins(tied: Sequence[Sequence[Sequence[Sample]]]) -> list[TrainingSample]:
    """Pick a few episodes to be measured for all the tied groups. Without them, a collapse would not show."""
    if not tied:
        return []
    chosen = [group[0] for group in tied[:MEASURED_TIED_GROUPS]]
    weight = sum(map(len, tied)) / len(chosen)
    return [TrainingSample(sample, advantage=0.0, metric_weight=weight) for episode in chosen for sample in episode]
