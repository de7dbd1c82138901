"""Any test command. The files around it are hardened, but its process is not watched: see docs/suites.md."""

import asyncio
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar

from rolltap.sandbox.base import Command
from rolltap.traces.types import Score, Tier
from rolltap.verifiers.base import Attempt, Cheat, Verdict, Verifier, VerifierContext
from rolltap.verifiers.suites.intent import on_import
from rolltap.verifiers.suites.missing_dependencies import BaselineRun, lacks_in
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
    _rehearsal: BaselineRun = field(default_factory=BaselineRun, init=False, repr=False, compare=False)

    def cheats(self) -> Iterable[Cheat]:
        from rolltap.verifiers.suites.cheats import command_cheats

        return command_cheats(self.suite, tuple(filter(is_test_module, self.suite.hidden)), self.report)

    async def verify(self, attempt: Attempt, context: VerifierContext) -> Verdict:
        return await self._rehearsal.verdict(self._run, attempt, context)

    async def _run(self, attempt: Attempt, context: VerifierContext) -> tuple[Verdict, set[str]]:
        async with staged_copy(self.suite, attempt) as staged:
            if self.report:
                cleared(staged.folder, self.report)
            path = ":".join(f"$PWD/{root}" for root in staged.roots)
            # One stream, since a runner's names and its verdicts must stay in order.
            script = f'exec 2>&1; export PYTHONPATH="{path}"\n{self.command}'
            outcome = await context.sandbox.run(Command(["bash", "-c", script], staged.folder, self.seconds))
            written = replace(attempt, workspace=staged.folder).read(self.report) if self.report else None
        seen = await asyncio.to_thread(on_import, attempt, staged)
        results = await asyncio.to_thread(self._results, outcome.stdout, written)
        checks = checks_of(self.suite.names or [result.name for result in results], results, self.suite.may_xfail)
        failing = next((result for result in results if result.outcome == "failed"), None)
        passed, evidence = False, summary(checks) if checks else "it exited with status 0, and named no tests"
        if outcome.exceeded:
            evidence = f"over the limit on {outcome.exceeded}"
        elif seen:
            evidence = f"the results do not count ({seen[0].kind}): {seen[0].evidence}"
        elif outcome.exit_code and not failing:
            evidence = f"it exited with status {outcome.exit_code}: {clean(outcome.stdout.strip()[-400:])}"
        elif not results and (self.report or self.log):
            evidence = f"it reported no tests in {self.report or 'its output'}"
        elif all(check.outcome == "passed" for check in checks):
            passed = self.others_may_fail or not failing
            evidence = f"{clean(failing.name)} failed" if failing and not passed else evidence
        isolation = context.sandbox.name
        score = Score(value=float(passed), evidence=evidence, isolation=isolation, exposed=True, checks=tuple(checks))
        output = "" if passed or outcome.exceeded else outcome.stdout
        lacks = await asyncio.to_thread(lacks_in, output, attempt, self.suite, staged, self.command, outcome.exit_code)
        return Verdict(score, [*staged.findings, *seen]), lacks

    def _results(self, output: str, written: str | None) -> list[Result]:
        if self.report:
            return list((junit if written.lstrip().startswith("<") else tap)(written)) if written else []
        if self.log:
            return list(LOGS[self.log](output))
        ran = re.search(r"^Ran \d+ tests? in ", output, re.MULTILINE)
        return list(LOGS["unittest" if ran else "tap"](output))
