"""From scored episodes to weighted samples. An episode is one member of its group, however many chains it has."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean, stdev
from typing import TypeVar

from rolltap.traces.rewards import reward, tie_break
from rolltap.traces.samples import samples
from rolltap.traces.types import Sample, Score, Trace

PROBES = 3
TIE_BREAK = 0.1  # the most that lower tiers move an advantage

T = TypeVar("T")


@dataclass(frozen=True)
class TrainingSample:
    sample: Sample
    advantage: float
    metric_weight: float = 1  # episodes, in the step's entropy and gap


@dataclass(frozen=True)
class Batch:
    trained: list[TrainingSample]
    probes: list[TrainingSample]  # a few episodes of the groups that tied: measured for all of those, never trained
    tokens: int  # sampled in all scored episodes: the loss's denominator
    groups: int
    tied_groups: int

    def joined(self, other: "Batch") -> "Batch":
        """The counts of groups stay this one's."""
        return replace(self, trained=self.trained + other.trained, tokens=self.tokens + other.tokens)


def epochs(items: Sequence[T], rng: random.Random) -> Iterator[T]:
    while items:
        yield from rng.sample(items, len(items))


def advantages(rewards: Sequence[float]) -> list[float]:
    """As TRL scales them. A group that ties gives exact zeros."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), stdev(rewards)
    return [(value - mean) / (spread + 1e-4) for value in rewards]


def with_ties_broken(weights: Sequence[float], scores: Sequence[Sequence[Score]]) -> list[float]:
    """Lower tiers move episodes that tie, after scaling, and by under half the way to the next reward."""
    levels, moved = sorted(set(weights)), list(weights)
    step = min([TIE_BREAK, *((high - low) / 4 for low, high in pairwise(levels))])
    for level in levels:
        tied = [index for index, weight in enumerate(weights) if weight == level]
        for index, rank in zip(tied, tie_break([scores[index] for index in tied]), strict=True):
            moved[index] += step * rank
    return moved


def group_of(trace: Trace) -> str:
    return trace.episode.group_id or trace.episode.episode_id


def build_batch(traces: Sequence[Trace], advantages: Callable[[list[float]], Sequence[float]] = advantages) -> Batch:
    """Weigh each episode's samples by its advantage in its group. Unscored episodes stay out of the baseline."""
    groups: defaultdict[str, list[tuple[Trace, float]]] = defaultdict(list)
    for trace in traces:
        if (value := reward(trace)) is not None:
            groups[group_of(trace)].append((trace, value))
    trained: list[TrainingSample] = []
    tied: list[list[list[Sample]]] = []
    tokens = 0
    for members in groups.values():
        weights = with_ties_broken(advantages([value for _, value in members]), [trace.scores for trace, _ in members])
        episodes = [samples(trace) for trace, _ in members]
        tokens += sum(sum(sample.loss_mask) for episode in episodes for sample in episode)
        if any(weights):
            trained += [
                TrainingSample(s, weight) for episode, weight in zip(episodes, weights, strict=True) for s in episode
            ]
        else:
            tied.append(episodes)
    probed = tied[:PROBES]
    probes = [TrainingSample(s, 0.0, sum(map(len, tied)) / len(probed)) for episodes in probed for s in episodes[0]]
    return Batch(trained, probes, tokens, len(groups), len(tied))
