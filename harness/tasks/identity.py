"""Know a task by its content, since an id may be a row's number, or be given to another task later."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.base import SET, Task
from rolltap.harness.tasks.content import row_digest
from rolltap.harness.tasks.splits import Splits, split_key
from rolltap.traces.types import Trace

TASK_DIGEST = "task_digest"
"""In an episode's metadata: a digest of what the agent was given. It stays when only the verifiers change."""

ROW_DIGEST = "row_digest"
"""A digest of the whole row, which tells apart tasks that look the same to the agent."""

_BY_ID = "If the ids still name the same tasks, add --by-id"


def with_digests(task: Task, *, for_function: bool = False) -> Task:
    """Mark a task with the digests that its episodes will record. The user's function is given the whole row."""
    given = split_key(task).hex()
    whole = row_digest({"given": given, "row": row_digest(task.data)})
    digests = {TASK_DIGEST: whole if for_function else given[: len(whole)], ROW_DIGEST: whole}
    return replace(task, metadata={**task.metadata, **digests})


class TaskIndex:
    """Finds the task that a stored episode ran, wherever its row has moved to."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._by_id = {task.task_id: task for task in tasks}
        self._by_instruction: defaultdict[str, list[Task]] = defaultdict(list)
        self._by_digest: defaultdict[tuple[str, str], list[Task]] = defaultdict(list)
        for task in self._by_id.values():
            self._by_instruction[task.instruction.strip()].append(task)
            for kind in task.metadata.keys() & {TASK_DIGEST, ROW_DIGEST}:
                self._by_digest[kind, task.metadata[kind]].append(task)

    def task_of(self, trace: Trace) -> Task:
        """Find an episode's task. Raises with the cause if there is none, or several."""
        metadata = json.loads(trace.episode.metadata)
        named = self.with_id(trace.episode.task_id or "", metadata.get(SET))
        if TASK_DIGEST in metadata:
            same_row = self._by_digest.get((ROW_DIGEST, str(metadata.get(ROW_DIGEST))))
            candidates = same_row or self._by_digest.get((TASK_DIGEST, str(metadata[TASK_DIGEST])), [])
        else:
            prompt = _prompt(trace)
            if named and not named.numbered and _shows(prompt, named.instruction.strip()):
                return named
            longest = max(self._instructions_in(prompt), key=len, default="")
            candidates = self._by_instruction.get(longest, [])
        if not candidates:
            raise RolltapError(
                f"the task with its id is not the one that it ran. {_BY_ID}" if named else "its task is not among these"
            )
        in_its_set = [task for task in candidates if task.set_name == metadata.get(SET)]
        return _one_of(in_its_set or candidates, named)

    def with_id(self, task_id: str, set_name: str | None = None) -> Task | None:
        """Find a task by its id alone. The id may lack the name of its set, if only one set has it."""
        if task_id in self._by_id:
            return self._by_id[task_id]
        if set_name:  # it ran in a set, whose source is now loaded alone
            return self._by_id.get(task_id.removeprefix(f"{set_name}/"))
        in_sets = (self._by_id.get(f"{name}/{task_id}") for name in self._set_names)
        found = [task for task in in_sets if task]
        return found[0] if len(found) == 1 else None

    def with_instruction(self, instruction: str) -> list[Task]:
        return self._by_instruction.get(instruction.strip(), [])

    @cached_property
    def _set_names(self) -> set[str]:
        return {task.set_name for task in self._by_id.values() if task.set_name}

    def _instructions_in(self, prompt: str) -> list[str]:
        return [instruction for instruction in self._by_instruction if _shows(prompt, instruction)]


class ReservedTasks:
    """Tells the stored episodes that may be of validation or held-out tasks. In doubt, an episode is."""

    def __init__(self, splits: Splits) -> None:
        tasks = [*splits["validation"], *splits["heldout"]]
        self._ids = {task.task_id for task in tasks}
        self._own_ids = {task.task_id for task in tasks if not task.numbered}
        self._digests = {task.metadata.get(kind) for task in tasks for kind in (TASK_DIGEST, ROW_DIGEST)} - {None}
        trained = {task.instruction.strip() for task in splits["train"]}
        self._instructions = {task.instruction.strip() for task in tasks} - trained

    def holds(self, trace: Trace) -> bool:
        metadata = json.loads(trace.episode.metadata)
        if TASK_DIGEST in metadata:
            digests = {str(metadata.get(kind)) for kind in (TASK_DIGEST, ROW_DIGEST)}
            if digests & self._digests or trace.episode.task_id in self._own_ids:
                return True
        elif trace.episode.task_id in self._ids:
            return True
        prompt = _prompt(trace)
        return any(_shows(prompt, instruction) for instruction in self._instructions)


def _one_of(candidates: Sequence[Task], named: Task | None) -> Task:
    """Choose among tasks that an episode fits equally. A row's number decides only between rows that are the same."""
    contents = {(task.set_name, task.metadata.get(ROW_DIGEST, task.task_id)) for task in candidates}
    is_named = any(task is named for task in candidates)
    if named and is_named and (len(contents) == 1 or not named.numbered):
        return named
    if len(contents) == 1:
        return candidates[0]
    raise RolltapError(f"several tasks look like the one that it ran. {_BY_ID}")


def _prompt(trace: Trace) -> str:
    """Join what the agent told the model, but for tools' results."""
    messages = (message for call in trace.calls if call.purpose == "task" for message in call.messages)
    return "\n".join(message.content for message in messages if message.role in ("system", "user"))


def _shows(prompt: str, instruction: str) -> bool:
    """Tell whether a prompt holds an instruction as whole words, so that "Double 1" is not found in "Double 12"."""
    if not instruction or instruction not in prompt:
        return False
    before = r"(?<!\w)" if instruction[0].isalnum() else ""
    after = r"(?!\w)" if instruction[-1].isalnum() else ""
    return re.search(before + re.escape(instruction) + after, prompt) is not None
