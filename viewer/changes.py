"""The page's view of what changed between two evaluations. Pure functions."""

from pathlib import Path
from typing import Any, NamedTuple, get_args

from msgspec.structs import asdict

from rolltap.traces.comparison.changes import Outcome, Tally, compare
from rolltap.traces.comparison.results import Result
from rolltap.viewer.requests import Query

TASKS_SHOWN = 300


class Side(NamedTuple):
    name: str | None  # None if the run has no such evaluation yet
    labels: dict[str, str]  # of all the run's evaluations, by name
    results: list[Result]
    left: float  # the share of its episodes that are still to be read
    problems: dict[Path, str]  # its run's damaged files


def changes_view(before: Side, after: Side, query: Query) -> dict[str, Any]:
    """Tally the tasks by one field, and list those that the query chooses: by default, all that were won or lost."""
    left = max(before.left, after.left)
    view = {
        "before": {"name": before.name, "labels": list(before.labels.items())},
        "after": {"name": after.name, "labels": list(after.labels.items())},
        "left": left,
        "more": bool(left),
    }
    changes = compare(before.results, after.results)
    if left or not changes.tasks:
        return view

    grouping = changes.grouping_fields()
    field = query.get("field") or next(iter(grouping), None)
    tallies = changes.by(field) if field else {}

    tasks = changes.tasks
    if field and ("value" in query or "unknown" in query):
        tasks = [task for task in tasks if task.fields.get(field) == query.get("value")]
    if "task" in query:
        tasks = [task for task in tasks if task.task_id == query["task"]]
    elif "outcome" not in query:
        tasks = [task for task in tasks if task.outcome != "tied"]
    elif query["outcome"] != "any":
        tasks = [task for task in tasks if task.outcome == query["outcome"]]
    tasks = sorted(tasks, key=lambda task: get_args(Outcome).index(task.outcome))

    return view | {
        "total": Tally.of(changes.tasks),
        "unpaired": changes.unpaired,
        "field": field,
        "fields": list(dict.fromkeys([*grouping, *changes.fields()])),
        "kinds": [{"value": value, **asdict(tally)} for value, tally in tallies.items()],
        "tasks": tasks[:TASKS_SHOWN],
        "matching": len(tasks),
    }
