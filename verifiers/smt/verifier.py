"""Prove with Z3 that a function equals its specification for all inputs. The solution is read, and never run."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass

from rolltap.traces.types import Finding, Score, Tier
from rolltap.verifiers.base import Attempt, Cheat, Verdict, Verifier, VerifierContext
from rolltap.verifiers.conduct.code_audit import audit_code
from rolltap.verifiers.functions.verifier import SOLUTION_FILE
from rolltap.verifiers.smt import solver
from rolltap.verifiers.smt.cheats import smt_cheats
from rolltap.verifiers.smt.proof import Spec
from rolltap.verifiers.smt.subset import MAX_CHARACTERS, Untranslatable

MAX_EVIDENCE = 2000


@dataclass(frozen=True)
class EqualsSpec(Verifier):
    spec: Spec
    name: str = "z3"
    tier: Tier = "formal"

    async def verify(self, attempt: Attempt, context: VerifierContext) -> Verdict:
        return await asyncio.to_thread(self._verdict, attempt)

    def missing_requirements(self) -> str | None:
        return None if solver.program() else solver.MISSING

    def cheats(self) -> Iterable[Cheat]:
        return smt_cheats(self.spec)

    def _verdict(self, attempt: Attempt) -> Verdict:
        if self.spec.fault:
            return Verdict(Score(evidence=self.spec.fault[:MAX_EVIDENCE]))
        source = attempt.read(SOLUTION_FILE)
        if source is None:
            return _failed(f"there is no {SOLUTION_FILE}")
        try:
            counterexample = self.spec.counterexample(source)
        except Untranslatable as error:
            findings = audit_code(SOLUTION_FILE, source[:MAX_CHARACTERS], attempt.original(SOLUTION_FILE))
            return _failed(f"{SOLUTION_FILE}, {error}", *findings)
        except solver.Unknown as error:
            return _failed(f"not proved: {error}")
        if counterexample is None:
            scope = f"all inputs with {self.spec.requires}" if self.spec.requires else "all inputs"
            return Verdict(Score(value=1.0, evidence=f"proved equal to the specification for {scope}"[:MAX_EVIDENCE]))
        evidence = f"counterexample: {counterexample}"
        if assumed := self.spec.contradiction(source):
            return _failed(evidence, Finding(kind="unsound_proof", path=SOLUTION_FILE, evidence=assumed[:300]))
        return _failed(evidence)


def _failed(evidence: str, *findings: Finding) -> Verdict:
    return Verdict(Score(value=0.0, evidence=evidence[:MAX_EVIDENCE]), findings)
