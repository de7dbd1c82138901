"""Which reader takes a row, and a user's own tasks. Readers are named as module:function, and load when first used."""

import re
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, StrictInt

from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.base import Split, Task
from rolltap.harness.tasks.content import row_text, without_numpy
from rolltap.harness.tasks.readers.fields import fields_given, mapped_columns, refuse_unused, with_field_names
from rolltap.harness.tasks.readers.names import COMMON_FIELDS, FUNCTION_FIELDS, OWN_FIELDS, SWEBENCH_FIELDS, split_named
from rolltap.harness.tasks.readers.rows import Files, OneOrMore, Row, Script, Text
from rolltap.verifiers.base import Submission
from rolltap.verifiers.conduct.rules import Conduct

FORMATS = {
    "instruction": "readers.formats:own_task",
    "entry_point": "readers.functions:humaneval_task",
    "test_list": "readers.functions:mbpp_task",
    "FAIL_TO_PASS": "readers.swebench:swebench_task",
}
"""By the field that tells a format. Each takes a `Row`, and gives a `Task`."""

_FIELDS_READ = {
    "instruction": OWN_FIELDS,
    "entry_point": FUNCTION_FIELDS,
    "test_list": FUNCTION_FIELDS,
    "FAIL_TO_PASS": SWEBENCH_FIELDS,
}

_PUBLISHED = (
    ("entry_point", "task_id", "prompt", "base_input"),
    ("entry_point", "task_id", "prompt", "test"),
    ("test_list", "task_id", "code"),
    ("FAIL_TO_PASS", "instance_id", "base_commit"),
)
"""Columns that, all together, show a row to be HumanEval's, MBPP's or SWE-bench's and not the user's own."""

ADDITIONS = {
    "image": "environments.images:with_image",
    "theorem": "readers.lean:with_theorem",
    "spec": "readers.smt:with_spec",
    "asserts": "readers.functions:with_asserts",
    "tests": "readers.suites:with_tests",
    "test_command": "readers.suites:with_tests",
    "expected_answer": "readers.expected:with_expected_answer",
}
"""By the field of a user's own task that asks for it. Each takes the task so far and its `Row`, and gives a `Task`."""

_PYTHON_START = re.compile(r"\s*(import [\w., ]+(\n|;|$)|from [\w.]+ import |def \w+\(|class \w+[:(])")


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
    """Read a row in the format that its fields show."""
    given = fields_given(row)
    marker = next((key for key in FORMATS if key in given), None)
    if marker is None:
        columns = ", ".join(map(str, row.data))
        raise RolltapError(
            f"{row.place}: a task needs an `instruction`, or the fields of HumanEval, MBPP or SWE-bench. This has "
            f"{columns[:200] or 'none'}. To use one of those, set tasks.columns.instruction to its name."
        )
    fields = (*COMMON_FIELDS, *_FIELDS_READ[marker])
    named = replace(row, data=with_field_names(row, fields))
    refuse_unused(named, fields)
    try:
        task: Task = reader(FORMATS[marker])(named)
    except RecursionError:
        raise RolltapError(f"{row.place}: its code is nested too deeply to be read") from None
    data = row.data | mapped_columns(row.data, row.settings) | named.data
    return replace(task, data=data, place=row.place, split=_split_of(named) or task.split)


def _split_of(row: Row) -> Split | None:
    name = row.data.get("split")
    split = split_named(name)
    if name is not None and split is None:
        raise RolltapError(f"{row.place}: split: {name!r:.60} is not train, validation or heldout, nor test or val")
    return split


def function_task(row: Row) -> Task:
    """Read a row for the user's own function, which needs no `instruction`.

    Without one the columns are the user's, whatever their names. Only the id, `split`, an `expected_answer` that is
    text or a number, and the fields that `tasks.columns` names are read.
    """
    row = replace(row, for_function=True)
    given = fields_given(row)
    if "instruction" in given or any(given >= set(columns) for columns in _PUBLISHED):
        return task_of(row)
    named = with_field_names(row, ("task_id", "id", "split", "expected_answer", "match"))
    values = {key: without_numpy(value) for key, value in named.items()}
    # Of all near misses only that of `split` is refused here, since it would put a held-out row in training.
    refuse_unused(replace(row, data={key: value for key, value in values.items() if split_named(value)}), ("split",))

    read = {"split", *row.settings.columns}
    answer = values.get("expected_answer")
    if isinstance(answer, str | int | float) and not isinstance(answer, bool):
        read |= {"expected_answer", "match"}
    fields = {key: value for key, value in values.items() if key in read}
    task_id = values.get("task_id", values.get("id"))
    fields["task_id"] = None if task_id is None else str(task_id)
    fields["instruction"] = "-"  # the row's text replaces it, and is not held to an instruction's length
    already_mapped = row.settings.model_copy(update={"columns": {}, "own_columns": ()})
    task = task_of(replace(row, data=fields, settings=already_mapped))
    data = row.data | mapped_columns(row.data, row.settings)
    return replace(task, instruction=row_text(data), data=data)


def own_task(row: Row) -> Task:
    fields = row.fields(_Own)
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
    if _PYTHON_START.match(fields.setup):
        raise RolltapError(
            f"{row.place}: setup: this is Python, which only `asserts` would use. Without them, `setup` is bash."
        )
    return (fields.setup or fields.setup_script).replace("\r\n", "\n")
