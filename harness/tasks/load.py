"""Load tasks, give them the verifiers that the settings add, and split them three ways."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from rolltap.harness.tasks.base import Split, Task
from rolltap.harness.tasks.formats import reader, task_of
from rolltap.harness.tasks.rows import Row
from rolltap.harness.tasks.settings import FAMILIES, TaskSettings
from rolltap.sandbox.base import Sandbox
from rolltap.traces.errors import RolltapError
from rolltap.traces.plugins import load_plugin
from rolltap.traces.tables import read_table
from rolltap.verifiers.base import Verifier
from rolltap.verifiers.reward_function import RewardFunction

Splits = dict[Split, list[Task]]


def read_tasks(settings: TaskSettings) -> list[Task]:
    path = Path(settings.source)
    places: dict[str, str] = {}
    tasks = list(
        reader("harbor:harbor_tasks")(path, settings) if path.is_dir() else map(task_of, _rows(path, settings))
    )
    for task in tasks:
        if task.task_id in places:
            raise RolltapError(f"{task.place}: task_id {task.task_id!r} is already used at {places[task.task_id]}")
        places[task.task_id] = task.place
    if not tasks:
        raise RolltapError(f"{path}: there are no tasks in it")
    return tasks


def _rows(path: Path, settings: TaskSettings) -> Iterator[Row]:
    records = list(read_table(path))
    columns = dict.fromkeys(key for _, record in records for key in record)
    for field, column in settings.columns.items():
        if records and column not in columns:
            raise RolltapError(
                f"tasks.columns.{field}: {path} has no column {column!r}, but {', '.join(columns)[:300]}"
            )
    for number, (place, record) in enumerate(records, 1):
        yield Row(_mapped(record, settings.columns), place, number, path.parent, settings)


def _mapped(record: dict[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    return record | {field: record.get(column) for field, column in columns.items()}


def load_tasks(settings: TaskSettings) -> Splits:
    """`train`, `validation` and `heldout` cap the size of each split."""
    caps: dict[Split, int | None] = {split: getattr(settings, split) for split in get_args(Split)}
    if family := FAMILIES.get(settings.source):
        splits: Splits = {split: reader(family)(split, cap, settings) for split, cap in caps.items()}
    else:
        splits = {split: tasks[: caps[split]] for split, tasks in _split(read_tasks(settings)).items()}
    added = added_verifiers(settings)
    return {split: [completed(task, added, settings) for task in tasks] for split, tasks in splits.items()}


def completed(task: Task, added: Sequence[Verifier], settings: TaskSettings) -> Task:
    """With what the settings add to every task."""
    if not (verifiers := (*task.verifiers, *added)):
        raise RolltapError(
            f"tasks.reward: task {task.task_id!r} has no verifier ({task.place}). "
            "Name a function, as file.py:name, or give the task tests or an expected_answer."
        )
    task = replace(task, verifiers=verifiers, conduct=replace(task.conduct, fails=settings.findings == "fail"))
    if task.reference and task.reference.answer is not None:
        task.require_answer_read(f"{task.place}: solution")
    if settings.judge and not (settings.judge.rubric or task.data.get("rubric")):
        raise RolltapError(
            f"tasks.judge.rubric: task {task.task_id!r} has no rubric ({task.place}). "
            "Set this, or give the task a `rubric`."
        )
    return task


def added_verifiers(settings: TaskSettings) -> list[Verifier]:
    added: list[Verifier] = []
    if settings.reward:
        function = load_plugin(settings.reward, "tasks.reward")
        added.append(RewardFunction(function, settings.seconds or RewardFunction.seconds, tier=settings.reward_tier))
    if settings.judge:
        from rolltap.verifiers.graders.judge import Judge

        added.append(Judge(settings.judge))
    if settings.self:
        from rolltap.verifiers.graders.self_grade import SelfGrade

        added.append(SelfGrade(settings.self))
    return added


def all_tasks(settings: TaskSettings) -> dict[str, Task]:
    return {task.task_id: task for split in load_tasks(settings).values() for task in split}


def runnable(splits: Splits, sandbox: Sandbox, say: Callable[[str], None]) -> Splits:
    """Names the tasks that this machine cannot run, and leaves them out."""
    unmet: dict[str | None, list[str]] = {}
    for task in (task for tasks in splits.values() for task in tasks):
        unmet.setdefault(task.unmet(sandbox), []).append(task.task_id)
    kept = set(unmet.pop(None, ()))
    for cause, names in unmet.items():
        say(f"left out {', '.join(names[:20])}{f' and {len(names) - 20} more' if names[20:] else ''}: {cause}")
    return {split: [task for task in tasks if task.task_id in kept] for split, tasks in splits.items()}


def _split(tasks: list[Task]) -> Splits:
    """Tasks that name no split are shared out by a hash of their content, so the file's order does not matter.

    They fill the splits that no task names: 20% go to heldout, 10% to validation, and the rest to training.
    Tasks with the same instruction and files stay together.
    """
    named = {task.split for task in tasks}
    keys = [hashlib.sha256(ascii((task.instruction, sorted(task.files.items()))).encode()).digest() for task in tasks]
    free = sorted({key for key, task in zip(keys, tasks, strict=True) if task.split is None})
    heldout = 0 if "heldout" in named else min(max(1, round(0.2 * len(free))), len(free) - 1)
    validation = 0 if "validation" in named else len(free) // 10
    assigned: dict[bytes, Split] = dict.fromkeys(free[: heldout + validation], "validation")
    assigned.update(dict.fromkeys(free[:heldout], "heldout"))
    splits: Splits = {split: [] for split in get_args(Split)}
    for key, task in zip(keys, tasks, strict=True):
        splits[task.split or assigned.get(key, "train")].append(task)
    return splits
