"""What a sandbox is asked to run, and what comes of it."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self

from pydantic import AfterValidator, Field

from rolltap.core.errors import RolltapError
from rolltap.core.settings import Settings

BRIDGE_PORT = f"port-{secrets.token_hex(8)}"
"""Stands for the port to a command's bridge, in its arguments and environment. Random, so that no task holds it."""

Limit = Literal["time", "memory", "processes", "output", "disk"]


class SandboxError(RolltapError):
    """The sandbox failed. The command is not to blame."""


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def of(cls, host: str, port: int) -> Self:
        """Build an address in the one spelling that settings are compared with."""
        host = host.lower().removesuffix(".")
        return cls("127.0.0.1" if host in ("localhost", "::1") else host, port)

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return self.host == "127.0.0.1"


def _checked_port(port: int) -> int:
    if not 1024 <= port <= 65535:
        raise ValueError("give a port from 1024 to 65535: a sandbox has no right to serve a lower one")
    return port


def _checked_host(host: str) -> str:
    parsed = re.fullmatch(r"([a-z0-9_-]+(?:\.[a-z0-9_-]+)*)(?::([1-9][0-9]*))?", host.lower())
    if not parsed or int(parsed[2] or 0) > 65535:
        raise ValueError(f"{host!r} is no host. Write api.example.com or api.example.com:8443, with no scheme or *")
    if Address.of(parsed[1], 0).is_loopback:
        raise ValueError(f"{host!r} is this machine. Name its port in sandbox.ports")
    return parsed[0]


class SandboxSettings(Settings):
    """The `[sandbox]` section of a config. Each limit is for one command, with all its processes."""

    kind: Literal["auto", "bubblewrap", "landlock", "unconfined"] = "auto"
    memory_mb: int = Field(default=2048, ge=32)
    processes: int = Field(default=128, ge=4)
    output_kb: int = Field(default=1024, ge=1)
    file_mb: int = Field(default=256, ge=1)
    disk_mb: int = Field(default=2048, ge=1)
    files: int = Field(default=200_000, ge=1)
    engine: Literal["auto", "docker", "podman", "none"] = "auto"  # for tasks that name an image
    pull: bool = False
    ports: tuple[Annotated[int, AfterValidator(_checked_port)], ...] = ()  # of the host's loopback
    hosts: tuple[Annotated[str, AfterValidator(_checked_host)], ...] = ()  # with no port, 80 and 443

    def allows(self, address: Address) -> bool:
        """Tell whether `ports` or `hosts` names this address."""
        if address.is_loopback:
            return address.port in self.ports
        if str(address) in self.hosts:
            return True
        return address.host in self.hosts and address.port in (80, 443)


class Forks(Protocol):
    """A fork server, as a sandbox sees it."""

    def request(self, confinement: Mapping[str, Any], descriptors: Sequence[int]) -> None: ...


@dataclass(frozen=True)
class Mount:
    """A host's folder, at a path that a task has fixed."""

    source: Path
    target: str
    writable: bool = False


@dataclass(frozen=True)
class Command:
    """A program to run in a sandbox, and all that it may see and reach."""

    argv: Sequence[str]
    workspace: Path
    """Its working folder, and the only one that outlasts it."""
    seconds: float
    """The limit on its wall-clock time."""
    stdin: bytes = b""
    env: Mapping[str, str] = field(default_factory=dict)
    readable: Sequence[Path] = ()
    """Paths of the host's that it can read, beside the system's programs and this Python."""
    bridge: Path | None = None
    """A Unix socket, which it reaches at BRIDGE_PORT."""
    pass_fds: Sequence[int] = ()
    workdir: str | None = None
    """The absolute path at which it sees the workspace."""
    mounts: Sequence[Mount] = ()
    """Further folders. Under root it runs as another user, so one that is not writable must be readable by all."""
    mapped_mb: int = 0
    """Room beside the limit on memory for what a program maps but does not allocate, as Lean does its library."""
    network: bool = False
    """Whether it may reach `sandbox.ports` and `sandbox.hosts`. The agent may, and so may SWE-bench's tests."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Further variables, whose values are put on no command line and in no file."""
    fork_server: Forks | None = None
    """Starts a command that runs launcher.py faster. Only bubblewrap and Landlock use it."""
    pristine: bool = False
    """In an image, it then sees none of the agent's changes outside the workspace. Only for a verifier's command."""

    @property
    def writable(self) -> list[Path]:
        return [self.workspace, *(mount.source for mount in self.mounts if mount.writable)]


@dataclass(frozen=True)
class Outcome:
    """How a command ended."""

    exit_code: int
    stdout: str
    stderr: str
    exceeded: Limit | None = None
    """The limit that it went over, if any."""
    refused: Sequence[Address] = ()
    """What it tried to reach and may not, as far as the proxy and launcher.py saw."""
    unreachable: Sequence[Address] = ()
    """What it was allowed to reach, and did not answer."""


class Sandbox(Protocol):
    """Runs untrusted commands. backends/ has the implementations, and choose.py picks one."""

    @property
    def name(self) -> str: ...

    @property
    def limits(self) -> SandboxSettings: ...

    async def run(self, command: Command) -> Outcome:
        """Run a command to its end. When this returns or is cancelled, nothing that it started is still running.

        Only in an image does what the agent's commands leave running last until the tests.
        A command that fails or goes over a limit gives an `Outcome`. Only a fault of the sandbox raises `SandboxError`.
        """
