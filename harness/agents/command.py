"""Any outside agent, unchanged: a command that runs in the sandbox with its base URL set."""

import os
import re
import shutil
import sys
from pathlib import Path

from rolltap.harness.agents.base import AgentSettings, Assignment, Ending
from rolltap.harness.bridge import bridge
from rolltap.sandbox.base import BRIDGE_PORT, Command
from rolltap.sandbox.paths import program_paths, search_path
from rolltap.traces.errors import RolltapError

BASE_URL = f"http://127.0.0.1:{BRIDGE_PORT}/v1"

_MISSES_A_FILE = re.compile("No such file|No module named|Cannot find module|Permission denied")
_HIDDEN_HINT = " (The sandbox hides files that agent.readable does not list. Under root, all must be world-readable.)"


class CommandAgent:
    def __init__(self, settings: AgentSettings) -> None:
        name, *arguments = settings.command
        active = [f"{venv}/bin"] if (venv := os.environ.get("VIRTUAL_ENV")) else []
        folders = [*active, str(Path(sys.executable).parent), os.environ.get("PATH", ""), search_path()]
        if not (program := shutil.which(name, path=":".join(folders))):
            raise RolltapError(f"agent.command: there is no program {name!r}, or it is not executable")
        self._settings = settings
        self._argv = [os.path.abspath(program), *arguments]
        files = [Path(part) for part in arguments if os.path.isabs(part) and os.path.isfile(part)]
        self.readable = [*program_paths(Path(self._argv[0])), *files, *settings.readable]

    async def run(self, assignment: Assignment) -> Ending:
        def filled(text: str) -> str:
            return text.replace("{base_url}", BASE_URL).replace("{instruction}", assignment.instruction)

        env = {"OPENAI_BASE_URL": BASE_URL, "OPENAI_API_BASE": BASE_URL, "OPENAI_API_KEY": "rolltap"}
        as_argument = any("{instruction}" in part for part in self._argv)
        async with bridge(assignment.endpoint) as socket:
            outcome = await assignment.sandbox.run(
                Command(
                    [filled(part) for part in self._argv],
                    assignment.workspace,
                    self._settings.seconds,
                    stdin=b"" if as_argument else assignment.instruction.encode(),
                    env=env | {key: filled(value) for key, value in self._settings.env.items()},
                    readable=self.readable,
                    bridge=socket,
                )
            )
        answer, said = outcome.stdout.strip(), (outcome.stderr or outcome.stdout).strip()[-600:]
        if outcome.exceeded:
            detail = f"It went over the limit on {outcome.exceeded}."
            return Ending(answer, "timeout" if outcome.exceeded == "time" else "crashed", detail)
        if outcome.exit_code:
            hint = _HIDDEN_HINT if _MISSES_A_FILE.search(said) else ""
            return Ending(answer, "crashed", f"{self._argv[0]} exited with status {outcome.exit_code}: {said}{hint}")
        return Ending(answer)
