"""Any outside agent, unchanged: a command that runs in the sandbox with its base URLs set."""

import os
import re
import shlex
from pathlib import Path

from rolltap.harness.agents.base import AgentSettings, Assignment, Ending, Replies
from rolltap.harness.agents.programs import find_program
from rolltap.harness.agents.prompts import fill
from rolltap.harness.agents.wiring import DEFAULT_ENV, addresses, start_script
from rolltap.harness.bridge import bridge
from rolltap.sandbox.base import BRIDGE_PORT, Command
from rolltap.sandbox.paths import search_path

_MISSES_A_FILE = re.compile("No such file|No module named|Cannot find module|Permission denied")
_HIDDEN_HINT = " (The sandbox hides files that agent.readable does not list. Under root, all must be world-readable.)"


class CommandAgent:
    replies: Replies = "unknown"

    def __init__(self, settings: AgentSettings) -> None:
        name, *arguments = settings.command
        program = find_program(name)
        self._seconds = settings.seconds
        self._task = settings.prompts.task
        self._program = program.path
        env = DEFAULT_ENV | settings.env
        values = addresses(f"http://127.0.0.1:{BRIDGE_PORT}", "rolltap")  # any key will do: the bridge has the real one
        # A PATH that the task's image or environment has set comes first.
        usual, own = shlex.quote(search_path()), shlex.quote(program.search_path)
        self._script = f'if [ "$PATH" = {usual} ]; then PATH={own}; else PATH="$PATH":{own}; fi\n'
        self._script += start_script([str(program.path), *arguments], env, settings.files, values)
        self._on_stdin = not any("{instruction}" in part for part in arguments)
        self._templates = " ".join([*arguments, *env.values(), *settings.files.values()])
        files = [Path(part) for part in arguments if os.path.isabs(part) and os.path.isfile(part)]
        self.readable = [*program.readable, *files, *settings.readable]
        self.side_calls = [call.rule for call in settings.side_calls]

    async def run(self, assignment: Assignment) -> Ending:
        asked = fill(self._task, task=assignment.instruction)
        # An instruction that is not wanted as an argument may be too long for one.
        instruction = asked if "{instruction}" in self._templates else ""
        window = await assignment.endpoint.context_window() if "{context_window}" in self._templates else ""
        async with bridge(assignment.endpoint) as socket:
            outcome = await assignment.sandbox.run(
                Command(
                    ["/bin/sh", "-c", self._script, "sh", instruction, str(window)],
                    assignment.workspace,
                    min(self._seconds, assignment.seconds),
                    stdin=asked.encode() if self._on_stdin else b"",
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
            return Ending(answer, "crashed", f"{self._program} exited with status {outcome.exit_code}: {said}{hint}")
        return Ending(answer)
