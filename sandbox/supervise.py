"""Run a process to its end, holding it and its descendants to limits on time, memory, processes, output and disk."""

import asyncio
import math
import os
import shlex
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from rolltap.core.cancellation import finished
from rolltap.sandbox.base import Command, Limit, Outcome, SandboxError, SandboxSettings
from rolltap.sandbox.disk import full_disk_message
from rolltap.sandbox.usage import Meter

POLL_SECONDS = 0.2
STARTED = b"\x01"


class NotStarted(SandboxError):
    """The sandbox ended before it ran the command."""


@dataclass(frozen=True)
class Launch:
    argv: Sequence[str]
    env: Mapping[str, str]
    members: Callable[[int], list[Any]]
    """Given the first process's id, all the command's processes."""
    sweep: Callable[[int], None] | None = None
    """Ends those that outlive the first process."""
    scratch: Sequence[Path] = ()
    """Other folders of the host's that it can write."""
    keeps_modes: bool = False
    """It is root to its folders, so none can be closed to it, and its own users may need them to stay open."""


def announced(argv: Sequence[str]) -> list[str]:
    """Wrap a command so that it first runs a line from `supervise`, which sets its secrets, and then writes a byte.

    The byte tells a failed sandbox from a failed command.
    """
    script = '_newline="\n"; read -r _line; eval "$_line"; printf "\\001" >&2; exec "$@"'
    return ["/bin/sh", "-c", script, "sh", *argv]


def _export_line(secrets: Mapping[str, str]) -> bytes:
    """Build the shell line that sets a command's secrets.

    It goes on standard input, since arguments show in `ps` and an engine stores a container's variables.
    """
    exports = []
    for name, value in secrets.items():
        quoted = '"$_newline"'.join(map(shlex.quote, value.split("\n")))
        exports.append(f"export {name}={quoted}")
    return os.fsencode("; ".join(exports) + "\n")


def tree(pid: int) -> list[Any]:
    """List a process and its descendants."""
    found: dict[int, Any] = {}
    pending = [pid]
    # The kernel's lists of children are used where it keeps them, since psutil reads every process on the machine.
    listed = os.path.exists("/proc/thread-self/children")
    while pending:
        pid = pending.pop()
        if pid in found:
            continue
        with suppress(psutil.Error, OSError):
            found[pid] = process = psutil.Process(pid)
            if not listed:
                return [process, *process.children(recursive=True)]
            for thread in os.listdir(f"/proc/{pid}/task"):
                with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as file:
                    pending += map(int, file.read().split())
    return list(found.values())


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


class _Watch(asyncio.SubprocessProtocol):
    """Collects a process's output, up to the limit."""

    def __init__(self, output_bytes: int) -> None:
        self.output = {1: bytearray(), 2: bytearray()}
        self.room = output_bytes + len(STARTED)
        self.over = asyncio.Event()  # it has exited, or written too much
        self.exited = asyncio.Event()
        self.closed = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        holds_start_byte = fd == 2 and not self.output[2]  # which must be kept, however much stdout has taken
        self.output[fd] += data if holds_start_byte else data[: max(self.room, 0)]
        self.room -= len(data)
        if self.room < 0:
            self.over.set()

    def process_exited(self) -> None:
        self.over.set()
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


async def supervise(launch: Launch, command: Command, limits: SandboxSettings, cwd: Path | None = None) -> Outcome:
    """Run `launch` to its end or to a limit, then kill all that is left of it."""
    loop = asyncio.get_running_loop()
    meter = Meter([*command.writable, *launch.scratch], limits, command.mapped_mb)
    try:
        if not launch.keeps_modes:
            for folder in filter(Path.is_dir, command.writable):
                folder.chmod(0o700)  # an earlier command may have closed it, and that must not read as our fault
        if await asyncio.to_thread(meter.overfull):  # else each further command could add to it
            return Outcome(exit_code=-1, stdout="", stderr="", exceeded="disk")
        starting = loop.subprocess_exec(
            lambda: _Watch(limits.output_kb << 10),
            *launch.argv,
            env=launch.env,
            cwd=cwd,
            pass_fds=command.pass_fds,
            start_new_session=True,
        )
        # Cancelled in mid-start, asyncio kills the first process alone, then waits for ever on its children's pipes.
        (transport, watch), cancelled = await finished(asyncio.ensure_future(starting))
    except (OSError, ValueError) as error:
        raise SandboxError(f"cannot start {launch.argv[0]}: {error}") from error

    pid = transport.get_pid()
    exceeded: Limit | None = None
    polling = asyncio.create_task(_poll_limits(meter, lambda: launch.members(pid), watch))
    try:
        if cancelled:
            raise asyncio.CancelledError
        _send_input(transport, _export_line(command.secrets) + command.stdin)
        if not await _happens(watch.over, command.seconds):
            exceeded = "time"
        elif polling.done():
            exceeded = polling.result()
    finally:
        polling.cancel()
        if not watch.exited.is_set():
            members = launch.members(pid)  # listed first: the kill would break the tree that leads to them
            kill_group(pid)
            for process in members:
                with suppress(psutil.Error):
                    process.kill()
        if launch.sweep:
            launch.sweep(pid)
        try:
            await _happens(watch.closed, 5)
        finally:
            transport.close()

    before, started, stderr = bytes(watch.output[2]).partition(STARTED)
    if not exceeded and watch.room < 0:
        exceeded = "output"
    if not started and not exceeded:
        raise NotStarted(f"the sandbox did not start: {before.decode(errors='replace').strip()[-300:]}")
    if not exceeded and await asyncio.to_thread(meter.overfull):
        exceeded = "disk"
    code = transport.get_returncode()
    outcome = Outcome(
        exit_code=-1 if code is None else code,
        stdout=watch.output[1].decode(errors="replace"),
        stderr=stderr.decode(errors="replace"),
        exceeded=exceeded,
    )
    if exceeded in (None, "time"):  # a full disk can make a command hang, but excuses no other excess
        full = meter.full_disk(outcome.stdout + outcome.stderr)
        if full:
            raise SandboxError(full_disk_message(full))
    return outcome


def _send_input(transport: asyncio.SubprocessTransport, data: bytes) -> None:
    pipes: list[Any] = [transport.get_pipe_transport(number) for number in range(3)]
    for pipe in pipes:
        with suppress(ValueError):  # it has already closed
            os.fchmod(pipe.get_extra_info("pipe").fileno(), 0o666)  # so that another user can open /dev/stdout
    pipes[0].write(data)
    pipes[0].close()


async def _happens(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds if math.isfinite(seconds) else None):
            await event.wait()
    return event.is_set()


async def _poll_limits(meter: Meter, members: Callable[[], list[Any]], watch: _Watch) -> Limit:
    """Poll until a limit is exceeded. It is a task of its own, so that a long walk cannot delay the deadline."""
    try:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if limit := await asyncio.to_thread(lambda: meter.excess(members())):
                return limit
    finally:
        watch.over.set()
