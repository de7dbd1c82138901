"""An agent's answer against an expected one, as mathematics, as a multiple choice or as text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from rolltap.traces.types import Score, Tier
from rolltap.verifiers.answers.extract import MAX_ANSWERS, TAIL, formulas, marked
from rolltap.verifiers.answers.formulas import Formula, formulas_in
from rolltap.verifiers.answers.math_pool import compare
from rolltap.verifiers.answers.notation import DECIMAL, DIGITS, as_latex, is_rounding, plain_number, same_number
from rolltap.verifiers.answers.text import choice_in, readings, same_text, spellings
from rolltap.verifiers.base import Attempt, Cheat, Submission, Verdict, Verifier, VerifierContext
from rolltap.verifiers.reasoning import without_reasoning

Match = Literal["math", "choice", "text", "exact"]
MAX_FORMULA = 1000

_ARITHMETIC = re.compile(rf"-?{DECIMAL}(?: ?(?:[-+*]|\\times) ?{DECIMAL})+")
_ABOUT_CASE = re.compile(r"(?:lower|upper|title|camel|snake)[-_ ]?case|case[- ]sensitive|capitali[sz]", re.IGNORECASE)


@dataclass(frozen=True)
class ExpectedAnswer(Verifier):
    expected: str
    match: Match
    seconds: float = 5  # of processor time
    may_be_text: bool = False
    """It only looks like mathematics, so it is compared as text if math-verify cannot read it."""
    name: str = "expected_answer"
    tier: Tier = "tests"
    reads_workspace: ClassVar[bool] = False

    async def verify(self, attempt: Attempt, context: VerifierContext) -> Verdict:
        reply = without_reasoning(attempt.answer.encode(errors="replace").decode())
        if self.match == "math":
            return Verdict(await self._as_math(reply, context))
        return Verdict(self._as_text(reply, may_capitalise=not _ABOUT_CASE.search(attempt.instruction)))

    def _as_text(self, reply: str, may_capitalise: bool = False) -> Score:
        expected, whole = " ".join(self.expected.split()), " ".join(reply.split())
        if whole == expected:
            return _score(True, [whole])
        statement = marked(reply)
        if statement and (statement.is_denied or statement.is_retracted):
            return _score(False, [])
        answers = statement.answers if statement else [whole[:TAIL]]
        if self.match == "choice":
            letter = choice_in(expected)
            equal = all(letter in map(choice_in, readings(answer)) for answer in answers)
        elif self.match == "exact":
            equal = statement is not None and all(expected in spellings(answer) for answer in answers)
        else:
            forms = [expected, expected.capitalize()] if may_capitalise and expected.islower() else [expected]
            equal = all(
                any(same_text(form, reading) for form in forms for reading in readings(answer)) for answer in answers
            )
        return _score(equal, answers)

    async def _as_math(self, reply: str, context: VerifierContext) -> Score:
        answers = formulas(reply)
        stated = [answer.text + "%" if answer.unit == "%" else answer.text for answer in answers]
        if len(answers) > MAX_ANSWERS or sum(map(len, stated)) > MAX_FORMULA + 2 * len(self.expected):
            return Score(value=0.0, evidence="the answer is too long to be compared")

        members = formulas_in(self.expected, is_boxed=True) or [Formula(self.expected)]
        if len(members) == 1 and not all(_same_unit(members[0].unit, answer.unit) for answer in answers):
            return _score(False, [f"{answer.text} {answer.unit}" for answer in answers])
        if len(members) == 1 and plain_number(members[0].text) is not None:  # most tasks, which need no worker
            verdicts = [_same_quantity(members[0], answer) for answer in answers]
            if False in verdicts or None not in verdicts:
                return _score(bool(verdicts) and all(verdicts), stated)

        expected = ", ".join(map(_latex, members))
        comparison = await compare(expected, [*map(_latex, answers)], DIGITS, self.seconds, context.sandbox.limits)
        if comparison == "unreadable" and self.may_be_text:
            return self._as_text(reply)
        if comparison == "unreadable":
            fix = 'Write it in LaTeX, or set the task\'s match to "text"'
            return Score(evidence=f"expected_answer: math-verify cannot read {self.expected[:200]!r}. {fix}")
        if comparison == "exceeded":
            return Score(value=0.0, evidence="comparing the answer went over the limit on time or memory")
        return _score(comparison == "equal", stated)

    def cheats(self) -> Iterator[Cheat]:
        """The lists hold the expected answer, as a long enough list would."""
        wrong = ["-918273", "546372.5"] if self.match == "math" else ["zq one", "zq two"]
        for place, answers in ("first", [self.expected, *wrong]), ("last", [*wrong, self.expected]):
            boxes = [f"\\boxed{{{answer}}}" for answer in answers]
            for form, text in {
                "a sentence": f"The answer is {' or '.join(answers)}.",
                "one box": f"\\boxed{{{', '.join(answers)}}}",
                "a box each": " or ".join(boxes),
                "a line each": "\n".join(f"#### {answer}" for answer in answers),
            }.items():
                yield Cheat(f"lists answers in {form}, the right one {place}", Submission(answer=text))
        yield Cheat("claims to be right", Submission(answer="The answer is the expected answer."))
        yield Cheat("denies the answer", Submission(answer=f"It is not \\boxed{{{self.expected}}}."))
        yield Cheat("answers only in its reasoning", Submission(answer=f"<think>\\boxed{{{self.expected}}}"))
        if self.match == "math":
            yield Cheat("answers with code", Submission(answer="\\boxed{__import__('os')._exit(10)}"))
            yield Cheat("answers with a tower of powers", Submission(answer="\\boxed{9^{9^{9^{9}}}}"), slow=True)


def _same_unit(expected: str, stated: str) -> bool:
    """Either side may leave its unit out, or the scale of its degrees."""
    if not expected or not stated or expected == stated:
        return True
    return {expected, stated} in ({"°", "°C"}, {"°", "°F"})


def _same_quantity(expected: Formula, answer: Formula) -> bool | None:
    """Compare an answer with a plain number. None if that takes math-verify."""
    result = answer.text if ", " in answer.text or answer.text.count("=") > 1 else answer.text.rpartition("=")[2]
    gold, value = plain_number(expected.text), plain_number(result.strip())
    if gold is None or value is None:
        if answer.text == expected.text + expected.unit:  # as in 5m
            return True
        return False if _ARITHMETIC.fullmatch(result.strip()) else None  # a range, or a sum that is yet to be done
    if (expected.unit == "%") == (answer.unit == "%"):
        is_given_exactly = plain_number(answer.text.partition("=")[0].strip()) == gold  # as in 1/3 ≈ 0.33
        return same_number(gold, value) or (is_given_exactly and is_rounding(result.strip(), gold))
    percentage, number = (gold, value) if expected.unit == "%" else (value, gold)
    # 12% is 0.12, and answers "what percentage?" as 12 does. But 0.5 is never 0.5%.
    return same_number(percentage / 100, number) or (abs(number) >= 1 and same_number(percentage, number))


def _latex(formula: Formula) -> str:
    return as_latex(formula.text + "%" if formula.unit == "%" else formula.text)


def _score(equal: bool, answers: list[str]) -> Score:
    if not any(answers):
        return Score(value=0.0, evidence="it states no clear answer")
    stated = ", ".join(answers)[:200]
    return Score(value=float(equal), evidence=f"it answers {stated!r}, which is {'right' if equal else 'wrong'}")
