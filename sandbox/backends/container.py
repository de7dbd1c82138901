"""One running container, in which commands are started one after another. What they leave running stays.

The engine must be on this machine. Commands run as root, with the few capabilities that installing a package takes, and
the image's USER and ENTRYPOINT are not used. `fallocate` is allowed, and unlinked files on disk are not counted.
"""

import asyncio
import json
import os
import re
import secrets
import stat
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from rolltap.core.cancellation import run_uncancellable, shielded
from rolltap.sandbox.backends.docker_cli import HOSTNAME, NOWHERE, Engine, mount_options
from rolltap.sandbox.backends.leftovers import new_name, own_label
from rolltap.sandbox.base import Command, Mount, Outcome, SandboxError, SandboxSettings
from rolltap.sandbox.paths import scratch_folder
from rolltap.sandbox.supervise import Launch, supervise
from rolltap.sandbox.usage import Meter

_WATCH_SECONDS = 1
_ASK_SIZE_SECONDS = 10  # asking the engine costs far more than a look at free space
_ENGINE_FAILED = 125  # a client's own exit codes begin here
_KILLED = 137
_MAX_HOSTS_BYTES = 1 << 20
_MARK = "ROLLTAP_COMMAND"
_NO_SERVER = re.compile(r"rolltap-(idle|drain)|/relay\.py | \[\S+\]( <defunct>)? *$")  # our own, and zombies

_KILL_MARKED = """
for _ in 1 2 3 4 5; do
  found=$(grep -ls "$1" /proc/[0-9]*/environ)
  [ -z "$found" ] && { command -v grep; exit; }
  for file in $found; do pid=${file#/proc/}; kill -9 "${pid%/*}"; done
done
exit 1
"""
# The engine closes a command's output when it exits, and a server that it started would die of its next log line.
# So something else holds the pipes, and empties them once the engine has had time to take what is the command's.
_KEEP_PIPES = """# rolltap-drain
"$@"
status=$?
drain() { read -rt 5 <> <(:); while read -rN 65536; do :; done; }
if kill -0 -1 2>/dev/null; then
  exec 8</proc/$$/fd/1 9</proc/$$/fd/2 >/dev/null 2>&1
  drain <&8 &
  drain <&9 &
fi
exit $status
"""


def keeping_servers(bash: str, argv: Sequence[str]) -> list[str]:
    """Wrap a command, so that what it leaves running can go on writing to its output."""
    return [bash, "-c", _KEEP_PIPES, "bash", *argv]


@dataclass(frozen=True)
class Snapshot:
    """The files that a container starts from."""

    image: str
    hosts: bytes = f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n".encode()
    """Its /etc/hosts, which an engine leaves out of every image."""


