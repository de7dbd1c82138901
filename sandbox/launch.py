"""What every kind of sandbox puts around a command."""

import sys
from collections.abc import Mapping
from pathlib import Path

from rolltap.sandbox.base import BRIDGE_PORT, Command, SandboxSettings
from rolltap.sandbox.network import Network
from rolltap.sandbox.paths import SCRIPTS, search_path

THREADS_PER_PROCESS = 4  # the kernel's limit counts threads, so it is set above the limit on processes
SOCKETS = "/run/rolltap"  # where relay.py finds the network's sockets


def wired(command: Command, network: Network, home: Path | str) -> tuple[list[str], Mapping[str, str]]:
    """Return the command's arguments, and its whole environment: nothing of ours is inherited."""

    def filled(text: str) -> str:
        return text.replace(BRIDGE_PORT, str(network.bridge_port)) if network.bridge_port else text

    env = base_env(home) | network.env | {key: filled(value) for key, value in command.env.items()}
    return [filled(part) for part in command.argv], env


def base_env(home: Path | str) -> dict[str, str]:
    return {
        "PATH": search_path(),
        "HOME": str(home),
        "TMPDIR": str(home),
        "LANG": "C.UTF-8",
        "USER": "agent",
        "PYTHONDONTWRITEBYTECODE": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }


def resource_limits(limits: SandboxSettings, mapped_mb: int) -> dict[str, int]:
    """Return the kernel's limits for each process, by prlimit's names."""
    return {
        # Not RLIMIT_AS, which breaks runtimes that reserve address space, such as Node.
        "data": (limits.memory_mb + mapped_mb) << 20,
        "fsize": limits.file_mb << 20,
        "core": 0,
        "nproc": limits.processes * THREADS_PER_PROCESS,
    }


def limited(limits: SandboxSettings, mapped_mb: int) -> list[str]:
    """Return the prefix that runs a command under `resource_limits`."""
    return ["prlimit", *(f"--{name}={value}" for name, value in resource_limits(limits, mapped_mb).items()), "--"]


def script(name: str) -> list[str]:
    """Return the prefix that runs one of the scripts in inside/."""
    return [sys.executable, "-I", "-S", str(SCRIPTS / name)]


def relay_arguments(network: Network) -> list[str]:
    return [SOCKETS, ",".join(map(str, network.sockets))]
