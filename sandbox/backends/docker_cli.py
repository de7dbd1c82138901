"""Docker or Podman, through its command line. Every call here blocks.

A build is trusted: its RUN lines have the engine's network.
"""

import functools
import hashlib
import json
import os
import resource
import shutil
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rolltap.sandbox.backends.leftovers import new_name, own_label, remove_abandoned
from rolltap.sandbox.base import Mount, SandboxError, SandboxSettings
from rolltap.sandbox.launch import THREADS_PER_PROCESS
from rolltap.sandbox.paths import scratch_folder

PULL_SECONDS = 3600
HOSTNAME = "sandbox"
NOWHERE = Path("/proc")  # a client's working folder: Podman leaves a file there when a container runs out of memory

# Both engines give all of these by default. Without FSETID, `chmod g+s` succeeds and does nothing. sshd needs a chroot.
_CAPABILITIES = (
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "NET_BIND_SERVICE",
    "SETGID",
    "SETUID",
    "SYS_CHROOT",
)
_EMPTY_IMAGE = "localhost/rolltap:empty"
_EMPTY_ARCHIVE = bytes(10240)


@dataclass(frozen=True, eq=False)
class Engine:
    name: str
    program: str
    rootless: bool
    _configs: dict[str | Path, tuple[str, dict[str, Any]]] = field(default_factory=dict)
    _locks: dict[str | Path, threading.Lock] = field(default_factory=dict)

    def call(self, *arguments: str, stdin: bytes = b"", seconds: float = 120) -> str:
        return _call(self.program, *arguments, stdin=stdin, seconds=seconds)

    def options(self, name: str, limits: SandboxSettings, network: str = "none") -> list[str]:
        """List the options that confine a container, and mark it as this process's."""
        options = [f"--name={name}", f"--label={own_label()}", "--pull=never", "--stop-timeout=0"]
        options += [f"--network={network}", "--log-driver=none", "--no-healthcheck"]
        if network == "none" or self.name == "podman":  # Docker takes the name from the network's owner
            options.append(f"--hostname={HOSTNAME}")
        options.append("--security-opt=label=disable")  # or SELinux closes every mounted folder to it
        options += ["--user=0:0", "--security-opt=no-new-privileges", "--cap-drop=ALL"]
        options += [f"--cap-add={capability}" for capability in _CAPABILITIES]
        options += [f"--memory={limits.memory_mb}m", f"--memory-swap={limits.memory_mb}m"]
        options.append(f"--pids-limit={limits.processes * THREADS_PER_PROCESS}")
        options += [f"--ulimit=fsize={limits.file_mb << 20}", "--ulimit=core=0", "--ulimit=nofile=4096"]
        if self.name == "podman":
            options.append(f"--ulimit=nproc={_most_processes()}")
            options.append("--http-proxy=false")  # else it passes the host's proxy variables, which may hold a password
            options.append("--image-volume=ignore")  # a snapshot would leave a volume out
        return options

    @contextmanager
    def created(self, image: str) -> Iterator[str]:
        """Create a container that is never started, and yield its name."""
        name = new_name(self.program)
        try:
            self.call("create", *self.options(name, SandboxSettings()), "--entrypoint=/bin/sh", image)
            yield name
        finally:
            self.remove(name)

    def run_once(
        self, image: str, mounts: Sequence[Mount], argv: Sequence[str], stdin: bytes = b"", seconds: float = 120
    ) -> str:
        """Run a command of our own in a new container. Returns what it printed."""
        name = new_name(self.program)
        options = [*self.options(name, SandboxSettings()), *mount_options(mounts), "--rm", "--workdir=/"]
        if stdin:
            options.append("--interactive")
        try:
            return self.call("run", *options, f"--entrypoint={argv[0]}", image, *argv[1:], stdin=stdin, seconds=seconds)
        except SandboxError:
            with suppress(SandboxError):
                self.remove(name)
            raise

    def remove(self, container: str) -> None:
        try:
            self.call("rm", "--force", "--volumes", container)
        except SandboxError as error:
            if "no such container" not in str(error).lower():
                raise

    def remove_image(self, image: str) -> None:
        with suppress(SandboxError):  # what is left goes when this process ends
            self.call("rmi", image)

    def has(self, image: str) -> bool:
        try:
            return image in self._configs or bool(self.call("image", "inspect", "--", image))
        except SandboxError:
            return False

    def ready(self, image: str | Path, pull: bool, build_seconds: float) -> tuple[str, dict[str, Any]]:
        """Pull an image or build a Dockerfile's folder, once, if need be. Returns the image's id and config."""
        with self._locks.setdefault(image, threading.Lock()):
            if image not in self._configs:
                name = image if isinstance(image, str) else f"localhost/rolltap:{_digest(image)}"
                if isinstance(image, Path) and not self.has(name):
                    self.call("build", "--tag", name, str(image.resolve()), seconds=build_seconds)
                elif pull and not self.has(name):
                    self.call("pull", "--", name, seconds=PULL_SECONDS)
                found = json.loads(self.call("image", "inspect", "--", name))[0]
                self._configs[image] = found["Id"], found.get("Config") or {}
            return self._configs[image]


