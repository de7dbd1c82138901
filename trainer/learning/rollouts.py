"""Make steps of the traffic: a `RolloutSource` that waits until enough episodes have arrived.

Traffic has no groups. Episodes of a task that repeats are one. All the others of a step are compared with each other,
which is REINFORCE with the batch's mean as its baseline: that is sound, since no episode's actions move another's
reward. The loss corrects for older weights by its ratio to the sampler's log-probabilities.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from rolltap.core.terminal import counted, say
from rolltap.orchestrator.config import RolloutSettings
from rolltap.traces.rewards import deciding_tier
from rolltap.traces.samples import task_calls
from rolltap.traces.types import Trace
from rolltap.trainer.advantages import Batch
from rolltap.trainer.learning.traffic import SURPLUS, TOO_OLD, WAITING, Arrival, Traffic, as_scored, trained_fate

POLL_SECONDS = 0.5

Rank = Callable[[Sequence[Sequence[Trace]]], list[Trace]]


class TrafficRollouts:
    def __init__(
        self,
        traffic: Traffic,
        settings: RolloutSettings,
        between_steps: Callable[[], Collection[int]],
        rank: Rank | None = None,
    ) -> None:
        """`between_steps` is called before each look at the traffic. It returns the versions that are recent enough."""
        self._traffic = traffic
        self._settings = settings
        self._between_steps = between_steps
        self._rank = rank
        self._surplus = 0  # since the last step
        self._has_warned = False

    def take(self, step: int) -> list[Trace]:
        while True:
            groups = self._read(self.choose(recent=self._between_steps()))
            if groups:
                traces = self._rank(groups) if self._rank else [trace for group in groups for trace in group]
                tasks = {trace.episode.episode_id: str(task) for task, group in enumerate(groups) for trace in group}
                return _grouped(traces, tasks)
            time.sleep(POLL_SECONDS)

    def done(self, step: int, traces: Sequence[Trace], batch: Batch) -> None:
        """The commit of the step records which episodes it took."""

    def choose(self, recent: Collection[int]) -> list[list[Arrival]]:
        """Choose a step's episodes by task, the newest first, or none if too few wait.

        A task gets no more of a step than in a training, so a client that floods one has no more say than that.
        """
        traffic = self._traffic
        share = self._settings.group_size
        by_task: defaultdict[str, list[Arrival]] = defaultdict(list)
        for arrival in sorted(traffic.waiting, key=lambda arrival: arrival.started_at, reverse=True):
            if arrival.version not in recent:
                traffic.settle(arrival, TOO_OLD)
            elif len(by_task[arrival.task]) == share:
                traffic.settle(arrival, SURPLUS)
                self._surplus += 1
            else:
                by_task[arrival.task].append(arrival)

        chosen = []
        missing = size = self._settings.tasks_per_step * share
        for group in by_task.values():
            chosen.append(group)
            missing -= len(group)
            if missing <= 0:
                self._surplus = 0
                return chosen
        if self._surplus >= size:
            self._warn_of_few_tasks(len(chosen))
        return []

    def _read(self, chosen: Sequence[Sequence[Arrival]]) -> list[list[Trace]]:
        by_task = defaultdict(list)
        for arrival, whole in self._traffic.traces([arrival for group in chosen for arrival in group]):
            trace = as_scored(whole)
            fate = self._traffic.fate_of(trace)  # it may have gone on since it was admitted
            if fate == WAITING:
                by_task[arrival.task].append(trace)
                arrival.trained_turns = len(task_calls(trace))
                fate = trained_fate(arrival, whole)
            self._traffic.settle(arrival, fate)
        return list(by_task.values())

    def _warn_of_few_tasks(self, tasks: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            say(
                f"warning: the traffic repeats {counted(tasks, 'task')}, too few to fill a step. Lower "
                "rollout.tasks_per_step, or if they only open alike, open each episode with its own task_id."
            )


def _grouped(traces: Sequence[Trace], tasks: dict[str, str]) -> list[Trace]:
    """Give each episode its group. Rewards of different tiers are never compared."""
    keys = [(deciding_tier(trace.scores), tasks[trace.episode.episode_id]) for trace in traces]
    sizes = Counter(keys)
    grouped = []
    for trace, (tier, task) in zip(traces, keys, strict=True):
        group_id = f"{tier}/{task if sizes[tier, task] > 1 else 'single'}"
        grouped.append(replace(trace, episode=replace(trace.episode, group_id=group_id)))
    return grouped
