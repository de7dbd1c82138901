"""The default sandbox: its own files, processes and network, through bubblewrap."""

import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from rolltap.sandbox.base import Command, Mount, Outcome, SandboxError, SandboxSettings
from rolltap.sandbox.forking import Fork, forked
from rolltap.sandbox.launch import SOCKETS, limited, relay_arguments, resource_limits, script, wired
from rolltap.sandbox.network import Network, own_loopback
from rolltap.sandbox.paths import SCRIPTS, always_readable, scratch_folder, search_path
from rolltap.sandbox.places import around, misplaced
from rolltap.sandbox.seccomp import bubblewrap_filter
from rolltap.sandbox.supervise import Launch, announced, supervise, tree
from rolltap.sandbox.users import leased_user

WORKSPACE = "/workspace"
_TEMPORARY = ("/tmp", "/dev/shm")
_MFD_CLOEXEC = 1


class Bubblewrap:
    """With `as_root`, root sets the sandbox up and then becomes another user. Otherwise a user namespace does."""

    name = "bubblewrap"

    def __init__(self, limits: SandboxSettings, as_root: bool) -> None:
        program = shutil.which("bwrap")
        if not program:
            raise SandboxError("bwrap is not installed (apt install bubblewrap)")
        self._program = program
        self.limits = limits
        self._as_root = as_root
        self._readable = always_readable()
        self._seccomp = bubblewrap_filter()
        self._can_size_tmpfs = b"--size" in subprocess.run([program, "--help"], capture_output=True).stdout

    async def run(self, command: Command) -> Outcome:
        async with own_loopback(command, self.limits) as network:
            with leased_user(*command.writable) if self._as_root else nullcontext() as uid:
                limits = resource_limits(self.limits, command.mapped_mb)
                confinement = {"uid": uid, "seccomp": self._seccomp.hex(), "limits": limits}
                with forked(command, confinement) as fork:
                    return network.report(await self._run(fork, network, uid))

    async def _run(self, fork: Fork, network: Network, uid: int | None) -> Outcome:
        command = fork.command
        argv, env = wired(command, network, "/tmp")
        # The command's own variables, such as LD_PRELOAD, are set only once it is confined.
        argv = ["env", *(f"{key}={value}" for key, value in env.items()), *announced(argv)]
        if network.sockets:
            argv = [*script("relay.py"), *relay_arguments(network), *argv]
        with _etc(uid) as etc_files, _holding(self._seccomp) as seccomp, self._temporary_on_disk() as on_disk:
            bwrap = [self._program, *self._isolation(), *self._files(command, network, etc_files, on_disk)]
            bwrap += ["--seccomp", str(seccomp), "--"]
            launch = Launch(
                argv=[*bwrap, *_becoming(uid), *limited(self.limits, command.mapped_mb), *argv],
                env={"PATH": search_path()},
                members=lambda pid: tree(pid) + fork.processes(),
                scratch=[on_disk] if on_disk else [],
            )
            command = replace(command, pass_fds=[*command.pass_fds, *etc_files, seccomp])
            return await supervise(launch, command, self.limits)

    @contextmanager
    def _temporary_on_disk(self) -> Iterator[Path | None]:
        """Ubuntu 22.04's bubblewrap cannot bound a tmpfs. There, temporary files count towards the disk's limit."""
        if self._can_size_tmpfs:
            yield None
            return
        with scratch_folder() as parent:
            for folder in _TEMPORARY:
                source = parent / Path(folder).name
                source.mkdir()
                source.chmod(0o1777)
            yield parent

    def _isolation(self) -> list[str]:
        options = ["--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts", "--unshare-cgroup-try"]
        options += ["--hostname", "sandbox", "--die-with-parent", "--cap-drop", "ALL"]
        if not self._as_root:
            return [*options, "--unshare-user"]
        # Enough to enter the workspace and change user. setpriv gives them up before the command starts.
        return [*options, "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_DAC_READ_SEARCH"]

    def _files(
        self, command: Command, network: Network, etc_files: dict[int, str], on_disk: Path | None
    ) -> Iterator[str]:
        """Yield the options that build the sandbox's file system."""
        yield from ("--proc", "/proc", "--dev", "/dev")
        for folder in _TEMPORARY:
            if on_disk:
                yield from ("--bind", str(on_disk / Path(folder).name), folder)
            else:
                yield from ("--perms", "1777", "--size", str(self.limits.file_mb << 20), "--tmpfs", folder)

        mounts = [Mount(command.workspace, command.workdir or WORKSPACE, writable=True), *command.mounts]
        readable = {*self._readable, *command.readable}
        if network.sockets:
            readable.add(SCRIPTS / "relay.py")
        if command.workdir or command.mounts:
            fault = misplaced([mount.target for mount in mounts], needed=readable)
            if fault:
                raise SandboxError(fault)
        outermost = sorted(path for path in readable if readable.isdisjoint(path.parents))
        targets = [Path(mount.target) for mount in mounts]
        host_mounts = [Mount(part, str(part)) for path in outermost for part in around(path, targets)]

        made = {Path("/"), Path("/tmp")}
        for mount in (*host_mounts, *mounts):
            for parent in reversed(Path(mount.target).parents):  # else bubblewrap makes them closed to other users
                if parent not in made:
                    made.add(parent)
                    yield from ("--dir", str(parent))
            if mount not in mounts and mount.source not in readable and mount.source.is_symlink():
                yield from ("--symlink", os.readlink(mount.source), mount.target)  # it may lead to the host's secrets
            else:
                yield from ("--bind" if mount.writable else "--ro-bind", str(mount.source), mount.target)
        for descriptor, name in etc_files.items():
            yield from ("--perms", "0644", "--file", str(descriptor), name)
        for port, path in network.sockets.items():
            yield from ("--dir", "/run", "--dir", SOCKETS, "--ro-bind", str(path), f"{SOCKETS}/{port}.sock")
        yield from ("--chdir", mounts[0].target, "--remount-ro", "/dev", "--remount-ro", "/")


@contextmanager
def _etc(uid: int | None) -> Iterator[dict[int, str]]:
    """Make up the /etc files that programs expect, with nothing of the host's. Yields their paths by descriptor."""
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
    """Yield the descriptor of an in-memory file that holds `data`."""
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor = libc.memfd_create(b"rolltap", _MFD_CLOEXEC)  # conda's Python has no os.memfd_create
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    try:
        os.pwrite(descriptor, data, 0)
        yield descriptor
    finally:
        os.close(descriptor)


def _becoming(uid: int | None) -> list[str]:
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", "--inh-caps=-all", "--"] if uid else []
