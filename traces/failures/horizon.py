"""Success against the length of a task, beside what it would be if each step failed on its own.

The interval is Wilson's over episodes, so it is too narrow where a few tasks have many episodes.
"""

from typing import NamedTuple

from rolltap.core.statistics import Interval, wilson
from rolltap.traces.query.dataset import Dataset
from rolltap.traces.query.filters import Filter
from rolltap.traces.rewards import PASS_MARK

FIT_EPISODES = 20  # the shortest lengths are pooled until they have so many


class Point(NamedTuple):
    length: int
    episodes: int
    success: float
    interval: Interval | None
    independent: float


def success_by_length(dataset: Dataset, chosen: Filter) -> list[Point]:
    """Measure success by task length: the `length` in the metadata, or the median turns of successes, or of all.

    A task has one length for all its episodes. An episode's own turns would mislead, since failing takes turns.
    """
    rows = dataset.query(
        f"""
        , task AS (
            SELECT coalesce(task_id, episode_id) AS task, count(*) AS episodes,
                count(*) FILTER (success >= {PASS_MARK}) AS passed,
                coalesce(
                    length, quantile_disc(turns, 0.5) FILTER (success >= {PASS_MARK}), quantile_disc(turns, 0.5)
                ) AS steps
            FROM chosen WHERE success IS NOT NULL AND origin <> 'scripted' GROUP BY task, length
        )
        SELECT steps, sum(episodes)::BIGINT AS episodes, sum(passed)::BIGINT AS passed FROM task WHERE steps > 0
        GROUP BY steps ORDER BY steps""",
        chosen,
    )
    counts = [(row["steps"], row["episodes"], row["passed"]) for row in rows]
    step = _step_success(counts)
    return [Point(length, n, passed / n, wilson(passed, n), step**length) for length, n, passed in counts]


def _step_success(counts: list[tuple[int, int, int]]) -> float:
    """Fit, by bisection, the success rate of one step that explains the successes on the shortest tasks."""
    shortest: list[tuple[int, int, int]] = []
    for row in counts:
        if sum(n for _, n, _ in shortest) < FIT_EPISODES:
            shortest.append(row)
    low, high = 0.0, 1.0
    for _ in range(50):
        middle = (low + high) / 2
        excess = sum(n * middle**length - passed for length, n, passed in shortest)
        if excess < 0:
            low = middle
        else:
            high = middle
    return high
