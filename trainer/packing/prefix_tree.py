"""Lay sequences out as a prefix tree, and cut it into forward passes in which each token appears once.

A subtree that fits the budget goes whole into one pass. Of a larger one, a trunk goes first and is held, with its
activations, while the passes that branch from it run. So what is held is always one path from the root.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

Ids = Sequence[int]


class Segment(NamedTuple):
    """Positions `start` to `end` of the sequences in `rows`, a range of the tree's order. They agree up to `end`."""

    rows: range
    start: int
    end: int

    @property
    def tokens(self) -> int:
        return self.end - self.start

    def leads_to(self, later: "Segment") -> bool:
        return later.rows.start in self.rows


class Pass(NamedTuple):
    segments: list[Segment]  # depth first
    level: int  # how many earlier passes must still be held: those that its tokens attend to
    held: bool


def _shared(a: Ids, b: Ids) -> int:
    """Count the tokens of the common prefix."""
    length = min(len(a), len(b))
    differ_T = np.asarray(a[:length]) != np.asarray(b[:length])
    return int(differ_T.argmax()) if differ_T.any() else length


def _room(budget: int, held: int) -> int:
    return max(budget - held, budget // 2)


class PrefixTree:
    """In sorted order each subtree is a range of rows, so the tree needs no object for each token."""

    def __init__(self, sequences: Sequence[Ids]) -> None:
        self.order = sorted(range(len(sequences)), key=lambda index: tuple(sequences[index]))
        rows = [sequences[index] for index in self.order]
        self._lengths = [len(ids) for ids in rows]
        self._shared = [_shared(*pair) for pair in pairwise([(), *rows])]  # with the row before
        new_tokens = [length - shared for length, shared in zip(self._lengths, self._shared, strict=True)]
        self._total = list(accumulate(new_tokens))  # the tree's tokens, up to each row

    def passes(self, budget: int) -> Iterator[Pass]:
        """Cut the tree into passes of at most `budget` tokens. Held tokens count too, up to half of the budget."""
        todo = [(self._branches(range(len(self.order)), 0), 0, 0)]
        while todo:
            roots, level, held = todo.pop()
            room = _room(budget, held)
            large = [root for root in roots if self._size(root) > room]
            small = [root for root in roots if self._size(root) <= room]
            for group in self._grouped(small, room):
                yield Pass(list(self._depth_first(group)), level, held=False)
            if large:
                trunk, branches = self._trunk(large.pop(), held, budget)
                yield Pass(trunk, level, held=True)
                trunk_tokens = trunk[-1].end - trunk[0].start
                todo.append((large, level, held))
                todo.append((branches, level + 1, held + trunk_tokens))

    def shard(self, count: int) -> list[list[int]]:
        """Split the sequences' indices into `count` parts, keeping the largest part's tree as small as possible."""

        def cut(limit: int) -> list[int]:
            starts = [0]
            for row in range(1, len(self.order)):
                if self._lengths[starts[-1]] + self._total[row] - self._total[starts[-1]] > limit:
                    starts.append(row)
            return starts

        limit = bisect_left(range(sum(self._lengths)), True, key=lambda limit: len(cut(limit)) <= count)
        bounds = cut(limit) + [len(self.order)] * count
        return [self.order[start:stop] for start, stop in pairwise(bounds[: count + 1])]

    def _branches(self, rows: range, depth: int) -> list[Segment]:
        """Find the first segment of each subtree in which these rows continue from `depth`."""
        starts = [row for row in rows if row == rows.start or self._shared[row] <= depth]
        branches = []
        for first, stop in pairwise([*starts, rows.stop]):
            if self._lengths[first] > depth:
                end = min([self._lengths[first], *self._shared[first + 1 : stop]])
                branches.append(Segment(range(first, stop), depth, end))
        return branches

    def _size(self, root: Segment) -> int:
        """Count the tokens of a subtree."""
        first, last = root.rows[0], root.rows[-1]
        return self._lengths[first] - root.start + self._total[last] - self._total[first]

    def _depth_first(self, roots: list[Segment]) -> Iterator[Segment]:
        stack = roots[::-1]
        while stack:
            segment = stack.pop()
            yield segment
            stack += self._branches(segment.rows, segment.end)[::-1]

    def _grouped(self, roots: list[Segment], room: int) -> list[list[Segment]]:
        """Pack subtrees into passes by first fit, largest first. Every pass reads all weights, so fewer are faster."""
        groups: list[list[Segment]] = []
        free: list[int] = []
        for root in sorted(roots, key=self._size, reverse=True):
            size = self._size(root)
            at = next((at for at, left in enumerate(free) if size <= left), len(free))
            if at == len(free):
                groups.append([])
                free.append(room)
            groups[at].append(root)
            free[at] -= size
        return groups

    def _trunk(self, root: Segment, held: int, budget: int) -> tuple[list[Segment], list[Segment]]:
        """Find a path down the largest subtrees until they fit a pass, and the subtrees that branch from it."""
        start = root.start
        limit = start + _room(budget, held)
        trunk: list[Segment] = []
        branches: list[Segment] = []
        while True:
            last = root._replace(end=min(root.end, limit))
            trunk.append(last)
            children = sorted(self._branches(last.rows, last.end), key=self._size)
            room = _room(budget, held + last.end - start)
            if last.end == limit or not children or self._size(children[-1]) <= room:
                return trunk, branches + children
            root = children.pop()
            branches += children


def padded_batches(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Group indices into batches that fit `budget` when padded. A longer sequence goes alone."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and lengths[index] * (len(batch) + 1) > budget:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
