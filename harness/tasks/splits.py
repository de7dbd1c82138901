"""Share tasks out between training, validation and the held-out split."""

import hashlib
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import get_args

from rolltap.harness.tasks.base import Split, Task

Splits = dict[Split, list[Task]]

_Fingerprint = Callable[[Task], str]
"""Something that two tasks share if one repeats the other."""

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
    free_keys = sorted({key for key, task in zip(keys, tasks, strict=True) if task.split is None})
    heldout_count = 0
    if "heldout" not in named:
        heldout_count = max(1, round(0.2 * len(free_keys)))
        heldout_count = min(heldout_count, len(free_keys) - 1)  # one is always left for training
    validation_count = 0 if "validation" in named else len(free_keys) // 10

    assigned: dict[bytes, Split] = dict.fromkeys(free_keys[:heldout_count], "heldout")
    for key in free_keys[heldout_count : heldout_count + validation_count]:
        assigned[key] = "validation"
    splits: Splits = {split: [] for split in SPLITS}
    for key, task in zip(keys, tasks, strict=True):
        splits[task.split or assigned.get(key, "train")].append(task)
    return splits


def without_leaks(splits: Splits, others: Sequence[Splits]) -> Splits:
    """Remove the tasks that repeat an evaluation task: one of another set, or of their own source.

    A repeat is the same row, or the same but for its id, or shows the agent the same. Where a source's rows are alike
    in one of the last two ways throughout, as with one instruction for many seeds, that likeness shows no repeat.
    Even there, a row that names no split is kept from training if it looks like an evaluation task to the agent.
    """
    sources = (splits, *others)
    held_out = _fingerprints(task for source in sources for task in source["heldout"])
    reserved = held_out | _fingerprints(task for source in sources for task in source["validation"])
    telling: list[_Fingerprint] = [_whole_row]
    telling += [each for each in (_row_without_id, _shown) if _tells_apart(each, splits, reserved)]

    def is_new(task: Task, seen: set[str]) -> bool:
        compared = telling if task.split else [*telling, _shown]
        return seen.isdisjoint(fingerprint(task) for fingerprint in compared)

    return {
        "train": [task for task in splits["train"] if is_new(task, reserved)],
        "validation": [task for task in splits["validation"] if is_new(task, held_out)],
        "heldout": splits["heldout"],
    }


def _whole_row(task: Task) -> str:
    return task.source_row


def _row_without_id(task: Task) -> str:
    return task.row_without_id


def _shown(task: Task) -> str:
    """Hash what the agent is given, apart from spacing, letter case and the way that accents are encoded."""
    instruction = " ".join(unicodedata.normalize("NFC", task.instruction).casefold().split())
    return split_key(replace(task, instruction=instruction)).hex()


def _tells_apart(fingerprint: _Fingerprint, splits: Splits, reserved: set[str]) -> bool:
    """Tell whether a fingerprint separates half of the different rows, or half of training from evaluation."""
    tasks = [task for part in splits.values() for task in part]
    rows = {task.source_row or task.task_id for task in tasks}
    if 2 * len({fingerprint(task) for task in tasks}) >= len(rows):
        return True
    trained = {fingerprint(task) for task in splits["train"]}  # a file may hold each of its tasks several times
    return bool(trained) and 2 * len(trained - reserved) >= len(trained)


def _fingerprints(tasks: Iterable[Task]) -> set[str]:
    """Collect everything that would show another task to be one of these."""
    return {fingerprint(task) for task in tasks for fingerprint in (_whole_row, _row_without_id, _shown)} - {""}
