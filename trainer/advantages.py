"""From scored episodes to weighted samples. An episode is one member of its group, however many chains it has."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from rolltap.traces.samples import reward, samples
from rolltap.traces.types import Sample, Trace

PROBES = 3


@dataclass(frozen=True)
class Weighted:
    sample: Sample
    advantage: float
    stands_for: float = 1  # episodes, in the step's entropy and gap


@dataclass(frozen=True)
class Batch:
    trained: list[Weighted]
    probes: list[Weighted]  # a few episodes of the groups that tied: measured for all of those, never trained
    tokens: int  # sampled in all scored episodes: the loss's denominator
    groups: int
    tied_groups: int


def advantages(rewards: Sequence[float]) -> list[float]:
    """As TRL scales them. A group that ties gives exact zeros."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), stdev(rewards)
    return [(value - mean) / (spread + 1e-4) for value in rewards]


def build_batch(traces: Sequence[Trace], shuffle: random.Random | None = None) -> Batch:
    """Unscored episodes stay out of their group's baseline. `shuffle` deals out each group's rewards at random."""
    groups: defaultdict[str, list[tuple[Trace, float]]] = defaultdict(list)
    for trace in traces:
        if (value := reward(trace)) is not None:
            groups[trace.episode.group_id or trace.episode.episode_id].append((trace, value))
    trained: list[Weighted] = []
    tied: list[list[list[Sample]]] = []
    tokens = 0
    for members in groups.values():
        weights = advantages([value for _, value in members])
        if shuffle:
            shuffle.shuffle(weights)
        episodes = [samples(trace) for trace, _ in members]
        tokens += sum(sum(sample.loss_mask) for episode in episodes for sample in episode)
        if any(weights):
            trained += [Weighted(s, weight) for episode, weight in zip(episodes, weights, strict=True) for s in episode]
        else:
            tied.append(episodes)
    probed = tied[:PROBES]
    probes = [Weighted(s, 0.0, sum(map(len, tied)) / len(probed)) for episodes in probed for s in episodes[0]]
    return Batch(trained, probes, tokens, len(groups), len(tied))