class Container:
    """The first of `mounts` is the workspace. Whoever calls `start` must call `remove`, even if that fails."""

    _hosts: BinaryIO  # kept open, since the container's root can take away our right to read it

    def __init__(self, engine: Engine, mounts: Sequence[Mount], limits: SandboxSettings) -> None:
        self.name = new_name(engine.program)
        self.mounts = mounts
        self.overfull = False  # it went over the limit on disk, and was killed
        self._engine = engine
        self._limits = limits
        self._writable = [mount.source for mount in mounts if mount.writable]
        self._layer: list[Path] = []  # the folder that holds its changes to the root, if we may read that
        self._watching: asyncio.Task[None] | None = None
        self._killed = False
        self._out_of_memory_kills = 0
        self._files = ExitStack()

    async def start(self, snapshot: Snapshot, bash: str, beside: "Container | None") -> None:
        """Start it, with only a loopback: its own, or that of the container `beside`."""
        hosts = self._files.enter_context(scratch_folder()) / "hosts"
        hosts.write_bytes(snapshot.hosts)
        hosts.chmod(0o644)
        self._hosts = self._files.enter_context(hosts.open("rb"))
        mounts = [*self.mounts, Mount(hosts, "/etc/hosts", writable=True)]

        options = self._engine.options(self.name, self._limits, f"container:{beside.name}" if beside else "none")
        options += [*mount_options(mounts), f"--workdir={self.mounts[0].target}", "--detach", "--interactive"]
        # As the first process, bash reaps orphans and ignores the agent's signals. Nothing ever comes to be read.
        await self._call("run", *options, f"--entrypoint={bash}", snapshot.image, "-c", "read -r", "rolltap-idle")
        found = json.loads(await self._call("container", "inspect", self.name))[0]
        layer = ((found.get("GraphDriver") or {}).get("Data") or {}).get("UpperDir")
        if layer and os.access(layer, os.R_OK | os.X_OK):
            self._layer = [Path(layer)]
        self._watching = asyncio.create_task(self._watch_disk())

    async def run(self, argv: Sequence[str], env: Mapping[str, str], command: Command) -> Outcome:
        """Run `argv`, which is the command as `announced` wraps it. If it passes a limit, all that it started ends."""
        mark = f"{_MARK}={secrets.token_hex(8)}"
        variables = [f"--env={key}={value}" for key, value in env.items()]
        client = [self._engine.program, "exec", "--interactive", *variables, f"--env={mark}", self.name, *argv]
        launch = Launch(client, os.environ, members=lambda _: [], scratch=self._layer, keeps_modes=True)
        try:
            outcome = await supervise(launch, command, self._limits, cwd=NOWHERE)
        except asyncio.CancelledError:
            await shielded(self._end_command(mark))
            raise
        if self.overfull or outcome.exceeded == "disk":
            self.overfull = True
            await self.kill()
            return replace(outcome, exceeded="disk")
        if outcome.exceeded:
            await self._end_command(mark)
        elif outcome.exit_code >= _ENGINE_FAILED and await self.is_running():
            out_of_memory = outcome.exit_code == _KILLED and await self._ran_out_of_memory()
            return replace(outcome, exceeded="memory" if out_of_memory else None)
        return outcome

    async def shell(self, script: str, *arguments: str, stdin: bytes = b"", seconds: float = 30) -> str:
        argv = ["/bin/sh", "-c", script, "sh", *arguments]
        return await self._call("exec", "--interactive", self.name, *argv, stdin=stdin, seconds=seconds)

    async def is_running(self) -> bool:
        """Raises if it was removed or killed from outside, which is no doing of the policy's."""
        state = json.loads(await self._call("container", "inspect", self.name))[0]["State"]
        if state["Running"]:
            return True
        if state["ExitCode"] == _KILLED and not (self._killed or state["OOMKilled"]):
            raise SandboxError(f"the container {self.name} was killed from outside. Did {self._engine.name} restart?")
        return False

    async def has_servers(self) -> bool:
        """Tell whether its commands left anything running. If the policy hides a process, it is killed."""
        try:
            table = await self._call("top", self.name)
        except SandboxError:
            return await self.is_running()
        processes = re.findall(r"(?m)^\S+ +\d+ +\d+ .*", table)  # other lines are the rest of a command's arguments
        return not all(map(_NO_SERVER.search, processes))

    async def pause(self) -> bool:
        """Stop every process where it is. Returns False if the container has already ended."""
        try:
            await self._call("pause", self.name)
        except SandboxError:
            if await self.is_running():  # to kill its servers instead would fail an honest agent
                raise
            return False
        return True

    async def unpause(self) -> None:
        await self._call("unpause", self.name)

    async def kill(self) -> None:
        """End every process, and keep the files."""
        self._killed = True
        await self._call("stop", self.name)

    async def restart(self) -> None:
        await self._call("start", self.name)
        self._killed = False

    async def diff(self) -> str:
        return await self._call("diff", self.name, seconds=600)

    def hosts(self) -> bytes:
        return os.pread(self._hosts.fileno(), _MAX_HOSTS_BYTES, 0)

    def is_folder(self, path: str) -> bool:
        """Tell whether a changed path is a folder. False where we cannot read the engine's storage."""
        with suppress(OSError, ValueError):
            return any(stat.S_ISDIR(os.lstat(f"{layer}{path}").st_mode) for layer in self._layer)
        return False

    async def commit(self, image: str) -> None:
        await self._call("commit", "--pause=false", f"--change=LABEL {own_label()}", self.name, image, seconds=1800)

    async def remove(self) -> None:
        if self._watching:
            self._watching.cancel()
        with self._files:
            await run_uncancellable(lambda: self._engine.remove(self.name))

    async def _call(self, *arguments: str, stdin: bytes = b"", seconds: float = 120) -> str:
        return await run_uncancellable(lambda: self._engine.call(*arguments, stdin=stdin, seconds=seconds))

    async def _end_command(self, mark: str) -> None:
        """Kill one command's processes, which outlive the engine's client. Failing that, kill all."""
        try:
            await self.shell(_KILL_MARKED, mark, seconds=10)
        except SandboxError:
            await self.kill()

    async def _ran_out_of_memory(self) -> bool:
        """Ask the kernel's count, since an engine reports only on the first process."""
        before = self._out_of_memory_kills
        with suppress(SandboxError):
            said = await self.shell("cd /sys/fs/cgroup; cat memory.events memory/memory.oom_control; :")
            count = re.search(r"oom_kill (\d{1,9})", said)
            self._out_of_memory_kills = int(count[1]) if count else before
        return self._out_of_memory_kills != before

    async def _watch_disk(self) -> None:
        """Hold it to the limit on disk between commands too, since its servers go on writing."""
        meter = Meter([*self._writable, *self._layer], self._limits, mapped_mb=0)
        while True:
            await asyncio.sleep(_WATCH_SECONDS if self._layer else _ASK_SIZE_SECONDS)
            with suppress(SandboxError, OSError):  # the next command reports a broken engine
                if self.overfull or await asyncio.to_thread(self._is_overfull, meter):
                    self.overfull = True
                    return await self.kill()

    def _is_overfull(self, meter: Meter) -> bool:
        if meter.excess([]) == "disk":
            return True
        if self._layer:
            return False
        size = self._engine.call("container", "inspect", "--size", "--format={{json .SizeRw}}", self.name)
        return int(json.loads(size) or 0) > self._limits.disk_mb << 20


def reclaim(engine: Engine, image: str, folders: Sequence[Path]) -> None:
    """Give this user the files that a container's users made in `folders`, or we could not read or remove them."""
    if os.geteuid() == 0 or not folders:
        return
    search = ["find", *map(str, folders), "!", "-uid", str(os.geteuid()), "-print", "-quit"]
    if not subprocess.run(search, capture_output=True, check=False).stdout:
        return
    mounts = [Mount(folder, f"/rolltap/{number}", writable=True) for number, folder in enumerate(folders)]
    owner = "0:0" if engine.rootless else f"{os.geteuid()}:{os.getegid()}"  # a rootless engine's root is this user
    engine.run_once(image, mounts, ["/bin/sh", "-c", f"chown -hRP {owner} /rolltap/*"], seconds=600)
