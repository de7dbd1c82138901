"""Believe a failure only once the tests are known to pass here.

A published task may need a network, a package that its image lacks, or a build. Every attempt then fails, and a 0 would
say nothing of the policy. So the first failure is checked by a control run, with the task's own patch.

That can cost one more test run for each task. If the control fails too, the episode is unscored, and the score names
the failing test.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from rolltap.sandbox.defaults import pristine
from rolltap.sandbox.paths import scratch_folder
from rolltap.traces.types import Score
from rolltap.verifiers.base import Attempt, Cheat, Verdict, Verifier, VerifierContext
from rolltap.verifiers.suites.patches import apply_over
from rolltap.verifiers.suites.results import summary
from rolltap.verifiers.workspace import copy_into

_REMEDY = "The tests reach only the hosts in sandbox.hosts, and nothing is installed or built for them"


class Controlled(Verifier):
    """Runs `tests`. If they fail on the control too, a failure has no score.

    As in SWE-bench's harness, they see the agent's repository in the untouched image: an edit to the installed pytest
    earns nothing.
    """

    reads_answer = False

    def __init__(self, tests: Verifier, patch: str, passing_at_start: frozenset[str]) -> None:
        """`patch` solves the task. With none, the control is the untouched workspace, and `passing_at_start`."""
        self.name = tests.name
        self.tier = tests.tier
        self.tests = tests
        self._patch = patch
        self._passing_at_start = passing_at_start
        self._can_pass = False  # only success is remembered, since a control may fail by chance
        self._one_control = asyncio.Lock()

    def missing_requirements(self) -> str | None:
        return self.tests.missing_requirements()

    def cheats(self) -> Iterable[Cheat]:
        return self.tests.cheats()

    async def verify(self, attempt: Attempt, context: VerifierContext) -> Verdict:
        context = replace(context, sandbox=pristine(context.sandbox))
        verdict = await self.tests.verify(attempt, context)
        if verdict.findings or verdict.score.value is None:
            return verdict
        if verdict.score.value:
            self._can_pass = True
            return verdict
        async with self._one_control:
            fault = None if self._can_pass else await self._control_fault(attempt, context)
            if fault:
                return Verdict(Score(evidence=f"the tests cannot pass here. {_REMEDY}. {fault}"))
            self._can_pass = True
        return verdict

    async def _control_fault(self, attempt: Attempt, context: VerifierContext) -> str | None:
        """Run the control. Returns how it failed, or None."""
        if not (self._patch or self._passing_at_start):
            return None
        with scratch_folder() as folder:
            await asyncio.to_thread(self._fill, folder, attempt.start)
            score = (await self.tests.verify(replace(attempt, workspace=folder), context)).score
        if self._patch:
            return None if score.value else f"With the task's own patch: {score.evidence}"
        checks = [check for check in score.checks if check.name in self._passing_at_start]
        if score.value is None:
            return f"Before any change: {score.evidence}"
        if any(check.outcome != "passed" for check in checks):
            return f"Before any change: {summary(checks)}"
        return None

    def _fill(self, folder: Path, start: Path | None) -> None:
        if start:
            copy_into(start, folder)
        if self._patch:
            apply_over(self._patch, start, folder, field="patch")
