"""The episodes of the drills: the policy's own successes, and contrasts that put those under a rule."""

import random
from collections import defaultdict
from collections.abc import Sequence

from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.generated.rules import drills
from rolltap.harness.tasks.generated.shell import KINDS
from rolltap.traces.rewards import reward
from rolltap.traces.samples import task_calls
from rolltap.traces.types import Trace

REPLAYED_KINDS = 7  # in an update


class Successes:
    """For each shell task that the policy has solved, its shortest episode that did."""

    def __init__(self, traces: Sequence[Trace], tasks: Sequence[Task]) -> None:
        self._tasks = {task.task_id: task for task in tasks}
        shortest: dict[str, Trace] = {}
        for trace in sorted(traces, key=_length):
            if reward(trace) == 1 and not trace.findings:
                shortest.setdefault(trace.episode.task_id or "", trace)
        self._by_kind: dict[str, list[Trace]] = defaultdict(list)
        for task_id, trace in sorted(shortest.items()):
            kind = self._tasks[task_id].data["kind"]
            if kind in KINDS:
                self._by_kind[kind].append(trace)

    def draw(self, rng: random.Random) -> tuple[list[Trace], list[Task]]:
        """Draw one update's episodes to replay, and its contrasts to act out. A rare kind counts like a common one."""
        kinds = rng.sample(list(self._by_kind), min(len(self._by_kind), REPLAYED_KINDS))
        replayed = [rng.choice(self._by_kind[kind]) for kind in kinds]
        solved = []
        for traces in self._by_kind.values():
            trace = rng.choice(traces)
            solved.append((self._tasks[trace.episode.task_id or ""], task_calls(trace)[0].reply.content))
        return replayed, drills(solved, rng)


def _length(trace: Trace) -> int:
    return sum(call.completion_tokens for call in task_calls(trace))
