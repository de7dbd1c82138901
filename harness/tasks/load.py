"""Load tasks, and split them three ways."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import get_args

from pydantic import Field, ValidationInfo, field_validator

from rolltap.harness.tasks.base import Split, Task
from rolltap.harness.tasks.formats import FORMATS
from rolltap.harness.tasks.shell import shell_tasks
from rolltap.traces.errors import RolltapError
from rolltap.traces.files import read_records
from rolltap.traces.plugins import Reference, load_plugin
from rolltap.traces.settings import Settings, beside_config
from rolltap.verifiers.reward_function import RewardFunction

SHELL = "shell"
SHELL_COUNTS: dict[Split, int] = {"train": 1800, "validation": 108, "heldout": 225}


class TaskSettings(Settings):
    source: str = SHELL
    reward: Reference | None = None
    train: int | None = Field(default=None, ge=1)
    validation: int | None = Field(default=None, ge=0)
    heldout: int | None = Field(default=None, ge=1)

    @field_validator("source")
    @classmethod
    def _anchored(cls, source: str, info: ValidationInfo) -> str:
        return source if source == SHELL else str(beside_config(source, info))


def read_tasks(path: Path) -> list[Task]:
    tasks = []
    places: dict[str, str] = {}
    for number, (place, row) in enumerate(read_records(path), 1):
        parse = next((parse for key, parse in FORMATS.items() if key in row), None)
        if not parse:
            raise RolltapError(f"{place}: a task needs an `instruction`, or HumanEval's or MBPP's fields")
        task = parse(row, place, number)
        if task.task_id in places:
            raise RolltapError(f"{place}: task_id {task.task_id!r} is already used at {places[task.task_id]}")
        places[task.task_id] = place
        tasks.append(task)
    if not tasks:
        raise RolltapError(f"{path}: there are no tasks in it")
    return tasks


def load_tasks(settings: TaskSettings) -> dict[Split, list[Task]]:
    """`train`, `validation` and `heldout` cap the size of each split."""
    caps: dict[Split, int | None] = {split: getattr(settings, split) for split in get_args(Split)}
    if settings.source == SHELL:
        splits = {split: shell_tasks(split, SHELL_COUNTS[split] if cap is None else cap) for split, cap in caps.items()}
    else:
        splits = {split: tasks[: caps[split]] for split, tasks in _split(read_tasks(Path(settings.source))).items()}
    if settings.reward:
        verifier = RewardFunction(load_plugin(settings.reward, "tasks.reward"))
        return {split: [replace(t, verifiers=(*t.verifiers, verifier)) for t in ts] for split, ts in splits.items()}
    if bare := next((task for tasks in splits.values() for task in tasks if not task.verifiers), None):
        raise RolltapError(f"tasks.reward: task {bare.task_id!r} has no verifier. Name a function, as file.py:name.")
    return splits


def _split(tasks: list[Task]) -> dict[Split, list[Task]]:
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
    splits: dict[Split, list[Task]] = {split: [] for split in get_args(Split)}
    for key, task in zip(keys, tasks, strict=True):
        splits[task.split or assigned.get(key, "train")].append(task)
    return splits
