"""Divide a batch among processes. The loss is a sum over tokens with one denominator, so their gradients add up."""

from collections.abc import Sequence
from dataclasses import replace

from rolltap.trainer.advantages import Batch, TrainingSample
from rolltap.trainer.packing.prefix_tree import PrefixTree


def shard(batch: Batch, count: int, packed: bool) -> list[Batch]:
    trained = _divided(batch.trained, count, packed)
    metrics_only = _divided(batch.metrics_only, count, packed)
    return [replace(batch, trained=trained[rank], metrics_only=metrics_only[rank], tied=[]) for rank in range(count)]


def _divided(samples: Sequence[TrainingSample], count: int, packed: bool) -> list[list[TrainingSample]]:
    """Split samples evenly. Packed ones stay with those that share their prefix, and others are dealt out by length."""
    if packed:
        tree = PrefixTree([weighted.sample.input_ids for weighted in samples])
        return [[samples[index] for index in part] for part in tree.shard(count)]
    by_length = sorted(samples, key=lambda weighted: len(weighted.sample.input_ids))
    return [by_length[rank::count] for rank in range(count)]
