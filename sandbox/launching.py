"""What every kind of sandbox puts around a command."""

import asyncio
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from rolltap.sandbox.base import BRIDGE_PORT, Command, SandboxSettings
from rolltap.sandbox.paths import HERE, search_path

THREADS_PER_PROCESS = 4  # the kernel's limit counts threads, so it is set above the limit on processes


def with_port(command: Command, port: int | None, home: Path | str) -> tuple[list[str], Mapping[str, str]]:
    """The command's arguments, and its whole environment: nothing of ours is inherited."""

    def filled(text: str) -> str:
        return text.replace(BRIDGE_PORT, str(port)) if port else text

    env = {"PATH": search_path(), "HOME": str(home), "TMPDIR": str(home), "LANG": "C.UTF-8", "USER": "agent"}
    env |= {"PYTHONDONTWRITEBYTECODE": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return [filled(part) for part in command.argv], env | {key: filled(value) for key, value in command.env.items()}


def limited(limits: SandboxSettings, mapped_mb: int) -> list[str]:
    """RLIMIT_DATA rather than RLIMIT_AS, which breaks runtimes that reserve address space, such as Node."""
    count = f"--nproc={limits.processes * THREADS_PER_PROCESS}"
    data = f"--data={(limits.memory_mb + mapped_mb) << 20}"
    return ["prlimit", data, f"--fsize={limits.file_mb << 20}", "--core=0", count, "--"]


def script(name: str) -> list[str]:
    return [sys.executable, "-I", "-S", str(HERE / name)]


@asynccontextmanager
async def host_port(bridge: Path | None) -> AsyncIterator[int | None]:
    """A loopback port that leads to the bridge, for sandboxes that share the host's network."""
    if bridge is None:
        yield None
        return
    server = await asyncio.start_server(partial(_relay, bridge), "127.0.0.1", 0)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()


async def _relay(bridge: Path, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        far_reader, far_writer = await asyncio.open_unix_connection(bridge)
        await asyncio.gather(_pump(reader, far_writer), _pump(far_reader, writer))
    finally:
        writer.close()


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()
