"""A user's own task with a `spec`: a Python function that the solution must equal for all inputs."""

import re
import textwrap
from dataclasses import replace
from functools import partial

from pydantic import BaseModel

from rolltap.core.errors import RolltapError
from rolltap.harness.reply_parsing import code_in, python_file
from rolltap.harness.tasks.base import AnswerFile, Task
from rolltap.harness.tasks.readers.rows import Row, Text
from rolltap.verifiers.base import Submission
from rolltap.verifiers.functions.verifier import SOLUTION_FILE
from rolltap.verifiers.smt.proof import Spec
from rolltap.verifiers.smt.solver import Limits
from rolltap.verifiers.smt.subset import parameters
from rolltap.verifiers.smt.verifier import EqualsSpec


class _Spec(BaseModel):
    spec: Text
    requires: str = ""
    function: str = ""


def with_spec(task: Task, row: Row) -> Task:
    """Add the verifier for a row's `spec`. If the row gives no solution, the specification is its reference."""
    fields = row.fields(_Spec)
    limits = Limits(seconds=row.settings.seconds or Limits.seconds)
    spec = Spec(fields.spec, fields.requires.strip() or None, fields.function or None, limits)
    verifier = EqualsSpec(spec)
    try:
        answer_file = answer_file_for(spec, task.files.get(SOLUTION_FILE) or "")
        if not verifier.missing_requirements() and spec.fault:
            raise RolltapError(spec.fault)
    except RolltapError as error:
        raise RolltapError(f"{row.place}: {error}") from None
    reference = task.reference or Submission({SOLUTION_FILE: fields.spec})
    return replace(task, verifiers=(*task.verifiers, verifier), answer_file=answer_file, reference=reference)


def answer_file_for(spec: Spec, start: str = "") -> AnswerFile:
    names = ", ".join(parameter.arg for parameter in parameters(spec.definition))
    return AnswerFile(SOLUTION_FILE, partial(_solution, start, f"def {spec.definition.name}({names}):\n"))


def _solution(start: str, head: str, reply: str) -> str:
    """Make the solution file from a reply: whole functions, a function's body, or the expression that it returns."""
    code = code_in(reply, "py", "python", "python3")
    start = start.rstrip() + "\n" if start.strip() else ""
    if start.endswith(":\n"):  # a bare signature, which the reply's function replaces
        start += "    pass\n"
    if re.search(r"^def ", code, re.MULTILINE):
        return python_file(start, reply)
    is_body = re.search(r"\breturn\b", code)
    body = textwrap.dedent(code) if is_body else f"return {code.strip().strip('`')}"
    return start + head + textwrap.indent(body, "    ") + "\n"
