"""What is put beside a Harbor script in the sandbox: clean copies of its files, and the stand-ins."""

import codecs
import os
import shlex
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from rolltap.core.errors import RolltapError
from rolltap.sandbox.base import Mount, Sandbox
from rolltap.sandbox.defaults import SandboxWithDefaults
from rolltap.sandbox.paths import program_paths, scratch_folder
from rolltap.verifiers.harbor.offline_installers import HOME, PROGRAMS
from rolltap.verifiers.workspace import cleared

PRELUDE = f'export ROLLTAP_PATH="$PATH" PATH={HOME}/bin:"$PATH" ROLLTAP_JOURNAL=/proc/$$/fd/2 ROLLTAP_WORKDIR="$PWD"\n'
"""For a shell whose standard error is kept for the stand-ins' journal."""

_PYTEST = ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py")
_SHIM = f"""#!/bin/sh
python=$(PATH=$ROLLTAP_PATH; command -v python3 || echo {shlex.quote(sys.executable)})
exec "$python" -I {HOME}/offline_installers.py "${{0##*/}}" "$@"
"""


def copy_clean(source: Path, root: Path, name: str) -> None:
    """Copy a file or folder, readable by all. Scripts lose byte order marks and carriage returns; data does not."""
    if source.is_symlink():
        cleared(root, name).symlink_to(source.readlink())
    elif source.is_dir():
        if (root / name).is_symlink() or not (root / name).is_dir():
            cleared(root, name).mkdir()
        (root / name).chmod(0o755)
        for child in source.iterdir():
            copy_clean(child, root, f"{name}/{child.name}")
    elif source.is_file():
        with source.open("rb") as file:
            is_script = file.read(5).removeprefix(codecs.BOM_UTF8).startswith(b"#!") or source.suffix == ".sh"
        target = cleared(root, name)
        if is_script:
            data = source.read_bytes().removeprefix(codecs.BOM_UTF8)
            has_binary_payload = b"\0" in data
            target.write_bytes(data if has_binary_payload else data.replace(b"\r\n", b"\n"))
        else:
            shutil.copyfile(source, target)
        target.chmod(0o755 if is_script or source.stat().st_mode & stat.S_IXUSR else 0o644)


@contextmanager
def clean_mount(source: Path, target: str) -> Iterator[Mount]:
    with scratch_folder() as folder:
        copy_clean(source.resolve(), folder, "copy")
        yield Mount(folder / "copy", target)


@contextmanager
def with_stand_ins(sandbox: Sandbox) -> Iterator[Sandbox]:
    """Add the offline installers to a sandbox. They are on the PATH of a script that begins with `PRELUDE`."""
    with scratch_folder() as folder:
        (folder / "bin").mkdir()
        (folder / "lib").mkdir()
        for name in ("offline_installers.py", "guarded_pytest.py"):
            shutil.copyfile(Path(__file__).with_name(name), folder / name)
        (folder / "shim").write_text(_SHIM)
        for path in (folder, *folder.iterdir()):
            path.chmod(0o755)
        for program in PROGRAMS:
            os.symlink("../shim", folder / "bin" / program)
        packages = []
        for name in _PYTEST:  # for an image whose Python has no pytest
            spec = find_spec(name)
            if spec and spec.origin:
                path = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
                packages += [path, *path.parent.glob(f"{name}-*.dist-info")]  # pluggy reads its version there
        for path in packages:
            os.symlink(path, folder / "lib" / path.name)
        yield SandboxWithDefaults(
            sandbox, readable=[*program_paths(Path(sys.executable)), *packages], mounts=[Mount(folder, HOME)]
        )


def journal(text: str) -> dict[str, list[str]]:
    """Group the journal's lines by their first word."""
    entries: dict[str, list[str]] = {}
    for line in text.split("\n"):
        kind, _, rest = line.partition(" ")
        entries.setdefault(kind, []).append(rest)
    return entries


def require_no_needs(place: str, needs: list[str]) -> None:
    if needs:
        raise RolltapError(f"{place}: it needs {', '.join(dict.fromkeys(needs))[:400]}, which the sandbox lacks")
