"""A task's `expected_answer`."""

import re
from dataclasses import replace
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, field_validator

from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.rows import Row, Text
from rolltap.traces.errors import RolltapError
from rolltap.verifiers.base import Submission
from rolltap.verifiers.expected import ExpectedAnswer, Match
from rolltap.verifiers.expected_reading import after_hashes, boxed, plain_number

_PLAINLY_MATH = re.compile(r"\\(boxed|[dt]?frac|sqrt|pi|infty|left|circ|begin)(?![A-Za-z])|\A-?\d+/\d+\Z")


class _Fields(BaseModel):
    expected_answer: Text
    match: Match | None = None

    @field_validator("expected_answer", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> str:
        if isinstance(value, str):
            return value.strip()
        if isinstance(value, bool) or not isinstance(value, int | float | Decimal) or not Decimal(value).is_finite():
            raise ValueError("expected text or a finite number")
        return format(Decimal(str(value)), "f")


def with_expected_answer(task: Task, row: Row) -> Task:
    """Text is compared exactly unless it is plainly mathematics, since math-verify reads a word as a product."""
    fields = row.fields(_Fields)
    whole = fields.expected_answer
    expected = ", ".join(after_hashes(whole) or boxed(whole) or [whole])
    if not expected:
        raise RolltapError(f"{row.place}: expected_answer: its \\boxed{{}} is empty")
    is_number = plain_number(expected) is not None and not re.match(r"0\d", expected)  # 007 is a code
    match = fields.match or ("math" if is_number or _PLAINLY_MATH.search(whole) else "exact")
    if match == "math" and (inner := re.fullmatch(r"\$+([^$]+)\$+", expected)):
        expected = inner[1]
    verifier = ExpectedAnswer(expected, match, row.settings.seconds or ExpectedAnswer.seconds)
    reference = Submission(answer=f"\\boxed{{{expected}}}" if match == "math" else expected)
    # The answer alone would not pass the task's other verifiers.
    return replace(
        task,
        verifiers=(*task.verifiers, verifier),
        reference=task.reference or (None if task.verifiers else reference),
    )