def mount_options(mounts: Sequence[Mount]) -> Iterator[str]:
    for mount in mounts:
        if set(',"\n') & set(f"{mount.source}{mount.target}"):
            raise SandboxError(f"{mount.source} at {mount.target}: a mount's paths can hold no comma or quote")
        access = "" if mount.writable else ",readonly"
        yield f"--mount=type=bind,source={mount.source.absolute()},target={mount.target}{access}"


def _most_processes() -> int:
    """Find the highest limit that Podman can set. Its default is higher, which takes a right that root may lack."""
    most = int(Path("/proc/sys/kernel/pid_max").read_text())
    _, ours = resource.getrlimit(resource.RLIMIT_NPROC)
    return most if ours == resource.RLIM_INFINITY else min(most, ours)


def _call(program: str, *arguments: str, stdin: bytes = b"", seconds: float) -> str:
    what = f"`{Path(program).name} {arguments[0]}`"
    try:
        done = subprocess.run([program, *arguments], input=stdin, capture_output=True, timeout=seconds, cwd=NOWHERE)
    except subprocess.TimeoutExpired:
        raise SandboxError(f"{what} did not end within {seconds:g} s") from None
    except (OSError, ValueError) as error:
        raise SandboxError(f"{what} did not start: {error}") from error
    if done.returncode:
        raise SandboxError(f"{what} failed: {' '.join(done.stderr.decode(errors='replace').split())[-300:]}")
    return done.stdout.decode(errors="surrogateescape")


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        digest.update(ascii((str(path.relative_to(folder)), path.lstat().st_mode)).encode())
        if path.is_symlink():
            digest.update(os.fsencode(path.readlink()))
        elif path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def find_engine(choice: str) -> Engine | str:
    """Find an engine that can run a container, or say why there is none."""
    if choice == "none":
        return "sandbox.engine is none"
    causes = []
    for name in ("docker", "podman") if choice == "auto" else (choice,):
        program = shutil.which(name)
        found = _probe(name, os.path.abspath(program)) if program else f"{name} is not installed"
        if isinstance(found, Engine):
            return found
        causes.append(found)
    return "; ".join(causes)


@functools.cache
def _probe(name: str, program: str) -> Engine | str:
    try:
        info = json.loads(_call(program, "info", "--format", "{{json .}}", seconds=30))
    except (SandboxError, ValueError):
        info = {}
    if "host" in info:  # Podman, even if it is installed as `docker`
        engine = Engine("podman", program, rootless=os.geteuid() != 0)
        cgroups = info["host"].get("cgroupVersion"), info["host"].get("cgroupManager")
        has_cgroups = not engine.rootless or cgroups == ("v2", "systemd")
    elif info.get("ServerVersion"):  # some clients exit with 0 when they reach no daemon
        engine = Engine("docker", program, rootless="name=rootless" in (info.get("SecurityOptions") or ()))
        has_cgroups = info.get("CgroupDriver") != "none"
    else:
        return f"{name} is installed, but `{name} info` reaches no engine"
    if not has_cgroups:  # it would accept the limits, and ignore them
        return f"{name} cannot limit or pause a container here. Without root, it needs cgroups v2 and systemd"
    try:
        _try_out(engine)
    except SandboxError as error:
        return f"{name} is installed, but cannot run a container: {error}"
    return engine


def _try_out(engine: Engine) -> None:
    """Run the host's own shell in an empty image, which needs no registry. What killed runs left is removed first."""
    containers = engine.call("ps", "--all", "--filter=label=rolltap", "--format={{.Names}}")
    snapshots = engine.call("images", "--filter=label=rolltap", "--format={{.Repository}}")
    remove_abandoned(engine.program, [*containers.split(), *snapshots.split()])
    if not engine.has(_EMPTY_IMAGE):
        engine.call("import", "-", _EMPTY_IMAGE, stdin=_EMPTY_ARCHIVE)
    folders = filter(Path.exists, map(Path, ("/usr", "/bin", "/lib", "/lib64", "/nix/store")))
    mounts = [Mount(folder, str(folder)) for folder in folders]
    with scratch_folder() as workspace:
        mounts.append(Mount(workspace, "/workspace", writable=True))
        engine.run_once(_EMPTY_IMAGE, mounts, ["/bin/sh", "-c", ": > /workspace/written"])
        if not (workspace / "written").exists():
            raise SandboxError(f"it does not share {workspace.parent} with this machine. Set TMPDIR to a shared folder")
