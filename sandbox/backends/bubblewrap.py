"""The default sandbox: its own files, processes and network, through bubblewrap."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from rolltap.sandbox.base import Command, Mount, Outcome, SandboxError, SandboxSettings
from rolltap.sandbox.forking import Fork, forked
from rolltap.sandbox.launch import SOCKETS, limited, relay_arguments, resource_limits, script, wired
from rolltap.sandbox.network import Network, own_loopback
from rolltap.sandbox.paths import SCRIPTS, always_readable, search_path
from rolltap.sandbox.places import around, misplaced
from rolltap.sandbox.seccomp import bubblewrap_filter
from rolltap.sandbox.supervise import Launch, announced, supervise, tree
from rolltap.sandbox.users import leased_user

WORKSPACE = "/workspace"


class Bubblewrap:
    """With `as_root`, root sets the sandbox up and then becomes another user. Otherwise a user namespace does."""

    name = "bubblewrap"

    def __init__(self, limits: SandboxSettings, as_root: bool) -> None:
        if not (program := shutil.which("bwrap")):
            raise SandboxError("bwrap is not installed (apt install bubblewrap)")
        self._program = program
        self.limits = limits
        self._as_root = as_root
        self._readable = always_readable()

    async def run(self, command: Command) -> Outcome:
        async with own_loopback(command, self.limits) as network:
            with leased_user(*command.writable) if self._as_root else nullcontext() as uid:
                limits = resource_limits(self.limits, command.mapped_mb)
                with forked(command, {"uid": uid, "seccomp": bubblewrap_filter().hex(), "limits": limits}) as fork:
                    return network.report(await self._run(fork, network, uid))

    async def _run(self, fork: Fork, network: Network, uid: int | None) -> Outcome:
        command = fork.command
        argv, env = wired(command, network, "/tmp")
        # The command's own variables, such as LD_PRELOAD, are set only once it is confined.
        argv = ["env", *(f"{key}={value}" for key, value in env.items()), *announced(argv)]
        if network.sockets:
            argv = [*script("relay.py"), *relay_arguments(network), *argv]
        with _etc(uid) as made_up, _holding(bubblewrap_filter()) as seccomp:
            outer = [self._program, *self._isolation(), *self._files(command, network, made_up)]
            outer += ["--seccomp", str(seccomp), "--", *_becoming(uid)]
            launch = Launch(
                [*outer, *limited(self.limits, command.mapped_mb), *argv],
                {"PATH": search_path()},
                members=lambda pid: tree(pid) + fork.processes(),
            )
            return await supervise(
                launch, replace(command, pass_fds=[*command.pass_fds, *made_up, seccomp]), self.limits
            )

    def _isolation(self) -> list[str]:
        options = ["--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts", "--unshare-cgroup-try"]
        options += ["--hostname", "sandbox", "--die-with-parent", "--cap-drop", "ALL"]
        if not self._as_root:
            return [*options, "--unshare-user"]
        # Enough to enter the workspace and change user. setpriv gives them up before the command starts.
        return options + [f for c in ("SETUID", "SETGID", "DAC_READ_SEARCH") for f in ("--cap-add", f"CAP_{c}")]

    def _files(self, command: Command, network: Network, made_up: dict[int, str]) -> Iterator[str]:
        yield from ("--proc", "/proc", "--dev", "/dev")
        for folder in ("/tmp", "/dev/shm"):
            yield from ("--perms", "1777", "--size", str(self.limits.file_mb << 20), "--tmpfs", folder)
        mounts = [Mount(command.workspace, command.workdir or WORKSPACE, writable=True), *command.mounts]
        readable = {*self._readable, *command.readable, *([SCRIPTS / "relay.py"] if network.sockets else [])}
        if (command.workdir or command.mounts) and (fault := misplaced([m.target for m in mounts], readable)):
            raise SandboxError(fault)
        outermost = sorted(path for path in readable if readable.isdisjoint(path.parents))
        targets = [Path(mount.target) for mount in mounts]
        made = {Path("/"), Path("/tmp")}
        for mount in (*(Mount(part, str(part)) for path in outermost for part in around(path, targets)), *mounts):
            for parent in reversed(Path(mount.target).parents):  # else bubblewrap makes them closed to other users
                if parent not in made:
                    made.add(parent)
                    yield from ("--dir", str(parent))
            if mount not in mounts and mount.source not in readable and mount.source.is_symlink():
                yield from ("--symlink", os.readlink(mount.source), mount.target)  # it may lead to the host's secrets
            else:
                yield from ("--bind" if mount.writable else "--ro-bind", str(mount.source), mount.target)
        for descriptor, name in made_up.items():
            yield from ("--perms", "0644", "--file", str(descriptor), name)
        for port, path in network.sockets.items():
            yield from ("--dir", "/run", "--dir", SOCKETS, "--ro-bind", str(path), f"{SOCKETS}/{port}.sock")
        yield from ("--chdir", mounts[0].target, "--remount-ro", "/dev", "--remount-ro", "/")


@contextmanager
def _etc(uid: int | None) -> Iterator[dict[int, str]]:
    """Files that programs expect, with nothing of the host's in them: their descriptors, and where each belongs."""
    user, group = (uid, uid) if uid else (os.getuid(), os.getgid())
    texts = {
        "/etc/passwd": f"agent:x:{user}:{group}::/tmp:/bin/sh\n",
        "/etc/group": f"agent:x:{group}:\n",
        "/etc/hosts": "127.0.0.1 localhost sandbox\n",
    }
    with ExitStack() as stack:
        yield {stack.enter_context(_holding(text.encode())): name for name, text in texts.items()}


@contextmanager
def _holding(data: bytes) -> Iterator[int]:
    descriptor = os.memfd_create("rolltap")
    try:
        os.pwrite(descriptor, data, 0)
        yield descriptor
    finally:
        os.close(descriptor)


def _becoming(uid: int | None) -> list[str]:
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", "--inh-caps=-all", "--"] if uid else []
