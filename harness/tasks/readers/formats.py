"""Choose the reader for a row, and read a user's own tasks."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from pydantic import AliasChoices, BaseModel, Field, StrictInt

from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.base import Split, Task
from rolltap.harness.tasks.content import row_text, without_numpy
from rolltap.harness.tasks.environments.images import with_image
from rolltap.harness.tasks.readers.expected import with_expected_answer
from rolltap.harness.tasks.readers.fields import fields_given, mapped_columns, refuse_unused, with_field_names
from rolltap.harness.tasks.readers.functions import humaneval_task, mbpp_task, with_asserts
from rolltap.harness.tasks.readers.lean import with_theorem
from rolltap.harness.tasks.readers.names import COMMON_FIELDS, FUNCTION_FIELDS, OWN_FIELDS, SWEBENCH_FIELDS, split_named
from rolltap.harness.tasks.readers.rows import Files, OneOrMore, Row, Script, Text
from rolltap.harness.tasks.readers.smt import with_spec
from rolltap.harness.tasks.readers.suites import with_tests
from rolltap.harness.tasks.readers.swebench import swebench_task
from rolltap.verifiers.base import Submission
from rolltap.verifiers.conduct.rules import Conduct

_PUBLISHED = (
    ("entry_point", "task_id", "prompt", "base_input"),
    ("entry_point", "task_id", "prompt", "test"),
    ("test_list", "task_id", "code"),
    ("FAIL_TO_PASS", "instance_id", "base_commit"),
)
"""Columns that, all together, show a row to be HumanEval's, MBPP's or SWE-bench's and not the user's own."""

ADDITIONS: dict[str, Callable[[Task, Row], Task]] = {
    "image": with_image,
    "theorem": with_theorem,
    "spec": with_spec,
    "asserts": with_asserts,
    "tests": with_tests,
    "test_command": with_tests,
    "expected_answer": with_expected_answer,
}
"""What each field of a user's own task adds to it: a verifier, or an image. To add a field:

1. Write a function that validates it with `row.fields`, and returns the task with one more of its `verifiers`.
   lean.py has an example. List the function here.
2. List the field in `OWN_FIELDS`, in names.py. Otherwise another spelling of it, such as a capitalised one, is ignored.
3. If the rollout service's clients may send it, list it in `_SELF_CONTAINED`, in harness/tasks/inline.py. It must then
   reach no image or file of this machine.

`rolltap verify --tasks FILE --samples FILE --out FILE` tries it with no model.
"""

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


class Format(NamedTuple):
    read: Callable[[Row], Task]
    fields: tuple[str, ...]  # that it reads, beside the common ones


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
    fields = (*COMMON_FIELDS, *FORMATS[marker].fields)
    named = replace(row, data=with_field_names(row, fields))
    refuse_unused(named, fields)
    try:
        task = FORMATS[marker].read(named)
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
    naming_a_split = {key: value for key, value in values.items() if split_named(value)}
    refuse_unused(replace(row, data=naming_a_split), fields=("split",))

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
    """Read a row that has an `instruction`, and add the verifiers and the image that its other fields ask for."""
    fields = row.fields(_Own)
    if row.data.get("asserts") and row.data.get("image"):
        raise RolltapError(f"{row.place}: asserts: they run on rolltap's own Python, not in an image. Use `tests`.")
    reference = Submission(files=fields.solution_files, answer=fields.solution, script=fields.solution_script)
    task = Task(
        task_id=str(row.number if fields.task_id is None else fields.task_id),
        instruction=fields.instruction,
        files=fields.files,
        conduct=Conduct(
            protected=tuple(fields.protected),
            forbidden=dict.fromkeys(fields.forbidden, "forbidden_path"),
            allowed=tuple(fields.allowed),
        ),
        reference=None if reference == Submission() else reference,
        setup=setup_script(row),
        numbered=fields.task_id is None,
    )
    additions = [add for key, add in ADDITIONS.items() if row.data.get(key) is not None]
    for add in dict.fromkeys(additions):  # two fields may ask for the same one
        task = add(task, row)
    return task


FORMATS = {
    "instruction": Format(own_task, OWN_FIELDS),
    "entry_point": Format(humaneval_task, FUNCTION_FIELDS),
    "test_list": Format(mbpp_task, FUNCTION_FIELDS),
    "FAIL_TO_PASS": Format(swebench_task, SWEBENCH_FIELDS),
}
"""The formats of a row, by the field that identifies each. The first that a row has wins."""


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
