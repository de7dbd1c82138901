"""Compare, copy and keep workspaces. An agent wrote them, so no link is followed and no pipe is opened."""

import base64
import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Literal

from rolltap.sandbox.paths import scratch_folder
from rolltap.traces.errors import RolltapError
from rolltap.traces.types import Change

MAX_PATH_BYTES = 2048
MAX_PATHS = 500_000

Difference = Literal["added", "modified", "deleted"]


class Unwieldy(RolltapError):
    """A workspace is too deep or too large to examine. That is the policy's doing."""


def walk(folder: Path | None) -> dict[str, os.stat_result]:
    """Files, folders and links, parents first. What an agent closed to its owner is opened again."""
    found: dict[str, os.stat_result] = {}
    pending = [""] if folder else []
    while folder and pending:
        prefix = pending.pop()
        _open_up(path := folder / prefix, os.lstat(path), 0o700)
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            if len(os.fsencode(name := prefix + entry.name)) > MAX_PATH_BYTES or len(found) >= MAX_PATHS:
                raise Unwieldy(f"the workspace has over {MAX_PATHS:,} paths, or one of over {MAX_PATH_BYTES} bytes")
            status = entry.stat(follow_symlinks=False)
            if stat.S_ISDIR(status.st_mode):
                pending.append(f"{name}/")
            elif stat.S_ISREG(status.st_mode):
                _open_up(Path(entry.path), status, 0o400)
            elif not stat.S_ISLNK(status.st_mode):
                continue
            found[name] = status
    return found


def _open_up(path: Path, status: os.stat_result, rights: int) -> None:
    if status.st_mode & rights != rights:
        path.chmod(stat.S_IMODE(status.st_mode) | rights)


def _kind(status: os.stat_result) -> Literal["file", "program", "folder", "link"]:
    if stat.S_ISREG(status.st_mode):
        return "program" if status.st_mode & 0o100 else "file"
    return "folder" if stat.S_ISDIR(status.st_mode) else "link"


def _content(path: Path, status: os.stat_result) -> bytes:
    kind = _kind(status)
    return b"" if kind == "folder" else os.fsencode(os.readlink(path)) if kind == "link" else path.read_bytes()


def differences(start: Path | None, workspace: Path) -> dict[str, Difference]:
    """By content, since an agent can set a file's times."""
    before, after = walk(start), walk(workspace)
    found: dict[str, Difference] = {name: "deleted" for name in before if name not in after}
    for name, status in after.items():
        if not (start and (old := before.get(name))):
            found[name] = "added"
        elif _kind(old) != _kind(status) or (
            _kind(status) != "folder"
            and (old.st_size != status.st_size or _content(start / name, old) != _content(workspace / name, status))
        ):
            found[name] = "modified"
    return found


def copy_into(source: Path, target: Path) -> None:
    """`target` holds none of the source's paths yet. Times are kept, for build tools."""
    paths = walk(source)
    if sum(max(0, status.st_size - 512 * status.st_blocks) for status in paths.values()) > 1 << 30:
        raise Unwieldy("the workspace has sparse files of over 1 GiB")
    copies: dict[int, Path] = {}  # hard links stay links, or a small workspace could make a huge copy
    for name, status in paths.items():
        if stat.S_ISDIR(status.st_mode):
            (target / name).mkdir()
        elif (first := copies.setdefault(status.st_ino, target / name)) != target / name:
            os.link(first, target / name, follow_symlinks=False)
        else:
            shutil.copy2(source / name, target / name, follow_symlinks=False)


@contextmanager
def copy_of(workspace: Path) -> Iterator[Path]:
    with scratch_folder() as copy:
        copy_into(workspace, copy)
        yield copy


def cleared(root: Path, name: str) -> Path:
    """Makes room to write `name`: nothing is there, and what leads to it is real folders inside `root`."""
    parts = PurePosixPath(name).parts
    if not parts or parts[0] == "/" or ".." in parts:
        raise RolltapError(f"{name!r} is not a path inside the workspace")
    path = root
    for part in parts[:-1]:
        if (path := path / part).is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
            path.mkdir()
    if (path := path / parts[-1]).is_dir() and not path.is_symlink():
        for inner, status in reversed(walk(path).items()):  # `rmtree` recurses, and a tree can be deeper than that
            with suppress(OSError):
                (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(path / inner)
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    return path


def write_tree(root: Path, files: Mapping[str, str | None]) -> None:
    for name, text in files.items():
        if text is not None:
            cleared(root, name).write_bytes(text.encode(errors="replace"))
        elif (root / name).is_symlink() or not (root / name).is_dir():
            cleared(root, name).mkdir()


def changes_of(workspace: Path, changed: Mapping[str, Difference], max_bytes: int) -> tuple[Change, ...] | None:
    """None if they take more than `max_bytes`, or a name is not UTF-8."""
    changes: list[Change] = []
    for name, difference in changed.items():
        status = None if difference == "deleted" else os.lstat(workspace / name)
        max_bytes -= len(name) + 40 + (status.st_size if status and _kind(status) != "folder" else 0)
        if max_bytes < 0 or os.fsencode(name) != name.encode(errors="replace"):
            return None
        if not status:
            changes.insert(0, Change(name, "gone"))  # children before their parents
            continue
        content = _content(workspace / name, status)
        try:
            changes.append(Change(name, _kind(status), content.decode()))
        except UnicodeDecodeError:
            changes.append(Change(name, _kind(status), base64.b64encode(content).decode(), base64=True))
    return tuple(changes)


def apply_changes(workspace: Path, changes: tuple[Change, ...]) -> None:
    for change in changes:
        path = cleared(workspace, change.path)
        content = base64.b64decode(change.content) if change.base64 else change.content.encode()
        if change.kind == "folder":
            path.mkdir()
        elif change.kind == "link":
            path.symlink_to(os.fsdecode(content))
        elif change.kind != "gone":
            path.write_bytes(content)
            path.chmod(0o755 if change.kind == "program" else 0o644)
