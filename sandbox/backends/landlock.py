"""The fallback for containers that forbid namespaces: a user of its own, Landlock, seccomp and resource limits.

There is no /etc/passwd or /dev/shm, so `whoami` and the locks of `multiprocessing` fail. A named port where nothing
listens is not reported.
"""

import json
import os
import subprocess
import threading
import time
from typing import Any

import psutil

from rolltap.sandbox.base import Command, Outcome, SandboxError, SandboxSettings
from rolltap.sandbox.forking import forked
from rolltap.sandbox.launch import limited, resource_limits, script, wired
from rolltap.sandbox.network import shared_loopback
from rolltap.sandbox.paths import always_readable, scratch_folder, search_path
from rolltap.sandbox.places import refuse_fixed_paths
from rolltap.sandbox.seccomp import landlock_filter
from rolltap.sandbox.supervise import Launch, announced, supervise
from rolltap.sandbox.users import UIDS, leased_user

_READABLE = ("/dev/urandom", "/dev/random", "/proc/self", "/proc/cpuinfo", "/proc/meminfo", "/proc/stat")
_RESOLVES_LOCALHOST = ("/etc/hosts", "/etc/nsswitch.conf")
_WRITABLE = ("/dev/null", "/dev/zero")
_LISTING_SECONDS = 0.1


class Landlock:
    name = "landlock"

    def __init__(self, limits: SandboxSettings) -> None:
        if os.geteuid() != 0:
            raise SandboxError("it needs root, to give each command a user of its own")
        self.limits = limits
        self._readable = always_readable()
        self._processes = _ProcessTable()

    async def run(self, command: Command) -> Outcome:
        refuse_fixed_paths(command, self.name)
        async with shared_loopback(command, self.limits) as network:
            with scratch_folder() as home, leased_user(command.workspace) as uid:
                os.chown(home, uid, uid)
                readable = [*map(str, [*self._readable, *command.readable]), *_READABLE]
                if command.network and self.limits.ports:
                    readable += _RESOLVES_LOCALHOST
                settings = {
                    "uid": uid,
                    "ports": network.ports,
                    "readable": readable,
                    "writable": [str(command.workspace), str(home), *_WRITABLE],
                    "seccomp": landlock_filter(tcp=bool(network.ports)).hex(),
                }
                confined = [*script("confine.py"), json.dumps(settings), *limited(self.limits, command.mapped_mb)]
                confinement = {"landlock": settings, "limits": resource_limits(self.limits, command.mapped_mb)}
                with forked(command, confinement) as fork:
                    argv, env = wired(fork.command, network, home)
                    launch = Launch(
                        argv=[*confined, "env", *(f"{key}={value}" for key, value in env.items()), *announced(argv)],
                        env={"PATH": search_path()},
                        members=lambda _: self._processes.of(uid),
                        sweep=lambda _: _end_all_of(uid),
                        scratch=[home],
                    )
                    return network.report(await supervise(launch, fork.command, self.limits, cwd=command.workspace))


class _ProcessTable:
    """One recent listing of the machine's processes, for all commands. A listing for each would cost their square."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listed: list[tuple[int, Any]] = []
        self._expires = 0.0

    def of(self, uid: int) -> list[Any]:
        with self._lock:
            if time.monotonic() >= self._expires:
                processes = psutil.process_iter(["uids"])
                self._listed = [(process.info["uids"].real, process) for process in processes if process.info["uids"]]
                self._expires = time.monotonic() + _LISTING_SECONDS
            return [process for owner, process in self._listed if owner == uid]


def _end_all_of(uid: int) -> None:
    """Kill a leased user's processes. Sent as that user, one signal reaches them all, however fast they fork."""
    assert uid in UIDS
    subprocess.run(["/bin/sh", "-c", "kill -9 -1"], user=uid, group=uid, cwd="/", capture_output=True, check=False)
