"""Check with Z3 that an answer gives each slot one of its options, and keeps the rules that slots share."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from rolltap.traces.types import Score, Tier
from rolltap.verifiers.base import Attempt, Verdict, Verifier, VerifierContext
from rolltap.verifiers.reasoning import without_reasoning
from rolltap.verifiers.smt.solver import MISSING, Limits, conflict, program


@dataclass(frozen=True)
class Rule:
    first: str
    second: str
    same: bool

    def __str__(self) -> str:
        return f"{self.first} and {self.second} must {'be the same' if self.same else 'differ'}."


@dataclass(frozen=True)
class Allocation(Verifier):
    options: Mapping[str, Sequence[str]]  # by slot
    rules: Sequence[Rule]
    name: str = "allocation"
    tier: Tier = "formal"
    reads_workspace: ClassVar[bool] = False

    def missing_requirements(self) -> str | None:
        return None if program() else MISSING

    async def verify(self, attempt: Attempt, context: VerifierContext) -> Verdict:
        fault = await asyncio.to_thread(self._fault, without_reasoning(attempt.answer))
        return Verdict(Score(value=float(fault is None), evidence=fault or "Z3 finds that all constraints hold"))

    def _fault(self, answer: str) -> str | None:
        values = sorted({value.lower() for own in self.options.values() for value in own})
        names, claims = {slot: f"x{at}" for at, slot in enumerate(self.options)}, dict[str, str]()
        for slot, own in self.options.items():
            # The last that it states, since reasoning comes first. A few words may stand between, but no other slot.
            # "Rome or Oslo" is no choice, so a copy of the task fails.
            others, known = ("|".join(map(re.escape, words)) for words in (self.options, values))
            pattern = rf"\b{re.escape(slot)}\W++(?:(?!{others}|{known})\w++\W++){{0,4}}?({known})\b(?!\W++or\b)"
            if not (stated := re.findall(pattern, answer, re.IGNORECASE | re.ASCII)):
                return f"it gives {slot} none of the task's options"
            allowed = " ".join(f"(= {names[slot]} {values.index(value.lower())})" for value in own)
            claims[f"{slot} is {stated[-1]}."] = f"(= {names[slot]} {values.index(stated[-1].lower())})"
            claims[f"{slot} can be {' or '.join(own)}."] = f"(or {allowed})"
        claims |= {str(r): f"({'=' if r.same else 'distinct'} {names[r.first]} {names[r.second]})" for r in self.rules}
        core = conflict([f"(declare-const {name} Int)" for name in names.values()], list(claims.values()), Limits())
        return "these cannot all hold: " + " ".join(list(claims)[at] for at in core) if core else None
