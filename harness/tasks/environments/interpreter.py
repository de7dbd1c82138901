"""A task's own Python: the one that has its dependencies. The agent and the tests both get it."""

import os
from dataclasses import dataclass
from pathlib import Path

from rolltap.sandbox.base import Sandbox
from rolltap.sandbox.defaults import SandboxWithDefaults
from rolltap.sandbox.paths import program_paths, search_path


@dataclass(frozen=True)
class Interpreter:
    program: str

    @classmethod
    def at(cls, path: str | Path) -> "Interpreter":
        """Find the interpreter at `path`, which is the program or the folder of its environment.

        Links are not resolved, since Python finds its virtual environment by the link's path.
        """
        program = Path(path, "bin", "python") if Path(path).is_dir() else path
        return cls(os.path.abspath(program))

    def missing_requirements(self, sandbox: Sandbox) -> str | None:
        return None if os.access(self.program, os.X_OK) else f"tasks.python: {self.program} is not a program"

    async def start(self, workspace: Path, sandbox: Sandbox) -> Sandbox:
        program = Path(self.program)
        env = {"PATH": f"{program.parent}:{search_path()}"}
        return SandboxWithDefaults(sandbox, env=env, readable=program_paths(program))
