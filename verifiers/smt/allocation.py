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
        """Say what is wrong with an answer. Returns None if all constraints hold."""
        values = sorted({value.lower() for options in self.options.values() for value in options})
        variables = {slot: f"x{index}" for index, slot in enumerate(self.options)}

        def equals(slot: str, value: str) -> str:
            return f"(= {variables[slot]} {values.index(value.lower())})"

        claims: dict[str, str] = {}  # SMT-LIB, by the sentence that says the same
        for slot, options in self.options.items():
            chosen = self._stated_choice(answer, slot, values)
            if chosen is None:
                return f"it gives {slot} none of the task's options"
            claims[f"{slot} is {chosen}."] = equals(slot, chosen)
            allowed = " ".join(equals(slot, option) for option in options)
            claims[f"{slot} can be {' or '.join(options)}."] = f"(or {allowed})"
        for rule in self.rules:
            relation = "=" if rule.same else "distinct"
            claims[str(rule)] = f"({relation} {variables[rule.first]} {variables[rule.second]})"

        declarations = [f"(declare-const {variable} Int)" for variable in variables.values()]
        core = conflict(declarations, list(claims.values()), Limits())
        if not core:
            return None
        sentences = list(claims)
        return "these cannot all hold: " + " ".join(sentences[index] for index in core)

    def _stated_choice(self, answer: str, slot: str, values: Sequence[str]) -> str | None:
        """Find the last value that an answer gives a slot, since reasoning comes first.

        A few words may stand between, but no other slot. "Rome or Oslo" is no choice, so a copy of the task fails.
        """
        any_slot = "|".join(map(re.escape, self.options))
        any_value = "|".join(map(re.escape, values))
        pattern = rf"\b{re.escape(slot)}\W++(?:(?!{any_slot}|{any_value})\w++\W++){{0,4}}?({any_value})\b(?!\W++or\b)"
        stated: list[str] = re.findall(pattern, answer, re.IGNORECASE | re.ASCII)
        return stated[-1] if stated else None
