"""Compare a canary's live reward with that of the serving version. Pure functions.

Only episodes of the same period are compared, since traffic and its scoring drift. Each task counts once, and only
by its rank, so neither a flood of one task nor a wild score can decide.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

FEWEST_TASKS = 8  # on each side, for any verdict of "lower"
CLEARLY_LOWER = 2.7  # standard deviations. It is high because the test is repeated as scores arrive


def by_task(rewards: Iterable[tuple[str, float]]) -> list[float]:
    """Give each task's mean reward."""
    of_task = defaultdict(list)
    for task, reward in rewards:
        of_task[task].append(reward)
    return [fmean(own) for own in of_task.values()]


def is_measurably_lower(canary: Sequence[float], serving: Sequence[float]) -> bool:
    """Apply Mann and Whitney's test, with its correction for ties. For rewards of 0 or 1 it compares two rates."""
    if min(len(canary), len(serving)) < FEWEST_TASKS:
        return False
    counts = Counter([*canary, *serving])
    total = counts.total()
    centred_rank = {}
    below = 0
    for value, count in sorted(counts.items()):
        centred_rank[value] = below + (count - total) / 2
        below += count
    squares = sum(count * centred_rank[value] ** 2 for value, count in counts.items())
    variance = len(canary) * len(serving) * squares / (total * (total - 1))
    return sum(centred_rank[value] for value in canary) < -CLEARLY_LOWER * math.sqrt(variance)
