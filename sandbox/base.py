"""What a sandbox is asked to run, and what comes of it."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from pydantic import Field

from rolltap.traces.errors import RolltapError
from rolltap.traces.settings import Settings

BRIDGE_PORT = f"port-{secrets.token_hex(8)}"
"""Stands for the port to a command's bridge, in its arguments and environment. Random, so that no task holds it."""

Limit = Literal["time", "memory", "processes", "output", "disk"]


class SandboxError(RolltapError):
    """The sandbox failed. The command is not to blame."""


class SandboxSettings(Settings):
    kind: Literal["auto", "bubblewrap", "landlock", "unconfined"] = "auto"
    memory_mb: int = Field(default=2048, ge=32)
    processes: int = Field(default=128, ge=4)
    output_kb: int = Field(default=1024, ge=1)
    file_mb: int = Field(default=256, ge=1)
    disk_mb: int = Field(default=2048, ge=1)
    files: int = Field(default=200_000, ge=1)
    engine: Literal["auto", "docker", "podman", "none"] = "auto"  # for tasks that name an image
    pull: bool = False


@dataclass(frozen=True)
class Mount:
    """A host's folder, at a path that a task has fixed."""

    source: Path
    target: str
    writable: bool = False


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    workspace: Path
    """Its working folder, and the only one that outlasts it."""
    seconds: float
    stdin: bytes = b""
    env: Mapping[str, str] = field(default_factory=dict)
    readable: Sequence[Path] = ()
    """Beside the system's programs and this Python."""
    bridge: Path | None = None
    """A Unix socket: all that it can reach."""
    pass_fds: Sequence[int] = ()
    workdir: str | None = None
    """The absolute path at which it sees the workspace."""
    mounts: Sequence[Mount] = ()
    """Under root it runs as another user, so one that is not writable must be readable by all."""
    mapped_mb: int = 0
    """Room beside the limit on memory for what a program maps but does not allocate, as Lean does its library."""

    @property
    def writable(self) -> list[Path]:
        return [self.workspace, *(mount.source for mount in self.mounts if mount.writable)]


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    stdout: str
    stderr: str
    exceeded: Limit | None = None


class Sandbox(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def limits(self) -> SandboxSettings: ...

    async def run(self, command: Command) -> Outcome:
        """When this returns or is cancelled, nothing that the command started is still running."""
