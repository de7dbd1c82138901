"""Find Lean, and fit a sandbox to it."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from rolltap.core.errors import RolltapError
from rolltap.sandbox.base import Sandbox
from rolltap.sandbox.defaults import SandboxWithDefaults
from rolltap.sandbox.paths import search_path

HOW_TO_GET = "Install Lean 4.33 (`conda install -c conda-forge lean4`, or with elan) and put `lean` on PATH"
STACKS_MB = 1024 + 256  # one thread's is 1 GiB, whatever Lean is told


@dataclass(frozen=True)
class Toolchain:
    prefix: Path
    libraries: tuple[Path, ...]
    """The folders of LEAN_PATH."""

    def fit(self, sandbox: Sandbox) -> Sandbox:
        """Wrap a sandbox so that Lean runs in it."""
        env = {
            "PATH": f"{search_path()}:{self.prefix / 'bin'}",
            "LEAN_SYSROOT": str(self.prefix),
            "LEAN_PATH": ":".join(map(str, self.libraries)),
            "LEAN_NUM_THREADS": "1",
            "LEAN_STACK_SIZE_KB": "32768",
            "MIMALLOC_ARENA_RESERVE": "32768",  # in KiB. By default it takes 1 GiB at a time
        }
        env = {key: value for key, value in env.items() if value}
        return SandboxWithDefaults(sandbox, env=env, readable=(self.prefix, *self.libraries), mapped_mb=self._mapped_mb)

    def program(self, name: str) -> str:
        return str(self.prefix / "bin" / name)

    @cached_property
    def _mapped_mb(self) -> int:
        """Lean maps what it imports as writable, which counts as memory although it stays in the page cache."""
        folders = (self.prefix / "lib" / "lean", *self.libraries)
        files = (path for folder in folders for path in folder.rglob("*") if {".olean", ".ir"} & {*path.suffixes})
        return STACKS_MB + (sum(path.stat().st_size for path in files) >> 20)


def find_toolchain() -> Toolchain:
    found = _found(os.environ.get("PATH", ""), os.environ.get("LEAN_PATH", ""))
    if isinstance(found, str):
        raise RolltapError(f"{found}. {HOW_TO_GET}")
    return found


def missing_toolchain() -> str | None:
    try:
        find_toolchain()
    except RolltapError as error:
        return str(error)
    return None


@cache
def _found(path: str, lean_path: str) -> Toolchain | str:
    """Find Lean, or say why not. It is asked where it lives, since elan's `lean` only stands in for the real one."""
    program = shutil.which("lean", path=path)
    if not program:
        return "there is no `lean` on PATH"
    try:
        asked = subprocess.run([program, "--print-prefix"], capture_output=True, text=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired, UnicodeError) as error:
        return f"{program} does not run: {error}"
    prefix = Path(asked.stdout.strip())
    if asked.returncode or not prefix.is_absolute() or not (prefix / "bin" / "leanc").exists():
        return f"{program} names no Lean 4 installation with `leanc` ({(asked.stderr or asked.stdout).strip()[:200]})"
    folders = (Path(entry).resolve() for entry in lean_path.split(os.pathsep) if entry)
    return Toolchain(prefix.resolve(), tuple(folder for folder in folders if folder.is_dir()))
