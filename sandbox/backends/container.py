"""Each command in a new container of one image. Only the workspace outlasts it.

The engine must be on this machine, and the image's USER and ENTRYPOINT are not used. An outside agent's program is
mounted from the host, so it must run on the image's C library. `fallocate` is allowed, and unlinked files on disk are
not counted.
"""

import os
import secrets
import shlex
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rolltap.core.cancellation import run_uncancellable
from rolltap.sandbox.backends.docker_cli import Engine
from rolltap.sandbox.base import Command, Mount, Outcome, SandboxError, SandboxSettings
from rolltap.sandbox.launch import SOCKETS, THREADS_PER_PROCESS, relay_arguments, wired
from rolltap.sandbox.network import Network, own_loopback
from rolltap.sandbox.paths import SCRIPTS, program_paths
from rolltap.sandbox.places import misplaced
from rolltap.sandbox.supervise import Launch, announced, supervise

_RELAY = "/run/relay.py"
_IMAGES_OWN = {Path(name) for name in ("/usr", "/usr/local", "/bin", "/lib", "/etc")}
_KILLED = 137


@asynccontextmanager
async def created(engine: Engine, *arguments: str) -> AsyncIterator[str]:
    """Create a container, not yet started, and yield its name. It is removed afterwards, with all that runs in it."""
    name = f"rolltap-{secrets.token_hex(8)}"
    options = ["--name", name, "--label", "rolltap", "--pull", "never", "--stop-timeout", "0", "--network", "none"]

    def remove() -> None:
        try:
            engine.call("rm", "--force", "--volumes", name)
        except SandboxError as error:
            if "no such container" not in str(error).lower():
                raise

    try:
        await run_uncancellable(lambda: engine.call("create", *options, "--entrypoint", "/bin/sh", *arguments))
        yield name
    finally:
        await run_uncancellable(remove)


@dataclass(frozen=True)
class Container:
    engine: Engine
    image: str
    workdir: str
    limits: SandboxSettings

    @property
    def name(self) -> str:
        return self.engine.name

    async def run(self, command: Command) -> Outcome:
        if command.pass_fds:
            raise SandboxError("a container cannot be handed descriptors, so function tests cannot run in an image")
        async with own_loopback(command, self.limits) as network:
            return network.report(await self._run(command, network))

    async def _run(self, command: Command, network: Network) -> Outcome:
        argv, env = wired(command, network, "/tmp")
        variables = [f"--env={key}={value}" for key, value in env.items() if key != "PATH" or key in command.env]
        argv = announced(argv)
        if network.sockets:
            relay = f'exec "$(command -v python3 || echo {shlex.quote(sys.executable)})" -I -S {_RELAY} "$@"'
            argv = ["/bin/sh", "-c", relay, "sh", *relay_arguments(network), *argv]
        options = [*self._isolation(), *self._files(command, network), *variables]
        async with created(self.engine, *options, self.image, *argv[1:]) as name:
            start = [self.engine.program, "start", "--attach", "--interactive", name]
            outcome = await supervise(Launch(start, os.environ, members=lambda _: []), command, self.limits)
            if outcome.exit_code == _KILLED and not outcome.exceeded:
                with suppress(SandboxError):
                    said = await run_uncancellable(
                        lambda: self.engine.call("inspect", "--format={{.State.OOMKilled}}", name)
                    )
                    return replace(outcome, exceeded="memory" if said.strip() == "true" else None)
            return outcome

    def _isolation(self) -> Iterator[str]:
        limits = self.limits
        # The user that owns the workspace. Under a rootless engine, the container's root is that user.
        yield "--user=0:0" if self.engine.rootless else f"--user={os.getuid()}:{os.getgid()}"
        yield from ("--interactive", "--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges")
        yield from ("--log-driver=none", "--no-healthcheck", "--hostname=sandbox")
        yield from (f"--memory={limits.memory_mb}m", f"--memory-swap={limits.memory_mb}m")
        yield f"--pids-limit={limits.processes * THREADS_PER_PROCESS}"
        yield from (f"--ulimit=fsize={limits.file_mb << 20}", "--ulimit=core=0", "--ulimit=nofile=4096")
        yield "--ulimit=nproc=4096"  # an engine's default may be above the hard limit of its own process
        yield f"--tmpfs=/tmp:rw,exec,mode=1777,size={limits.file_mb}m"
        if self.engine.name == "podman":
            yield "--http-proxy=false"  # else it passes the host's proxy variables, which may hold a password

    def _files(self, command: Command, network: Network) -> Iterator[str]:
        mounts = [Mount(command.workspace, command.workdir or self.workdir, writable=True), *command.mounts]
        readable = set(command.readable)
        if network.sockets:  # the relay needs a Python, which the image may lack
            readable.update(program_paths(Path(sys.executable)))
        readable -= _IMAGES_OWN
        readable = {path for path in readable if readable.isdisjoint(path.parents) and not _is_systems(path)}
        if fault := misplaced([mount.target for mount in mounts], readable):
            raise SandboxError(fault)
        mounts += [Mount(path, str(path)) for path in sorted(readable)]
        if network.sockets:
            mounts.append(Mount(SCRIPTS / "relay.py", _RELAY))
            mounts += [Mount(path, f"{SOCKETS}/{port}.sock") for port, path in network.sockets.items()]
        yield f"--workdir={mounts[0].target}"
        for mount in mounts:
            if set(',"\n') & set(f"{mount.source}{mount.target}"):
                raise SandboxError(f"{mount.source} at {mount.target}: a mount's paths can hold no comma or quote")
            access = "" if mount.writable else ",readonly"
            yield f"--mount=type=bind,source={mount.source},target={mount.target}{access}"


def _is_systems(path: Path) -> bool:
    """Tell whether a path is a system program. The host's /usr/bin/python3 must not replace the image's."""
    return path.parent in (Path("/bin"), Path("/usr/bin"))
