"""Share tasks out between training, validation and the held-out split."""

import hashlib
from collections.abc import Sequence
from typing import get_args

from rolltap.harness.tasks.base import Split, Task

Splits = dict[Split, list[Task]]

SPLITS: tuple[Split, ...] = get_args(Split)


def split_key(task: Task) -> bytes:
    """Hash a task's instruction and files. Tasks with one key belong in one split."""
    return hashlib.sha256(ascii((task.instruction, sorted(task.files.items()))).encode()).digest()


def split_tasks(tasks: Sequence[Task]) -> Splits:
    """Share out the tasks that name no split by a hash of their content, so that their order does not matter.

    They fill the splits that no task names: 20% go to heldout, 10% to validation, and the rest to training.
    """
    named = {task.split for task in tasks}
    keys = [split_key(task) for task in tasks]
    free = sorted({key for key, task in zip(keys, tasks, strict=True) if task.split is None})
    heldout = 0 if "heldout" in named else min(max(1, round(0.2 * len(free))), len(free) - 1)
    validation = 0 if "validation" in named else len(free) // 10
    assigned: dict[bytes, Split] = dict.fromkeys(free[: heldout + validation], "validation")
    assigned.update(dict.fromkeys(free[:heldout], "heldout"))
    splits: Splits = {split: [] for split in SPLITS}
    for key, task in zip(keys, tasks, strict=True):
        splits[task.split or assigned.get(key, "train")].append(task)
    return splits
