"""Docker or Podman, through its command line. Every call here blocks.

A build is trusted: its RUN lines have the engine's network. If rolltap is killed, `docker ps -a --filter label=rolltap`
lists the containers that are left.
"""

import functools
import hashlib
import json
import os
import shutil
import subprocess
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rolltap.sandbox.base import SandboxError

PULL_SECONDS = 3600


@dataclass(frozen=True)
class Engine:
    name: str
    program: str
    rootless: bool
    _configs: dict[str | Path, tuple[str, dict[str, Any]]] = field(default_factory=dict)
    _locks: dict[str | Path, threading.Lock] = field(default_factory=dict)

    def call(self, *arguments: str, seconds: float = 120) -> str:
        return _call(self.program, *arguments, seconds=seconds)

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
                    self.call("build", "--tag", name, str(image), seconds=build_seconds)
                elif pull and not self.has(name):
                    self.call("pull", "--", name, seconds=PULL_SECONDS)
                found = json.loads(self.call("image", "inspect", "--", name))[0]
                self._configs[image] = found["Id"], found.get("Config") or {}
            return self._configs[image]


def _call(program: str, *arguments: str, seconds: float) -> str:
    what = f"`{Path(program).name} {arguments[0]}`"
    try:
        done = subprocess.run([program, *arguments], stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise SandboxError(f"{what} did not end within {seconds:g} s") from None
    except (OSError, ValueError) as error:
        raise SandboxError(f"{what} did not start: {error}") from error
    if done.returncode:
        raise SandboxError(f"{what} failed: {' '.join(done.stderr.decode(errors='replace').split())[-300:]}")
    return done.stdout.decode(errors="replace")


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
    """Find an engine that answers, or say why there is none. A client with no daemon does not count."""
    if choice == "none":
        return "sandbox.engine is none"
    causes = []
    for name in ("docker", "podman") if choice == "auto" else (choice,):
        program = shutil.which(name)
        found = _probe(name, program) if program else f"{name} is not installed"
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
        return Engine("podman", program, rootless=os.geteuid() != 0)
    if info.get("ServerVersion"):  # some clients exit with 0 when they reach no daemon
        return Engine("docker", program, rootless="name=rootless" in (info.get("SecurityOptions") or ()))
    return f"{name} is installed, but `{name} info` reaches no engine"
