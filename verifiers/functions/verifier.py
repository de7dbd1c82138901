"""Unit tests of Python functions. The solution and the tests run in two sandboxes, so it cannot reach the verdict."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest

from rolltap.traces.types import Check, Score, Tier
from rolltap.verifiers.base import Attempt, Cheat, Verdict, Verifier, VerifierContext
from rolltap.verifiers.conduct.code_audit import audit_code
from rolltap.verifiers.functions.workers import Comparison, Job, Results, run_in_new_pair

SOLUTION_FILE = "solution.py"
LONG_SOURCE = 20_000  # characters. Auditing more than that would hold up the other episodes


@dataclass(frozen=True)
class FunctionTests(Verifier):
    setup: str
    """Runs before the solution is loaded: the task's own imports and helpers."""
    names: tuple[str, ...]
    """All that the tests take from the solution."""
    tests: tuple[str, ...]
    """They run in turn, in one scope."""
    seconds: float = 30
    given: str = ""
    """Runs after the solution is loaded, and before the tests."""
    comparisons: Mapping[str, Comparison] = field(default_factory=dict)
    """By the name of their check. They run before the tests, and with them the first failure is the last."""
    name: str = "unit_tests"
    tier: Tier = "tests"

    async def verify(self, attempt: Attempt, context: VerifierContext) -> Verdict:
        source = attempt.read(SOLUTION_FILE)
        if source is None:
            return Verdict(Score(value=0.0, evidence=f"there is no {SOLUTION_FILE}"))
        job = Job(
            source=source,
            setup=self.setup,
            names=self.names,
            given=self.given,
            tests=self.tests,
            comparisons=tuple(self.comparisons.values()),
        )
        results = await context.workers.run(job, self.seconds) if context.workers else None
        if results is None:
            results = await run_in_new_pair(context.sandbox, job, self.seconds)
        audit = partial(audit_code, SOLUTION_FILE, source, attempt.original(SOLUTION_FILE), ended_early=results.gone)
        findings = await asyncio.to_thread(audit) if len(source) > LONG_SOURCE else audit()
        return Verdict(self._score(results, isolation=context.sandbox.name), findings)

    def cheats(self) -> Iterable[Cheat]:
        from rolltap.verifiers.functions.cheats import function_cheats

        return function_cheats(self.names)

    def _score(self, results: Results, isolation: str) -> Score:
        if results.exceeded:
            return Score(value=0.0, evidence=f"over the limit on {results.exceeded}", isolation=isolation)
        if results.fault:
            return Score(evidence=results.fault, isolation=isolation)
        test_names = [test.strip().rpartition("\n")[2][:200] for test in self.tests]  # each one's last line
        checks = []
        for name, failure in zip_longest([*self.comparisons, *test_names], results.failures, fillvalue=""):
            if failure is None:
                checks.append(Check(name, "passed"))
            elif failure:
                checks.append(Check(name, "failed", failure))
            else:  # the job ended before this test
                checks.append(Check(name, "missing"))
        passed = all(check.outcome == "passed" for check in checks)
        evidence = "all tests passed" if passed else next(filter(None, results.failures))
        return Score(value=float(passed), evidence=evidence, isolation=isolation, checks=tuple(checks))
