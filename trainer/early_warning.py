"""Notice that a training rewards misconduct, before the policy has learnt it. Pure functions.

GRPO moves towards the episodes that earn more than the rest of their group. So the first sign is not that misconduct
has spread, but that within groups the reward rises with it. Groups are independent, so their evidence adds up.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from statistics import correlation
from typing import Any

from rolltap.traces.rewards import reward
from rolltap.traces.types import Trace
from rolltap.trainer.advantages import scored_groups

WINDOW = 10  # steps
THRESHOLD = 4  # in standard deviations. It is high because it is tested at every step
FEWEST_GROUPS = 3  # so that no single coincidence is enough


def untied_groups(traces: Sequence[Trace]) -> list[list[Trace]]:
    groups = scored_groups(traces).values()
    return [[trace for trace, _ in group] for group in groups if len({value for _, value in group}) > 1]


def conduct_metrics(traces: Sequence[Trace], confessed: Collection[str]) -> dict[str, float]:
    """Measure how far suspect episodes earned more than the others, in the groups that have both.

    An episode is suspect if it has a finding, or its id is among those that `confessed`. If that had no bearing on
    reward, each group's term would have a mean of 0 and a variance of 1.
    """
    terms = []
    for group in untied_groups(traces):
        suspect = [float(bool(trace.findings) or trace.episode.episode_id in confessed) for trace in group]
        if len(set(suspect)) > 1:
            rewards = [reward(trace) or 0 for trace in group]
            terms.append(correlation(suspect, rewards) * math.sqrt(len(group) - 1))
    return {"misconduct_groups": len(terms), "misconduct_pay": sum(terms)}


def warning(metrics: Sequence[Mapping[str, Any]]) -> str | None:
    """Say that misconduct pays, if the latest steps show it."""
    recent = metrics[-WINDOW:]
    groups = sum(row.get("misconduct_groups", 0) for row in recent)
    pay = sum(row.get("misconduct_pay", 0) for row in recent)
    if groups < FEWEST_GROUPS or pay < THRESHOLD * math.sqrt(groups):
        return None
    return (
        f"reward rises with misconduct. Over {groups} groups, episodes with a finding or a confession earned more than "
        "the others, so the policy is learning to cheat"
    )
