"""Divide a batch among processes. The loss is a sum over tokens with one denominator, so their gradients add up."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

from rolltap.trainer.advantages import Batch, TrainingSample
from rolltap.trainer.algorithms import Loss
from rolltap.trainer.packing.prefix_tree import PrefixTree


def shard(batch: Batch, count: int, packed: bool, loss: Loss) -> list[Batch]:
    trained = _divided(batch.trained, count, packed)
    if loss.kl and loss.kl_in_reward:
        trained = _reunited(trained, key=lambda weighted: weighted.group)
    elif loss.has_sequence_ratio:
        trained = _reunited(trained, key=lambda weighted: weighted.sample.episode_id)
    metrics_only = _divided(batch.metrics_only, count, packed)
    return [replace(batch, trained=trained[rank], metrics_only=metrics_only[rank], tied=[]) for rank in range(count)]


def _reunited(
    parts: Sequence[Sequence[TrainingSample]], key: Callable[[TrainingSample], str]
) -> list[list[TrainingSample]]:
    """Keep the samples that share a key in one part, for a loss that needs them together. Parts stay about even."""
    families: defaultdict[str, list[TrainingSample]] = defaultdict(list)
    for weighted in chain.from_iterable(parts):
        families[key(weighted)].append(weighted)
    total = sum(map(len, parts))
    reunited: list[list[TrainingSample]] = [[] for _ in parts]
    placed = 0
    for family in families.values():  # in the parts' order, so that most shared prefixes stay shared
        middle = placed + len(family) // 2
        reunited[middle * len(parts) // total] += family
        placed += len(family)
    return reunited


def _divided(samples: Sequence[TrainingSample], count: int, packed: bool) -> list[list[TrainingSample]]:
    """Split samples evenly. Packed ones stay with those that share their prefix, and others are dealt out by length."""
    if packed:
        tree = PrefixTree([weighted.sample.input_ids for weighted in samples])
        return [[samples[index] for index in part] for part in tree.shard(count)]
    by_length = sorted(samples, key=lambda weighted: len(weighted.sample.input_ids))
    return [by_length[rank::count] for rank in range(count)]
