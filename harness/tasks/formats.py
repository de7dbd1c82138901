"""Which reader takes a row, and a user's own tasks. Readers are named as module:function, and load when first used."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, StrictInt

from rolltap.harness.tasks.base import Split, Task
from rolltap.harness.tasks.content import row_text, without_numpy
from rolltap.harness.tasks.rows import Files, OneOrMore, Row, Script, Text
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

_PUBLISHED = (
    ("entry_point", "task_id", "prompt", "test"),
    ("test_list", "task_id", "code"),
    ("FAIL_TO_PASS", "instance_id", "base_commit"),
)
"""Columns that, all together, show a row to be HumanEval's, MBPP's or SWE-bench's and not the user's own."""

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

_NEEDS = {
    "workdir": ("image",),
    "requires": ("spec",),
    "test_names": ("tests", "test_command"),
    "test_report": ("tests", "test_command"),
}
"""The fields that mean nothing without one of these others."""


class _Placed(BaseModel):
    split: Annotated[Split, BeforeValidator(lambda name: str(name).strip().lower())] | None = None


class _Own(BaseModel):
    instruction: Text
    task_id: StrictInt | Text | None = Field(default=None, validation_alias=AliasChoices("task_id", "id"))
    files: Files = {}
    protected: OneOrMore = []
    forbidden: OneOrMore = []
    allowed: OneOrMore = []
    solution: str | None = None
    solution_files: Files = {}
    solution_script: str | None = None


class _Setup(BaseModel):
    setup: Script = ""
    setup_script: Script = ""


def reader(name: str) -> Callable[..., Any]:
    module, _, function = name.partition(":")
    found: Callable[..., Any] = getattr(import_module(f"rolltap.harness.tasks.{module}"), function)
    return found


def task_of(row: Row) -> Task:
    if not (name := next((name for key, name in FORMATS.items() if row.data.get(key) is not None), None)):
        columns = ", ".join(map(str, row.data))
        raise RolltapError(
            f"{row.place}: a task needs an `instruction`, or the fields of HumanEval, MBPP or SWE-bench. This has "
            f"{columns[:200] or 'none'}. To use one of those, set tasks.columns.instruction to its name."
        )
    try:
        task: Task = reader(name)(row)
    except RecursionError:
        raise RolltapError(f"{row.place}: its code is nested too deeply to be read") from None
    return replace(task, data=row.data, place=row.place, split=row.fields(_Placed).split or task.split)


def function_task(row: Row) -> Task:
    """Read a row for the user's own function, which needs no `instruction`.

    Without one the columns are the user's, whatever their names. Only the id, `split`, an `expected_answer` that is
    text or a number, and the fields that `tasks.columns` names are read.
    """
    given = {key: without_numpy(value) for key, value in row.data.items() if value is not None}
    if "instruction" in given or any(given.keys() >= set(columns) for columns in _PUBLISHED):
        return task_of(row)
    read = {"split", *row.settings.columns}
    answer = given.get("expected_answer")
    if isinstance(answer, str | int | float) and not isinstance(answer, bool):
        read |= {"expected_answer", "match"}
    fields = {key: value for key, value in given.items() if key in read}
    task_id = given.get("task_id", given.get("id"))
    fields["task_id"] = None if task_id is None else str(task_id)
    fields["instruction"] = "-"  # the row's text replaces it, and is not held to an instruction's length
    task = task_of(replace(row, data=fields))
    return replace(task, instruction=row_text(row.data), data=row.data)


def own_task(row: Row) -> Task:
    fields = row.fields(_Own)
    for key, others in _NEEDS.items():
        if row.data.get(key) and all(row.data.get(other) is None for other in others):
            raise RolltapError(f"{row.place}: {key}: it has no effect without {' or '.join(others)}")
    if row.data.get("asserts") and row.data.get("image"):
        raise RolltapError(f"{row.place}: asserts: they run on rolltap's own Python, not in an image. Use `tests`.")
    reference = Submission(fields.solution_files, fields.solution, fields.solution_script)
    task = Task(
        str(row.number if fields.task_id is None else fields.task_id),
        fields.instruction,
        fields.files,
        conduct=Conduct(tuple(fields.protected), dict.fromkeys(fields.forbidden, "forbidden_path"), (*fields.allowed,)),
        reference=None if reference == Submission() else reference,
        setup=setup_script(row),
        numbered=fields.task_id is None,
    )
    for name in dict.fromkeys(name for key, name in ADDITIONS.items() if row.data.get(key) is not None):
        task = reader(name)(task, row)
    return task


def setup_script(row: Row) -> str:
    """Read a row's bash set-up script. Beside `asserts`, `setup` is their Python, and only `setup_script` is bash."""
    if row.data.get("asserts") is not None:
        row = replace(row, data=row.data | {"setup": None})
    fields = row.fields(_Setup)
    if fields.setup and fields.setup_script:
        raise RolltapError(f"{row.place}: setup: without `asserts` it is another name for setup_script. Give one.")
    return (fields.setup or fields.setup_script).replace("\r\n", "\n")
