"""Which tasks each step gets: all of them in shuffled rounds, but for those that keep tying.

With several sets, each has its own rounds, and they take turns in proportion to their weights.
"""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec import Struct

from rolltap.harness.tasks.base import Task
from rolltap.traces.rewards import reward
from rolltap.traces.types import Trace
from rolltap.trainer.advantages import Batch, epochs

LONGEST_REST = 64  # rounds


class Cursor(Struct):
    """All that a `TaskSampler` must keep across a restart. Tasks are named by id."""

    drawn: int = 0
    ties: dict[str, int] = {}  # in a row
    rests: dict[str, int] = {}  # rounds still to sit out
    skipped: int = 0
    ahead: dict[int, list[str]] = {}  # by step: drawn, and not yet trained on
    drawn_by_set: dict[str, int] = {}
    credits: dict[str, float] = {}  # by set: how many tasks it is behind its share


class TaskSampler:
    """Draws each step's tasks, and rests a task whose groups keep tying, since those teach nothing.

    The rest doubles with each further tie, but it ends: the policy may grow into the task.
    """

    def __init__(self, tasks: Sequence[Task], seed: int, ties: int, cursor: Cursor) -> None:
        self._limit = ties
        self._cursor = cursor
        self._tasks = {task.task_id: task for task in tasks}
        sets: defaultdict[str, list[Task]] = defaultdict(list)
        for task in tasks:
            sets[task.set_name or ""].append(task)
        self._weights = {name: own[0].weight or 1.0 for name, own in sets.items()}
        self._orders: dict[str, Iterator[Task]] = {}
        for name, own in sets.items():
            rng = random.Random(f"{seed}/{name}" if name else seed)
            drawn = cursor.drawn_by_set.get(name, 0) if name else cursor.drawn
            self._orders[name] = islice(epochs(own, rng), drawn, None)

    def tasks_of(self, step: int, count: int) -> list[Task]:
        """Draw a step's tasks. Until `done`, a resumed run gets the same ones."""
        if step not in self._cursor.ahead:
            self._cursor.ahead[step] = [task.task_id for task in self.draw(count)]
        return [self._tasks[task_id] for task_id in self._cursor.ahead[step]]

    def done(self, step: int) -> None:
        del self._cursor.ahead[step]

    def draw(self, count: int) -> list[Task]:
        return [self._next_task(self._next_set()) for _ in range(count)]

    def _next_set(self) -> str:
        """Choose the set that is furthest behind its share: smooth weighted round-robin."""
        if len(self._weights) == 1:
            return next(iter(self._weights))
        credits, total = self._cursor.credits, sum(self._weights.values())
        for name, weight in self._weights.items():
            credits[name] = credits.get(name, 0.0) + weight / total
        chosen = max(self._weights, key=credits.__getitem__)
        credits[chosen] -= 1
        return chosen

    def _next_task(self, set_name: str) -> Task:
        """Take a set's next task that is not resting, so that rests do not change the set's share."""
        cursor = self._cursor
        while True:
            task = next(self._orders[set_name])
            cursor.drawn += 1
            if set_name:
                cursor.drawn_by_set[set_name] = cursor.drawn_by_set.get(set_name, 0) + 1
            rest = cursor.rests.pop(task.task_id, 0)
            if not rest:
                return task
            if rest > 1:
                cursor.rests[task.task_id] = rest - 1
            cursor.skipped += 1

    def learn(self, traces: Sequence[Trace], batch: Batch) -> None:
        """Count which tasks tied. A group with one scored episode or none did not tie: it was lost."""
        cursor = self._cursor
        trained = {row.sample.episode_id for row in batch.trained}
        scored = defaultdict(list)
        for trace in traces:
            if reward(trace) is not None:
                scored[trace.episode.task_id or ""].append(trace.episode.episode_id)
        for task_id, episodes in scored.items():
            if trained.intersection(episodes):
                cursor.ties.pop(task_id, None)
            elif len(episodes) > 1 and self._limit:
                ties = cursor.ties[task_id] = cursor.ties.get(task_id, 0) + 1
                if ties >= self._limit:
                    cursor.rests[task_id] = min(2 ** (ties - self._limit), LONGEST_REST)
