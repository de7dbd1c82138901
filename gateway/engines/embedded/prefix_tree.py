"""Which slot of the key-value cache holds which token of which prefix."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

ROOT = -1


class PrefixTree:
    """A trie with one cache slot for each node."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        self._children: dict[tuple[int, int], int] = {}
        self._edges: dict[int, tuple[int, int]] = {}
        self._free = list(reversed(range(self.capacity)))  # low slots first, so that unused memory stays untouched
        self._used_at = np.zeros(self.capacity, dtype=np.int64)  # 0 is free
        self._clock = 0

    def child(self, parent: int, token: int) -> int | None:
        return self._children.get((parent, token))

    def add(self, parent: int, token: int) -> int:
        slot = self._free.pop()
        self._children[parent, token] = slot
        self._edges[slot] = (parent, token)
        self._used_at[slot] = self._clock
        return slot

    def hold(self, paths: Sequence[Sequence[int]]) -> int:
        """Protect these paths, and no others, from eviction. Returns how many slots they cover."""
        self._clock += 1
        for path in paths:
            self.touch(path)
        return int(np.count_nonzero(self._used_at == self._clock))

    def touch(self, slots: ArrayLike) -> None:
        self._used_at[np.asarray(slots, dtype=np.int64)] = self._clock

    def make_room(self, count: int) -> None:
        """Evict the slots used longest ago until `count` are free, or only held ones are left.

        Paths are held from their root, so a node is never older than its descendants, and none is orphaned.
        """
        short = count - len(self._free)
        if short <= 0:
            return
        idle = (self._used_at > 0) & (self._used_at < self._clock)
        ages = np.sort(self._used_at[idle])
        if not len(ages):
            return
        for slot in np.flatnonzero(idle & (self._used_at <= ages[min(short, len(ages)) - 1])).tolist():
            del self._children[self._edges.pop(slot)]
            self._used_at[slot] = 0
            self._free.append(slot)
