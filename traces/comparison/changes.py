"""Compare two evaluations task by task, and by the tasks' fields. Pure functions."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, Self

from msgspec import Struct

from rolltap.core.errors import RolltapError
from rolltap.traces.comparison.results import Result

Outcome = Literal["lost", "won", "tied"]

FEW_KINDS = 20
CHANCE_LOSS = 1  # in tasks, net of those won
CHANCE_LOSS_AMONG_MANY = 4


class TaskChange(Struct, frozen=True):
    task_id: str
    first_message: str
    fields: dict[str, str]
    outcome: Outcome
    before: float  # the mean reward of its scored episodes
    after: float
    before_episode: str  # of several, the two that differ most in the direction of the change
    after_episode: str


class Tally(Struct, frozen=True):
    """The results of some tasks. Each task counts once, however many episodes it has."""

    tasks: int
    before: float
    after: float
    won: int
    lost: int

    @classmethod
    def of(cls, tasks: Sequence[TaskChange]) -> Self:
        return cls(
            tasks=len(tasks),
            before=fmean(task.before for task in tasks),
            after=fmean(task.after for task in tasks),
            won=sum(task.outcome == "won" for task in tasks),
            lost=sum(task.outcome == "lost" for task in tasks),
        )


class Changes(Struct, frozen=True):
    tasks: list[TaskChange]  # those that both sides scored
    unpaired: int  # tasks that only one side scored, or whose id names different content on each side
    binary: bool  # every reward is 0 or 1

    def ids(self, outcome: Outcome) -> list[str]:
        return [task.task_id for task in self.tasks if task.outcome == outcome]

    def fields(self) -> list[str]:
        return sorted({name for task in self.tasks for name in task.fields})

    def by(self, field: str) -> dict[str | None, Tally]:
        """Tally the tasks by their value of a field, the largest fall first. Those that lack it are under None."""
        if field not in self.fields():
            known = ", ".join(self.fields()) or "none"
            raise RolltapError(f"no task recorded a field {field!r}. The recorded fields are: {known}")
        groups = defaultdict(list)
        for task in self.tasks:
            groups[task.fields.get(field)].append(task)
        tallies = {value: Tally.of(tasks) for value, tasks in groups.items()}
        values = sorted(tallies, key=lambda value: (tallies[value].after - tallies[value].before, value or ""))
        return {value: tallies[value] for value in values}

    def grouping_fields(self) -> list[str]:
        """List the fields that sort the tasks into kinds, unlike an id or a constant.

        The one whose worst kind lost the most tasks comes first, so that a regression is seen. A small loss may be
        chance, above all among many kinds, and then the sets or the fewest kinds come first.
        """
        ranks = {}
        for field in self.fields():
            tallies = self.by(field).values()
            has_kinds = field == "set" or len(tallies) <= len(self.tasks) / 2
            if not has_kinds or len(tallies) < 2:
                continue
            net_loss = max(tally.lost - tally.won for tally in tallies)
            chance = CHANCE_LOSS if len(tallies) <= FEW_KINDS else CHANCE_LOSS_AMONG_MANY
            regression = net_loss if net_loss > chance else 0
            ranks[field] = (-regression, field != "set", len(tallies))
        return sorted(ranks, key=ranks.__getitem__)


def compare(before: Sequence[Result], after: Sequence[Result]) -> Changes:
    """Pair the tasks of two evaluations. A task is won if its mean reward rose."""
    earlier = _scored_by_task(before)
    later = _scored_by_task(after)
    tasks = [
        _change(task_id, earlier[task_id], results)
        for task_id, results in later.items()
        if task_id in earlier and _is_same_task(earlier[task_id][0], results[0])
    ]
    task_ids = {result.task_id for result in (*before, *after) if result.task_id}
    return Changes(
        tasks=tasks,
        unpaired=len(task_ids) - len(tasks),
        binary=all(result.reward in (0, 1, None) for result in (*before, *after)),
    )


def _scored_by_task(results: Sequence[Result]) -> dict[str, list[Result]]:
    by_task = defaultdict(list)
    for result in results:
        if result.task_id and result.reward is not None:
            by_task[result.task_id].append(result)
    return by_task


def _is_same_task(one: Result, other: Result) -> bool:
    """An id may be a row's number, which names another task in another run."""
    return one.task_digest is None or other.task_digest is None or one.task_digest == other.task_digest


def _reward(result: Result) -> float:
    assert result.reward is not None
    return result.reward


def _change(task_id: str, earlier: Sequence[Result], later: Sequence[Result]) -> TaskChange:
    before = fmean(map(_reward, earlier))
    after = fmean(map(_reward, later))
    outcome: Outcome
    if math.isclose(before, after):
        outcome, first, second = "tied", earlier[0], later[0]
    elif after > before:
        outcome, first, second = "won", min(earlier, key=_reward), max(later, key=_reward)
    else:
        outcome, first, second = "lost", max(earlier, key=_reward), min(later, key=_reward)
    return TaskChange(
        task_id=task_id,
        first_message=second.first_message,
        fields=first.fields | second.fields,
        outcome=outcome,
        before=before,
        after=after,
        before_episode=first.episode_id,
        after_episode=second.episode_id,
    )
