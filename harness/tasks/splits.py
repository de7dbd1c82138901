"""Share tasks out between training, validation and the held-out split."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import get_args

from rolltap.harness.tasks.base import Split, Task

Splits = dict[Split, list[Task]]

SPLITS: tuple[Split, ...] = get_args(Split)


def split_key(task: Task) -> bytes:
    """Hash a task's instruction and starting workspace. Tasks with one key belong in one split."""
    content: tuple[object, ...] = (task.instruction, sorted(task.files.items()))
    if task.setup:
        content += (task.setup,)
    return hashlib.sha256(ascii(content).encode()).digest()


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


def without_leaks(splits: Splits, others: Sequence[Splits]) -> Splits:
    """Remove the tasks that repeat an evaluation task: one of another set, or of their own source.

    A row that names its own split stays there, unless another set evaluates on it.
    """
    held_out_elsewhere = _keys(task for other in others for task in other["heldout"])
    reserved_elsewhere = held_out_elsewhere | _keys(task for other in others for task in other["validation"])
    reserved = reserved_elsewhere | _keys([*splits["validation"], *splits["heldout"]])

    def may_train(task: Task) -> bool:
        return _keys([task]).isdisjoint(reserved_elsewhere if task.split else reserved)

    return {
        "train": [task for task in splits["train"] if may_train(task)],
        "validation": [task for task in splits["validation"] if _keys([task]).isdisjoint(held_out_elsewhere)],
        "heldout": splits["heldout"],
    }


def _keys(tasks: Iterable[Task]) -> set[bytes | str]:
    """Collect what would show another task to be one of these: its content, or its row under other columns."""
    return {key for task in tasks for key in (split_key(task), task.source_row) if key}
