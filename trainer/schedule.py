"""Which tasks each step gets: all of them in shuffled rounds, but for those that keep tying."""

import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from msgspec import Struct

from rolltap.harness.tasks.base import Task
from rolltap.traces.rewards import reward
from rolltap.traces.types import Trace
from rolltap.trainer.advantages import Batch, epochs

LONGEST_REST = 64  # rounds


class Cursor(Struct):
    """All that a schedule must keep across a restart. Tasks are named by id."""

    drawn: int = 0
    ties: dict[str, int] = {}  # in a row
    rests: dict[str, int] = {}  # rounds still to sit out
    skipped: int = 0
    ahead: dict[int, list[str]] = {}  # by step: drawn, and not yet trained on


class Schedule:
    """A group that ties teaches nothing. Its task's rest doubles each time, but ends: the policy may grow into it."""

    def __init__(self, tasks: Sequence[Task], seed: int, ties: int, cursor: Cursor) -> None:
        self._order = islice(epochs(tasks, random.Random(seed)), cursor.drawn, None)
        self._limit, self._cursor = ties, cursor
        self._tasks = {task.task_id: task for task in tasks}

    def tasks_of(self, step: int, count: int) -> list[Task]:
        """The same ones after a restart, until `done`."""
        if step not in self._cursor.ahead:
            self._cursor.ahead[step] = [task.task_id for task in self.draw(count)]
        return [self._tasks[task_id] for task_id in self._cursor.ahead[step]]

    def done(self, step: int) -> None:
        del self._cursor.ahead[step]

    def draw(self, count: int) -> list[Task]:
        cursor, tasks = self._cursor, list[Task]()
        while len(tasks) < count:
            task = next(self._order)
            cursor.drawn += 1
            if rest := cursor.rests.pop(task.task_id, 0):
                cursor.rests |= {task.task_id: rest - 1} if rest > 1 else {}
                cursor.skipped += 1
            else:
                tasks.append(task)
        return tasks

    def learn(self, traces: Sequence[Trace], batch: Batch) -> None:
        """A group with one scored episode or none did not tie: it was lost."""
        cursor, trained = self._cursor, {row.sample.episode_id for row in batch.trained}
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
