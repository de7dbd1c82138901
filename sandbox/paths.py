"""What of the host a sandboxed command can read."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rolltap.sandbox.scratch import new_folder, remove_folder

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
_ETC = ("alternatives", "ld.so.cache", "localtime", "mime.types", "os-release", "ssl/certs", "ssl/openssl.cnf")
SCRIPTS = Path(__file__).resolve().with_name("inside")


def always_readable() -> list[Path]:
    """List the system's programs, and the Python environment that rolltap runs in."""
    paths = [
        *map(Path, _SYSTEM),
        *(Path("/etc", name) for name in _ETC),
        Path(sys.prefix),
        Path(sys.base_prefix),
        *program_paths(Path(sys.executable)),
    ]
    return [path for path in dict.fromkeys(paths) if path.exists()]


def program_paths(program: Path) -> list[Path]:
    """List what a program needs in order to start. For one in a virtual environment, that and the Python behind it."""
    paths = [program]
    for place in (program, program.resolve()):
        root = place.parent.parent
        if (root / "pyvenv.cfg").is_file():
            python = root / "bin" / "python"
            paths += [root, python.resolve().parent.parent]
            while python.is_symlink():  # each link on the way must be there too
                python = Path(os.path.normpath(python.parent / python.readlink()))
                paths.append(python)
        elif any(root.glob("lib/python3*/os.py")):  # a whole installation, as pyenv and conda make
            paths.append(root)
    return [path for path in dict.fromkeys(paths) if path != Path("/")]


def search_path() -> str:
    return f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin"


@contextmanager
def scratch_folder(left: Path | None = None, parent: Path | None = None) -> Iterator[Path]:
    """Give an empty folder, or the one that a killed process left, and remove it afterwards."""
    folder = left or new_folder(parent)
    try:
        yield folder
    finally:
        remove_folder(folder)
