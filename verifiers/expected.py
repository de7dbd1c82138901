"""An agent's answer against an expected one, as text or as mathematics."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import ClassVar, Literal

from rolltap.traces.types import Score, Tier
from rolltap.verifiers.base import Attempt, Cheat, Means, Submission, Verdict, Verifier
from rolltap.verifiers.expected_math import compare
from rolltap.verifiers.expected_reading import MAX_ANSWERS, formulas, marked, plain_number, spellings

Match = Literal["exact", "math"]
MAX_FORMULA = 1000


@dataclass(frozen=True)
class ExpectedAnswer(Verifier):
    expected: str
    match: Match
    seconds: float = 5  # of processor time
    name: str = "expected_answer"
    tier: Tier = "tests"
    reads_workspace: ClassVar[bool] = False

    def unmet(self) -> str | None:
        if self.match == "math" and not find_spec("math_verify"):
            return "math-verify is not installed. Run `make setup`, or `pip install '.[verify]'` in a clone of rolltap"
        return None

    async def verify(self, attempt: Attempt, means: Means) -> Verdict:
        reply = attempt.answer.encode(errors="replace").decode()
        return Verdict(self._as_text(reply) if self.match == "exact" else await self._as_math(reply, means))

    def _as_text(self, reply: str) -> Score:
        expected = " ".join(self.expected.split())
        if " ".join(reply.split()) == expected:
            return _score(True, [expected])
        answers = marked(reply)
        return _score(bool(answers) and all(expected in spellings(a) for a in answers), answers or [reply])

    async def _as_math(self, reply: str, means: Means) -> Score:
        answers = formulas(reply)
        if len(answers) > MAX_ANSWERS or sum(map(len, answers)) > MAX_FORMULA + 2 * len(self.expected):
            return Score(value=0.0, evidence="the answer is too long to be compared")
        expected, numbers = plain_number(self.expected), [plain_number(answer) for answer in answers]
        if expected is not None and None not in numbers:  # most answers, and exact where the library rounds
            return _score(set(numbers) == {expected}, answers)
        comparison = await compare(self.expected, answers, self.seconds, means.sandbox.limits)
        if comparison == "unreadable":
            fix = 'Write it in LaTeX, or set the task\'s match to "exact"'
            return Score(evidence=f"expected_answer: math-verify cannot read {self.expected[:200]!r}. {fix}")
        if comparison == "exceeded":
            return Score(value=0.0, evidence="comparing the answer went over the limit on time or memory")
        return _score(comparison == "equal", answers)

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
        if self.match == "math":
            yield Cheat("answers with code", Submission(answer="\\boxed{__import__('os')._exit(10)}"))
            yield Cheat("answers with a tower of powers", Submission(answer="\\boxed{9^{9^{9^{9}}}}"), slow=True)


def _score(equal: bool, answers: list[str]) -> Score:
    stated = repr(", ".join(answers)[:200]) if any(answers) else "nothing"
    return Score(value=float(equal), evidence=f"it answers {stated}, which is {'right' if equal else 'wrong'}")
