"""What a Python command gets beyond any other: its project's files, and its libraries imported only once.

Preloading needs bubblewrap or Landlock, Python 3.11 or later and a command that begins with `python`; in an image, each
episode imports for itself. Imports that follow a change to `os.environ` are not preloaded, so set such variables in
`agent.env`.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rolltap.harness.agents.base import AgentSettings, Anchored
from rolltap.harness.agents.programs import Program
from rolltap.harness.agents.python.command import PythonCommand
from rolltap.harness.agents.python.project import find_project
from rolltap.harness.agents.python.project_copy import ProjectCopy
from rolltap.harness.agents.wiring import DEFAULT_ENV, addresses, filled
from rolltap.sandbox.base import Sandbox
from rolltap.sandbox.forking import ForkServer
from rolltap.sandbox.launch import base_env
from rolltap.sandbox.network import usual_network
from rolltap.sandbox.paths import SCRIPTS, always_readable

_LAUNCHER = SCRIPTS / "launcher.py"


@dataclass(frozen=True)
class Launch:
    argv: Sequence[str]
    """Up to the program's own arguments."""
    env: dict[str, str] = field(default_factory=dict)
    links: Sequence[Path] = ()
    """What it expects to find in its working folder."""
    fork_server: ForkServer | None = None


class PythonAgent:
    def __init__(
        self,
        command: PythonCommand,
        settings: AgentSettings,
        program: Program,
        secrets: Mapping[str, str],
        private: Sequence[Path],
    ) -> None:
        self._command = command
        self._settings = settings
        self._program = program
        self._secrets = secrets
        self._fork_server: ForkServer | None = None

        env = {"PYTHONNOUSERSITE": "1", "PYTHONPATH": settings.env.get("PYTHONPATH", "")}
        self._project = find_project(command, settings.project or _usual_folder(command), env, private)
        self.literals = self._project.literals

        self.readable = [_LAUNCHER]
        if command.kind == "script":
            self.readable.append(Path(command.target))
        self._copy = None
        if self._project.files:
            self._copy = ProjectCopy(self._project.files, [path.resolve() for path in settings.readable])
            self.readable += [*self._copy.readable, *(path.resolve() for path in settings.readable)]

    def launch(self, sandbox: Sandbox) -> Launch:
        """Say how to start the agent in this sandbox. With no sandbox it runs as it is, from its own files."""
        command, project = self._command, self._project
        confined = sandbox.name != "unconfined"

        def seen(path: Path) -> Path:
            return self._copy.path(path) if self._copy and confined else path

        argv = [str(command.python), *command.options]
        if confined:
            argv.append(str(_LAUNCHER))
        if command.kind != "script":
            argv += [command.kind, command.target]
        elif (script := Path(command.target).resolve()) in project.files:
            argv.append(str(seen(script)))
        else:
            argv.append(command.target)

        env = {}
        if project.import_roots:
            roots = [*(str(seen(root)) for root in project.import_roots), self._settings.env.get("PYTHONPATH")]
            env["PYTHONPATH"] = os.pathsep.join(filter(None, roots))
        if self._settings.preload and project.preloads_a_library and not self._fork_server:
            self._fork_server = self._new_fork_server(sandbox, env) if confined else None
        return Launch(argv, env, [seen(path) for path in project.read_in_place], self._fork_server)

    def _new_fork_server(self, sandbox: Sandbox, own_env: Mapping[str, str]) -> ForkServer:
        """Its environment is a guess at an episode's. A fork checks each variable that an import has read."""
        network = usual_network(sandbox.limits)
        values = addresses(f"http://127.0.0.1:{network.bridge_port}", "rolltap") | {"home": "/tmp"}
        env = base_env("/tmp") | network.env | {"PATH": self._program.search_path} | dict(self._secrets)
        for name, text in (DEFAULT_ENV | self._settings.env | dict(own_env)).items():
            env[name] = filled(text, values)
        return ForkServer(
            python=[str(self._command.python), *self._command.options],
            modules=self._project.preloads,
            own_modules=sorted(self._project.own_modules),
            env=env,
            readable=[*always_readable(), *self._program.readable, *self._settings.readable, *self.readable],
        )


def _usual_folder(command: PythonCommand) -> Path:
    """Give the config's folder if the script counts from it. Otherwise the script's own, or the current one."""
    if isinstance(command.target, Anchored):
        return command.target.folder
    return Path(command.target).parent if command.kind == "script" else Path.cwd()
