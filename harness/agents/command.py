"""Any outside agent, unchanged: a command that runs in the sandbox with its base URLs set."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from rolltap.harness.agents.base import AgentSettings, Anchored, Assignment, Ending, Replies
from rolltap.harness.agents.presets import presets
from rolltap.harness.agents.programs import find_program
from rolltap.harness.agents.prompts import fill
from rolltap.harness.agents.python.agent import Launch, PythonAgent
from rolltap.harness.agents.python.command import PythonCommand
from rolltap.harness.agents.python.project_copy import linked_into
from rolltap.harness.agents.refusals import RefusalWatch
from rolltap.harness.agents.secrets import masked, read_secrets
from rolltap.harness.agents.wiring import DEFAULT_ENV, addresses, start_command
from rolltap.harness.bridge import bridge
from rolltap.sandbox.base import BRIDGE_PORT, Command, Outcome, Sandbox

_MISSES_A_FILE = re.compile("No such file|No module named|Cannot find module|Permission denied")
_HIDDEN_HINT = " (The sandbox hides files that agent.readable does not list. Under root, all must be world-readable.)"
_DETAIL_CHARACTERS = 600


class CommandAgent:
    replies: Replies = "unknown"

    def __init__(self, settings: AgentSettings, private: Sequence[Path] = ()) -> None:
        """`private` is what the agent must not read, even where it lies in the agent's project."""
        name, *arguments = settings.command
        self._settings = settings
        self._program = find_program(name)
        self._secrets = read_secrets(settings.secrets)
        self._env = DEFAULT_ENV | settings.env
        self._on_stdin = not any("{instruction}" in part for part in arguments)
        self._templates = " ".join([*arguments, *self._env.values(), *settings.files.values()])

        command = PythonCommand.parse(self._program.path, arguments)
        self._python = PythonAgent(command, settings, self._program, self._secrets, private) if command else None
        self._arguments = command.arguments if command else tuple(arguments)
        self._readable = [*self._program.readable, *settings.readable]
        if self._python:
            self._readable += self._python.readable
        self.readable = [*self._readable, *_files_among(self._arguments)]
        self.side_calls = [call.rule for call in settings.side_calls]

        literals = self._python.literals if self._python else ()
        self._refusals = RefusalWatch([*_users_own_texts(settings), *self._secrets.values(), *literals])

    async def run(self, assignment: Assignment) -> Ending:
        settings, sandbox = self._settings, assignment.sandbox
        instruction = fill(settings.prompts.task, task=assignment.instruction)
        values = addresses(f"http://127.0.0.1:{BRIDGE_PORT}", "rolltap")  # any key will do: the bridge has the real one
        values |= {
            "instruction": instruction,
            "episode_id": assignment.endpoint.episode_id,
            "task_id": assignment.task_id,
        }
        if "{context_window}" in self._templates:
            values["context_window"] = str(await assignment.endpoint.context_window())

        launch = self._python.launch(sandbox) if self._python else Launch([str(self._program.path)])
        arguments = [_preferring_workspace(part, assignment.workspace) for part in self._arguments]
        argv = start_command(
            [*launch.argv, *arguments],
            env=self._env | launch.env,
            files=settings.files,
            values=values,
            path=self._program.search_path,
        )
        async with bridge(assignment.endpoint) as socket:
            command = Command(
                argv,
                assignment.workspace,
                seconds=min(settings.seconds, assignment.seconds),
                stdin=instruction.encode() if self._on_stdin else b"",
                readable=[*self._readable, *_files_among(arguments)],
                bridge=socket,
                network=True,
                secrets=self._secrets,
                fork_server=launch.fork_server,
            )
            with linked_into(assignment.workspace, launch.links):
                outcome = await sandbox.run(command)
        return self._ending(outcome, sandbox)

    def _ending(self, outcome: Outcome, sandbox: Sandbox) -> Ending:
        cut = outcome.exceeded == "output"
        answer = masked(outcome.stdout, self._secrets, cut).strip()
        crashed = bool(outcome.exit_code) and not outcome.exceeded
        refusals = self._refusals.read(outcome, sandbox.limits, crashed and sandbox.name != "unconfined")
        refused = masked(refusals.detail, self._secrets)

        if outcome.exceeded:
            detail = f"It went over the limit on {outcome.exceeded}. {refused}".strip()
            return Ending(answer, "timeout" if outcome.exceeded == "time" else "crashed", detail)
        if not crashed:
            return Ending(answer, "done", refused or None)
        said = _last_words(masked(outcome.stderr, self._secrets).strip() or answer)
        hint = _HIDDEN_HINT if _MISSES_A_FILE.search(said) and not refused else ""
        detail = f"{refused} {self._program.path} exited with status {outcome.exit_code}: {said}{hint}".strip()
        return Ending(answer, "error" if refusals.explain_crash else "crashed", detail)


def _files_among(arguments: Sequence[str]) -> list[Path]:
    return [Path(part) for part in arguments if os.path.isabs(part) and os.path.isfile(part)]


def _preferring_workspace(argument: str, workspace: Path) -> str:
    """Where the task and the host both have the file that an argument names, the task's is meant."""
    if isinstance(argument, Anchored) and not argument.is_script and os.path.lexists(workspace / argument.written):
        return argument.written
    return argument


def _users_own_texts(settings: AgentSettings) -> set[str]:
    texts = {*settings.command, *settings.env.values(), *settings.files.values()}
    if settings.preset:
        preset = presets()[settings.preset]
        texts -= {*preset.command, *preset.env.values(), *preset.files.values()}
    return texts


def _last_words(text: str) -> str:
    """Shorten a text to its end, between words: the gateway can mask an encoded secret only if it is whole."""
    if len(text) <= _DETAIL_CHARACTERS:
        return text
    return text[-_DETAIL_CHARACTERS:].split(maxsplit=1)[-1]
