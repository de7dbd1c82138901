"""Divide a batch among processes. The loss is a sum over tokens with one denominator, so their gradients add up."""

from collections.abc import Sequence
from dataclasses import replace

from rolltap.trainer.advantages import Batch, TrainingSample
from rolltap.trainer.packing.prefix_tree import PrefixTree


def shares(batch: Batch, count: int, packed: bool) -> list[Batch]:
    parts = zip(_divided(batch.trained, count, packed), _divided(batch.probes, count, packed), strict=True)
    return [replace(batch, trained=trained, probes=probes) for trained, probes in parts]


def _divided(samples: Sequence[TrainingSample], count: int, packed: bool) -> list[list[TrainingSample]]:
    """Packed samples stay beside those that share their prefix. The others are dealt out by length."""
    if packed:
        tree = PrefixTree([weighted.sample.input_ids for weighted in samples])
        return [[samples[index] for index in part] for part in tree.shares(count)]
    by_length = sorted(samples, key=lambda weighted: len(weighted.sample.input_ids))
    return [by_length[rank::count] for rank in range(count)]
