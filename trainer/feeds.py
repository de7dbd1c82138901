"""Where a step's episodes come from."""

import random
from concurrent.futures import Future
from typing import Protocol

from rolltap.traces.types import Trace
from rolltap.trainer.advantages import Batch, build_batch
from rolltap.trainer.background import Background
from rolltap.trainer.collector import Collector
from rolltap.trainer.schedule import Schedule


class Feed(Protocol):
    def take(self, step: int) -> tuple[list[Trace], Batch]:
        """Steps come in order. The weights of the one before have been published."""


class LiveFeed:
    """Rollouts run `train.staleness` steps ahead, so no token misses more updates than that before it is trained."""

    def __init__(self, episodes: Collector, schedule: Schedule, background: Background) -> None:
        self._config = episodes.config
        self._episodes, self._schedule, self._background = episodes, schedule, background
        self._ahead: dict[int, Future[list[Trace]]] = {}

    def take(self, step: int) -> tuple[list[Trace], Batch]:
        train = self._config.train
        for coming in range(step, min(step + train.staleness, train.steps) + 1):
            if coming not in self._ahead:
                tasks = self._schedule.tasks_of(coming, self._config.rollout.tasks_per_step)
                self._ahead[coming] = self._background.start(self._episodes.sample(tasks, "train", coming))
        traces = self._ahead.pop(step).result()
        batch = build_batch(traces, random.Random(f"{self._config.seed}/{step}") if train.shuffle_rewards else None)
        self._schedule.learn(traces, batch)
        self._schedule.done(step)
        return traces, batch
