"""The values that a user can pick from, for each filter that has few."""

from collections.abc import Sequence

from rolltap.traces.query.dataset import Dataset
from rolltap.traces.query.filters import CHOICES

MOST = 200  # of one filter

_TASK_PREFIXES = """
    , task AS (SELECT DISTINCT string_split(task_id, '/') AS parts FROM chosen)
    , prefix AS (SELECT array_to_string(parts[:depth], '/') AS value, depth FROM task, range(1, len(parts)) AS r(depth))
    SELECT value FROM prefix WHERE value <> '' GROUP BY value, depth ORDER BY depth, count(*) DESC, value"""
_PHASES = "SELECT phase AS value FROM chosen WHERE phase <> '' GROUP BY phase ORDER BY min(started_at), phase"
_STEPS = "SELECT DISTINCT step AS value FROM chosen WHERE step >= 0 ORDER BY step"


def choices(dataset: Dataset) -> dict[str, Sequence[str | int]]:
    """List the fixed choices, and this folder's phases, steps and prefixes of task ids."""

    def values(select: str) -> list[str | int]:
        return [row["value"] for row in dataset.query(select)]

    return {
        **CHOICES,
        "phase": values(f"{_PHASES} LIMIT {MOST}"),
        "task": sorted(values(f"{_TASK_PREFIXES} LIMIT {MOST}")),
        "step": values(_STEPS),
    }
