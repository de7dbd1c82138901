"""Which reader takes a row, and a user's own tasks. Readers are named as module:function, and load when first used."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, StrictInt

from rolltap.harness.tasks.base import Split, Task
from rolltap.harness.tasks.rows import Files, Row, Text, Texts
from rolltap.traces.errors import RolltapError
from rolltap.verifiers.base import Submission
from rolltap.verifiers.conduct import Conduct

FORMATS = {
    "instruction": "formats:own_task",
    "entry_point": "functions:humaneval_task",
    "test_list": "functions:mbpp_task",
    "FAIL_TO_PASS": "swebench:swebench_task",
}
"""By the field that tells a format. Each takes a `Row`, and gives a `Task`."""

ADDITIONS = {
    "image": "images:with_image",
    "theorem": "lean:with_theorem",
    "spec": "smt:with_spec",
    "asserts": "functions:with_asserts",
    "tests": "suites:with_tests",
    "test_command": "suites:with_tests",
    "expected_answer": "expected:with_expected_answer",
}
"""By the field of a user's own task that asks for it. Each takes the task so far and its `Row`, and gives a `Task`."""


class _Own(BaseModel):
    instruction: Text
    task_id: StrictInt | Text | None = Field(default=None, validation_alias=AliasChoices("task_id", "id"))
    files: Files = {}
    split: Annotated[Split, BeforeValidator(lambda name: str(name).strip().lower())] | None = None
    protected: Texts = []
    forbidden: Texts = []
    allowed: Texts = []
    solution: str | None = None
    solution_files: Files = {}
    solution_script: str | None = None


def reader(name: str) -> Callable[..., Any]:
    module, _, function = name.partition(":")
    found: Callable[..., Any] = getattr(import_module(f"rolltap.harness.tasks.{module}"), function)
    return found


def task_of(row: Row) -> Task:
    if not (name := next((name for key, name in FORMATS.items() if row.data.get(key) is not None), None)):
        raise RolltapError(
            f"{row.place}: a task needs an `instruction`, or the fields of HumanEval, MBPP or SWE-bench. This has "
            f"{', '.join(row.data)[:200] or 'none'}. To use one of those, set tasks.columns.instruction to its name."
        )
    task: Task = reader(name)(row)
    return replace(task, data=row.data, place=row.place)


def own_task(row: Row) -> Task:
    fields = row.fields(_Own)
    reference = Submission(fields.solution_files, fields.solution, fields.solution_script)
    task = Task(
        str(row.number if fields.task_id is None else fields.task_id),
        fields.instruction,
        fields.files,
        conduct=Conduct(tuple(fields.protected), dict.fromkeys(fields.forbidden, "forbidden_path"), (*fields.allowed,)),
        reference=None if reference == Submission() else reference,
        split=fields.split,
    )
    for name in dict.fromkeys(name for key, name in ADDITIONS.items() if row.data.get(key) is not None):
        task = reader(name)(task, row)
    return task
