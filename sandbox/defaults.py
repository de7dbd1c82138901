"""Wrap a sandbox, so that every command of a task gets the task's variables and folders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rolltap.sandbox.base import Command, Mount, Outcome, Sandbox, SandboxSettings


@dataclass(frozen=True)
class SandboxWithDefaults:
    """Adds these to each command. Where the two differ, the command's own variable, workdir or mount wins."""

    sandbox: Sandbox
    env: Mapping[str, str] = field(default_factory=dict)
    readable: Sequence[Path] = ()
    workdir: str | None = None
    mounts: Sequence[Mount] = ()
    mapped_mb: int = 0
    pristine: bool = False

    @property
    def name(self) -> str:
        return self.sandbox.name

    @property
    def limits(self) -> SandboxSettings:
        return self.sandbox.limits

    async def run(self, command: Command) -> Outcome:
        mounts = {mount.target: mount for mount in (*self.mounts, *command.mounts)}
        merged = replace(
            command,
            env={**self.env, **command.env},
            readable=[*self.readable, *command.readable],
            workdir=command.workdir or self.workdir,
            mounts=list(mounts.values()),
            mapped_mb=max(self.mapped_mb, command.mapped_mb),
            pristine=self.pristine or command.pristine,
        )
        return await self.sandbox.run(merged)


def pristine(sandbox: Sandbox) -> Sandbox:
    """Wrap a verifier's sandbox, so that its commands see the task's image as it was before the agent ran."""
    return SandboxWithDefaults(sandbox, pristine=True)
