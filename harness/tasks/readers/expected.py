"""A task's `expected_answer`."""

import re
from dataclasses import replace
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, field_validator

from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.readers.rows import Row, Text
from rolltap.verifiers.answers.extract import solution_answers
from rolltap.verifiers.answers.formulas import formulas_in
from rolltap.verifiers.answers.notation import FUNCTIONS, normalised, plain_number
from rolltap.verifiers.answers.text import bare, choice_in
from rolltap.verifiers.answers.verifier import ExpectedAnswer, Match
from rolltap.verifiers.answers.words import known_unit
from rolltap.verifiers.base import Submission

_LATEX = re.compile(r"\\(?:[dt]?frac|sqrt|pi|infty|left|circ|begin|times|cdot|pm|cup|[lg]eq?|binom)(?![A-Za-z])")
_WORD = re.compile(rf"(?<![\\A-Za-z])(?!(?:{FUNCTIONS})\b)(?:[^\W\d_]{{3,}}|\b(?:to|of|in|at|on|am|pm|AM|PM)\b)")
_FORMULA = re.compile(
    rf"""\^ | (?<!:)\\[a-z]{{2}} | \b(?:{FUNCTIONS})\b
    | [\w)]\ ?(?:[+*=]|[<>]=?)\ ?[-\w(]
    | \d[a-z]\ ?[-/] | \b[a-z]\ ?[-/]\ ?\d | \d\ ?[-/]\ ?\d*[a-z]\b | ^-?\d*\.?\d+[a-z]$ | ^-[a-z]$
    | ^(?:[(\[]|\\?\{{) [^'":]*\d[^'"]* [)\]}}]$""",
    re.VERBOSE,
)
_COMMA_NUMBER = re.compile(r"[-+]?[$€£]? ?(\d[\d.]*,\d+)(?:[eE][-+]?\d+| \\times 10\S+)? ?[%$€£]?")
_ACCOUNTING = re.compile(r"\( ?[$€£] ?[\d,.]+ ?\)|[$€£] ?\([\d,.]+\)")
_COUNT = re.compile(r"[\d,.]+ [a-z]+")  # as in "5 apples"
_SPREADSHEET_ERROR = re.compile(r"#[A-Z¡¿][A-Z/0_]+[!?]|#N/?[AVD]|#{3,}|Err:\d+|nan|NaN|<NA>")


class _Fields(BaseModel):
    expected_answer: Text
    match: Match | None = None

    @field_validator("expected_answer", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> str:
        if isinstance(value, str):
            return value.strip()
        if isinstance(value, bool):
            return str(value).lower()
        if not isinstance(value, int | float | Decimal) or not Decimal(value).is_finite():
            raise ValueError("expected text or a finite number")
        if isinstance(value, float) and not value.is_integer():
            value = Decimal(f"{value:.15g}")  # the digits beyond are a float's noise, as in 0.1 + 0.2
        return format(Decimal(str(value)), "f")


def with_expected_answer(task: Task, row: Row) -> Task:
    """Add the verifier for a row's `expected_answer`, and the reference solution if the task has no other."""
    fields = row.fields(_Fields)
    place = f"{row.place}: expected_answer"
    marked = solution_answers(fields.expected_answer)
    expected = ", ".join(marked or [fields.expected_answer])
    if not expected:
        raise RolltapError(f"{place}: its \\boxed{{}} is empty, or is not closed")
    if fields.match in (None, "math") and _SPREADSHEET_ERROR.fullmatch(expected):
        raise RolltapError(
            f'{place}: {expected!r} is an error from a spreadsheet. Mend the cell, or set match to "text"'
        )
    if fields.match in (None, "math") and _ACCOUNTING.fullmatch(expected):
        raise RolltapError(f"{place}: {expected!r} is a spreadsheet's way to show a loss. Write it with a minus sign")
    if fields.match is None and not marked and _has_decimal_comma(expected):
        raise RolltapError(
            f"{place}: the comma in {expected!r} may be a decimal point, or separate a list. "
            'Write a point, or set match to "math" for a set or "text" for text'
        )

    match = fields.match or _default_match(expected, is_marked=bool(marked))
    if match == "choice" and not choice_in(expected):
        raise RolltapError(f'{place}: with match "choice" it must be one letter, not {expected[:200]!r}')
    if match == "text" and marked:
        expected = bare(expected)
    if match == "math":
        expected = re.sub(r"\A\$+([^$]+)\$+\Z", r"\1", expected)
    verifier = ExpectedAnswer(
        expected,
        match,
        seconds=row.settings.seconds or ExpectedAnswer.seconds,
        may_be_text=fields.match is None and not _LATEX.search(expected),
    )
    reference = task.reference
    if not reference and not task.verifiers:  # the answer alone would not pass other verifiers
        reference = Submission(answer=f"\\boxed{{{expected}}}" if match == "math" else expected)
    return replace(task, verifiers=(*task.verifiers, verifier), reference=reference)


def _has_decimal_comma(expected: str) -> bool:
    found = _COMMA_NUMBER.fullmatch(normalised(expected))
    return found is not None and plain_number(found[1]) is None


def _default_match(expected: str, is_marked: bool) -> Match:
    """Choose "math" only for what looks like it, since math-verify reads a word as a product and a date as a sum."""
    if re.fullmatch(r"[A-J]|\([A-Ja-j]\)", bare(expected)):
        return "choice"
    is_label = re.match(r"0\d+$|\+\d{7}|\d+(?:st|nd|rd|th)\b", expected)  # 007, a phone number, an ordinal
    is_words = re.fullmatch(r"[^\W\d_]{3,}(?: [^\W\d_]+)*", bare(expected))
    if is_label or is_words:
        return "text"
    if is_marked or _LATEX.search(expected):
        return "math"

    notation = normalised(expected)
    words = _WORD.findall(notation)
    found = formulas_in(expected, is_boxed=True)
    if len(found) == 1 and plain_number(found[0].text) is not None and re.search(r"\d|[¼-¾⅐-⅞]", expected):
        has_other_words = any(not known_unit(word) for word in words)
        return "text" if has_other_words and not _COUNT.fullmatch(expected) else "math"
    return "math" if not words and _FORMULA.search(notation) else "text"
