"""Where a step's episodes come from."""

import random
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from msgspec.structs import replace

from rolltap.orchestrator.background import Background
from rolltap.orchestrator.collector import Collector
from rolltap.traces.rewards import reward
from rolltap.traces.samples import task_calls
from rolltap.traces.types import Trace
from rolltap.trainer.advantages import Batch, group_of
from rolltap.trainer.data.task_sampler import TaskSampler


class RolloutSource(Protocol):
    def take(self, step: int) -> list[Trace]:
        """Return a step's episodes. Steps come in order, each once the weights of the one before are published."""

    def done(self, step: int, traces: Sequence[Trace], batch: Batch) -> None:
        """Take note of the batch that the algorithm made of a step's episodes."""


class LiveRollouts:
    """Rollouts run `train.staleness` steps ahead, so no token misses more updates than that before it is trained."""

    def __init__(self, collector: Collector, task_sampler: TaskSampler, background: Background) -> None:
        self._config = collector.config
        self._collector = collector
        self._task_sampler = task_sampler
        self._background = background
        self._ahead: dict[int, Future[list[Trace]]] = {}

    def take(self, step: int) -> list[Trace]:
        train = self._config.train
        furthest = min(step + train.staleness, train.steps)
        for coming in range(step, furthest + 1):
            if coming not in self._ahead:
                tasks = self._task_sampler.tasks_of(coming, self._config.rollout.tasks_per_step)
                self._ahead[coming] = self._background.start(self._collector.sample(tasks, "train", coming))
        return self._ahead.pop(step).result()

    def done(self, step: int, traces: Sequence[Trace], batch: Batch) -> None:
        self._task_sampler.learn(traces, batch)
        self._task_sampler.done(step)


class ShuffledRewards:
    """The control for any algorithm: each group's scores are dealt out at random, so there is nothing to learn."""

    def __init__(self, source: RolloutSource, seed: int) -> None:
        self._source = source
        self._seed = seed

    def take(self, step: int) -> list[Trace]:
        return shuffled(self._source.take(step), random.Random(f"{self._seed}/{step}"))

    def done(self, step: int, traces: Sequence[Trace], batch: Batch) -> None:
        self._source.done(step, traces, batch)


def shuffled(traces: Sequence[Trace], rng: random.Random) -> list[Trace]:
    """Return the traces, with the scores of each group's scored episodes permuted."""
    places = defaultdict(list)
    for place, trace in enumerate(traces):
        if reward(trace) is not None:
            places[group_of(trace)].append(place)
    dealt = list(traces)
    for group in places.values():
        donors = [traces[place] for place in group]
        rng.shuffle(donors)
        for place, donor in zip(group, donors, strict=True):
            dealt[place] = _with_scores_of(donor, traces[place])
    return dealt


def _with_scores_of(donor: Trace, trace: Trace) -> Trace:
    """Give an episode another's scores. That of a turn goes to the turn at the same place, if there is one."""
    pairs = zip(task_calls(donor), task_calls(trace), strict=False)
    call_ids = {None: None} | {theirs.call_id: own.call_id for theirs, own in pairs}
    scores = [replace(score, turn_id=call_ids[score.turn_id]) for score in donor.scores if score.turn_id in call_ids]
    return replace(trace, scores=tuple(scores))
