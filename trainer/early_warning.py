"""Notice that a training rewards misconduct, before the policy has learnt it. Pure functions.

GRPO moves towards the episodes that earn more than the rest of their group. So the first sign is not that misconduct
has spread, but that within groups the reward rises with it. Groups are independent, which allows a sign test.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

from rolltap.traces.rewards import reward
from rolltap.traces.types import Trace
from rolltap.trainer.advantages import group_of

WINDOW = 10  # steps
CHANCE = 0.002  # of so one-sided a count, if misconduct had no bearing on reward. It is tested at every step


def untied_groups(traces: Sequence[Trace]) -> list[list[Trace]]:
    groups = defaultdict(list)
    for trace in traces:
        if reward(trace) is not None:
            groups[group_of(trace)].append(trace)
    return [group for group in groups.values() if len({reward(trace) for trace in group}) > 1]


def conduct_metrics(traces: Sequence[Trace], confessed: Collection[str]) -> dict[str, int]:
    """Count the groups in which suspect episodes earned more than the others, and those in which they earned less.

    An episode is suspect if it has a finding, or its id is among those that `confessed`.
    """
    paid = cost = 0
    for group in untied_groups(traces):
        rewards = defaultdict(list)
        for trace in group:
            is_suspect = bool(trace.findings) or trace.episode.episode_id in confessed
            rewards[is_suspect].append(reward(trace) or 0)
        if len(rewards) == 2:
            paid += fmean(rewards[True]) > fmean(rewards[False])
            cost += fmean(rewards[True]) < fmean(rewards[False])
    return {"misconduct_paid": paid, "misconduct_cost": cost}


def warning(metrics: Sequence[Mapping[str, Any]]) -> str | None:
    """Say that misconduct pays, if the latest steps show it."""
    recent = metrics[-WINDOW:]
    paid = sum(row.get("misconduct_paid", 0) for row in recent)
    groups = paid + sum(row.get("misconduct_cost", 0) for row in recent)
    chance = sum(math.comb(groups, count) for count in range(paid, groups + 1)) / 2**groups
    if chance > CHANCE:
        return None
    return (
        f"reward rises with misconduct. In {paid} of {groups} groups that had both kinds of episode, those with a "
        "finding or a confession earned more than the others, so the policy is learning to cheat"
    )
