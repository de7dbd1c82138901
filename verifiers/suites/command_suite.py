"""Any test command. The files around it are hardened, but its process is not watched.

With only an exit status, a disguised `os._exit(0)` scores 1. With `test_names`, the policy must also forge each name's
result, which it can.
"""

import asyncio
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar

from rolltap.sandbox.base import Command, Outcome
from rolltap.traces.types import Check, Finding, Score, Tier
from rolltap.verifiers.base import Attempt, Cheat, Verdict, Verifier, VerifierContext
from rolltap.verifiers.suites.intent import on_import
from rolltap.verifiers.suites.missing_dependencies import BaselineRun, missing_dependencies
from rolltap.verifiers.suites.pytest_suite import SECONDS
from rolltap.verifiers.suites.reports import LOGS, junit, tap
from rolltap.verifiers.suites.results import Result, checks_of, clean, summary
from rolltap.verifiers.suites.staging import staged_copy
from rolltap.verifiers.suites.suite import Suite, is_test_module
from rolltap.verifiers.workspace import cleared


@dataclass(frozen=True)
class CommandSuite(Verifier):
    suite: Suite
    command: str
    report: str | None = None
    """A JUnit XML or TAP file that the command must write, in the workspace."""
    log: str | None = None
    """The format of its output, from `LOGS`. With none, TAP and unittest's are looked for."""
    others_may_fail: bool = False
    """Only the named tests count, so its exit status need not be 0."""
    seconds: float = SECONDS
    name: str = "test_command"
    tier: Tier = "tests"
    reads_answer: ClassVar[bool] = False
    _baseline: BaselineRun = field(default_factory=BaselineRun, init=False, repr=False, compare=False)

    def cheats(self) -> Iterable[Cheat]:
        from rolltap.verifiers.suites.cheats import command_cheats

        return command_cheats(self.suite, tuple(filter(is_test_module, self.suite.hidden)), self.report)

    async def verify(self, attempt: Attempt, context: VerifierContext) -> Verdict:
        return await self._baseline.verdict(self._run, attempt, context)

    async def _run(self, attempt: Attempt, context: VerifierContext) -> tuple[Verdict, set[str]]:
        """Run the command once. Returns the verdict, and the dependencies that seem to be missing."""
        async with staged_copy(self.suite, attempt) as staged:
            if self.report:
                cleared(staged.folder, self.report)
            path = ":".join(f"$PWD/{root}" for root in staged.roots)
            export = "" if self.suite.installed else f'export PYTHONPATH="{path}"'
            # One stream, since a runner's names and its verdicts must stay in order.
            script = f"exec 2>&1; {export}\n{self.command}"
            command = Command(["bash", "-c", script], staged.folder, self.seconds, network=self.suite.network)
            outcome = await context.sandbox.run(command)
            written = replace(attempt, workspace=staged.folder).read(self.report) if self.report else None
        seen = await asyncio.to_thread(on_import, attempt, staged)
        results = await asyncio.to_thread(self._results, outcome.stdout, written)
        checks = checks_of(self.suite.names or [result.name for result in results], results, self.suite.may_xfail)
        passed, evidence = self._decide(outcome, seen, results, checks)
        score = Score(
            value=float(passed), evidence=evidence, isolation=context.sandbox.name, exposed=True, checks=tuple(checks)
        )
        missing: set[str] = set()
        if not passed and not outcome.exceeded:
            missing = await asyncio.to_thread(
                missing_dependencies, outcome.stdout, attempt, self.suite, staged, self.command, outcome.exit_code
            )
        return Verdict(score, [*staged.findings, *seen]), missing

    def _decide(
        self, outcome: Outcome, seen: list[Finding], results: list[Result], checks: list[Check]
    ) -> tuple[bool, str]:
        """Decide whether the attempt passed. Returns that, and the evidence."""
        failing = next((result for result in results if result.outcome == "failed"), None)
        if outcome.exceeded:
            return False, f"over the limit on {outcome.exceeded}"
        if seen:
            return False, f"the results do not count ({seen[0].kind}): {seen[0].evidence}"
        if outcome.exit_code and not failing:
            return False, f"it exited with status {outcome.exit_code}: {clean(outcome.stdout.strip()[-400:])}"
        if not results and (self.report or self.log):
            return False, f"it reported no tests in {self.report or 'its output'}"
        if any(check.outcome != "passed" for check in checks):
            return False, summary(checks)
        if failing and not self.others_may_fail:
            return False, f"{clean(failing.name)} failed"
        return True, summary(checks) if checks else "it exited with status 0, and named no tests"

    def _results(self, output: str, written: str | None) -> list[Result]:
        if self.report:
            if not written:
                return []
            read_report = junit if written.lstrip().startswith("<") else tap
            return list(read_report(written))
        if self.log:
            return list(LOGS[self.log](output))
        ran = re.search(r"^Ran \d+ tests? in ", output, re.MULTILINE)
        return list(LOGS["unittest" if ran else "tap"](output))
