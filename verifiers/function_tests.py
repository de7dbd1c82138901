"""Unit tests of Python functions. The solution and the tests run in two sandboxes, so it cannot reach the verdict."""

import asyncio
import json
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from rolltap.sandbox.base import Command, Outcome, Sandbox
from rolltap.sandbox.paths import scratch_folder
from rolltap.traces.types import Score, Tier
from rolltap.verifiers.base import Attempt

SOLUTION_FILE = "solution.py"
_LINK = Path(__file__).with_name("function_link.py")


@dataclass(frozen=True)
class FunctionTests:
    setup: str
    """Runs before the solution is loaded: the task's own imports and helpers."""
    names: tuple[str, ...]
    """All that the tests take from the solution."""
    tests: str
    seconds: float = 30
    name: str = "unit_tests"
    tier: Tier = "tests"

    async def verify(self, attempt: Attempt, sandbox: Sandbox) -> Score:
        source = attempt.read(SOLUTION_FILE)
        if source is None:
            return Score(value=0.0, evidence=f"there is no {SOLUTION_FILE}")
        job = {"setup": self.setup, "names": self.names, "tests": self.tests}
        near, far = socket.socketpair()
        with near, far:
            solution = asyncio.create_task(self._run(sandbox, "solution", far, {"source": source}))
            try:
                tests = await self._run(sandbox, "tests", near, job)
            except BaseException:
                solution.cancel()
                await asyncio.gather(solution, return_exceptions=True)
                raise
            # Had it failed to start, its end of the link would have closed only after its task was done.
            solution.cancel()
            await asyncio.wait([solution])
        exceeded = tests.exceeded or (None if solution.cancelled() else solution.result().exceeded)
        if exceeded:
            return Score(value=0.0, evidence=f"over the limit on {exceeded}", isolation=sandbox.name)
        if tests.exit_code != 0:
            return Score(evidence=f"the tests' process died: {tests.stderr[-300:]}", isolation=sandbox.name)
        passed, evidence = json.loads(tests.stdout.rpartition("\n")[2])
        return Score(value=None if passed is None else float(passed), evidence=evidence, isolation=sandbox.name)

    async def _run(self, sandbox: Sandbox, role: str, link: socket.socket, job: object) -> Outcome:
        with link, scratch_folder() as workspace:
            return await sandbox.run(
                Command(
                    [sys.executable, "-P", "-s", str(_LINK), role, str(link.fileno())],
                    workspace,
                    self.seconds,
                    stdin=json.dumps(job).encode(),
                    env={"PYTHONHASHSEED": "0"},
                    readable=[_LINK],
                    pass_fds=[link.fileno()],
                )
            )
