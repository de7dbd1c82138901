"""A task's own Python: the one that has its dependencies. The agent and the tests both get it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rolltap.sandbox.base import Command, Outcome, Sandbox, SandboxSettings
from rolltap.sandbox.paths import program_paths, search_path


@dataclass(frozen=True)
class Equipped:
    """A sandbox in which every command has some more variables, and can read some more folders."""

    inner: Sandbox
    env: Mapping[str, str]
    readable: Sequence[Path] = ()

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def limits(self) -> SandboxSettings:
        return self.inner.limits

    async def run(self, command: Command) -> Outcome:
        readable = [*command.readable, *self.readable]
        return await self.inner.run(replace(command, env={**self.env, **command.env}, readable=readable))


@dataclass(frozen=True)
class Interpreter:
    program: str

    @classmethod
    def at(cls, path: str | Path) -> "Interpreter":
        """`path` is the program, or the folder of its environment. A link is kept: it is what tells an environment."""
        return cls(os.path.abspath(Path(path, "bin", "python") if Path(path).is_dir() else path))

    def unmet(self, sandbox: Sandbox) -> str | None:
        return None if os.access(self.program, os.X_OK) else f"tasks.python: {self.program} is not a program"

    async def start(self, workspace: Path, sandbox: Sandbox) -> Sandbox:
        program = Path(self.program)
        return Equipped(sandbox, {"PATH": f"{program.parent}:{search_path()}"}, program_paths(program))
