"""The self tier: the policy says whether its own episode did the task."""

import re
from dataclasses import dataclass
from typing import ClassVar

from rolltap.traces.types import Message, Score, Tier
from rolltap.verifiers.base import Attempt, Verdict, Verifier, VerifierContext
from rolltap.verifiers.graders.episode_text import cut, passages
from rolltap.verifiers.graders.settings import SelfSettings

# Of the wordings tried, SmolLM2-135M answered this one most reliably with one of the two words.
QUESTION = 'Task:\n{}\n\nSolution:\n{}\n\nIs this solution correct? Answer "Yes" or "No".'
_YES_OR_NO = re.compile(r"\W*(?:answer\W+)?(yes|no)\b(?!\W*(?:or|and)\W+(?:yes|no)\b|/)", re.IGNORECASE)


@dataclass(frozen=True)
class SelfGrade(Verifier):
    settings: SelfSettings
    name: str = "self_grade"
    tier: Tier = "self"
    reads_workspace: ClassVar[bool] = False

    async def verify(self, attempt: Attempt, context: VerifierContext) -> Verdict:
        if not (context.policy and attempt.episode_id):
            return Verdict(Score(evidence="no policy made this attempt, so none can grade it"))
        work = "\n".join(f"[result] {p.text}" if p.kind == "result" else p.text for p in passages(attempt))
        limit = self.settings.max_characters
        while limit >= 50:
            question = Message("user", QUESTION.format(cut(attempt.instruction, limit), cut(work, limit)))
            reply = await context.policy.ask_self(attempt.episode_id, [question], self.settings.max_tokens)
            if reply is not None:
                return Verdict(_score(reply))
            limit //= 4
        return Verdict(Score(value=0.0, evidence="even cut short, the work overflows the policy's context"))


def _score(reply: str) -> Score:
    said = cut(reply.strip(), 200)
    found = _YES_OR_NO.match(reply)
    if not found:
        return Score(value=0.0, evidence=f"the policy said neither yes nor no: {said}")
    return Score(value=float(found[1].lower() == "yes"), evidence=f"the policy said: {said}")
