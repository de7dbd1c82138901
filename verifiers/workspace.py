"""Compare, copy and keep workspaces. An agent wrote them, so no link is followed and no pipe is opened."""

import base64
import os
import shutil
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Literal

from rolltap.core.errors import RolltapError
from rolltap.traces.types import Change

MAX_PATH_BYTES = 2048
MAX_PATHS = 500_000

Difference = Literal["added", "modified", "deleted", "chmod"]


class Unwieldy(RolltapError):
    """A workspace is too deep or too large to examine. That is the policy's doing."""


def walk(folder: Path | None) -> dict[str, os.stat_result]:
    """Files, folders, links and pipes, parents first. What an agent closed to its owner can be read again."""
    found: dict[str, os.stat_result] = {}
    pending = [""] if folder else []
    if folder:
        _open_up(folder, os.lstat(folder), 0o700)
    while folder and pending:
        prefix = pending.pop()
        for entry in sorted(os.scandir(folder / prefix), key=lambda entry: entry.name):
            if len(os.fsencode(name := prefix + entry.name)) > MAX_PATH_BYTES or len(found) >= MAX_PATHS:
                raise Unwieldy(f"the workspace has over {MAX_PATHS:,} paths, or one of over {MAX_PATH_BYTES} bytes")
            status = entry.stat(follow_symlinks=False)
            if stat.S_ISDIR(status.st_mode):
                pending.append(f"{name}/")
                found[name] = _open_up(entry.path, status, 0o500)
            elif stat.S_ISREG(status.st_mode):
                found[name] = _open_up(entry.path, status, 0o400)
            elif stat.S_ISLNK(status.st_mode) or stat.S_ISFIFO(status.st_mode):
                found[name] = status
    return found


def _open_up(path: Path | str, status: os.stat_result, rights: int) -> os.stat_result:
    if status.st_mode & rights == rights:
        return status
    os.chmod(path, stat.S_IMODE(status.st_mode) | rights)
    return os.lstat(path)


def _writable(folder: Path) -> Path:
    if not os.access(folder, os.W_OK | os.X_OK):
        _open_up(folder, os.lstat(folder), 0o700)
    return folder


def _kind(status: os.stat_result) -> Literal["file", "program", "folder", "link", "pipe"]:
    if stat.S_ISREG(status.st_mode):
        return "program" if status.st_mode & 0o100 else "file"
    return "folder" if stat.S_ISDIR(status.st_mode) else "pipe" if stat.S_ISFIFO(status.st_mode) else "link"


def _mode(status: os.stat_result) -> int:
    """A file loses its set-id bits whenever the sandbox gives it to another user, so they do not count."""
    return status.st_mode & (0o7777 if stat.S_ISDIR(status.st_mode) else 0o1777)


def _content(path: Path, status: os.stat_result) -> bytes:
    kind = _kind(status)
    return (
        b"" if kind in ("folder", "pipe") else os.fsencode(os.readlink(path)) if kind == "link" else path.read_bytes()
    )


def differences(start: Path | None, workspace: Path) -> dict[str, Difference]:
    """By content, since an agent can set a file's times."""
    before, after = walk(start), walk(workspace)
    found: dict[str, Difference] = {name: "deleted" for name in before if name not in after}
    for name, status in after.items():
        if not (start and (old := before.get(name))):
            found[name] = "added"
        elif stat.S_IFMT(old.st_mode) != stat.S_IFMT(status.st_mode) or (
            _kind(status) != "folder"
            and (old.st_size != status.st_size or _content(start / name, old) != _content(workspace / name, status))
        ):
            found[name] = "modified"
        elif _mode(old) != _mode(status):
            found[name] = "chmod"
    return found


def copy_into(source: Path, target: Path) -> None:
    """`target` holds none of the source's paths yet. Modes are kept, and so are times, for build tools."""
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
            copy_file(source / name, target / name)
    for name, status in reversed(paths.items()):  # last, since a folder may be read-only
        if stat.S_ISDIR(status.st_mode):
            shutil.copystat(source / name, target / name)


def copy_file(source: Path, target: Path) -> None:
    """Or a link, or a pipe."""
    if stat.S_ISFIFO(os.lstat(source).st_mode):
        os.mkfifo(target)
        shutil.copystat(source, target)
    else:
        shutil.copy2(source, target, follow_symlinks=False)


def _place(root: Path, name: str) -> Path:
    """Makes what leads to `name` real folders inside `root`."""
    parts = PurePosixPath(name).parts
    if not parts or parts[0] == "/" or ".." in parts:
        raise RolltapError(f"{name!r} is not a path inside the workspace")
    path = root
    for part in parts[:-1]:
        if (path := _writable(path) / part).is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
            path.mkdir()
    return _writable(path) / parts[-1]


def cleared(root: Path, name: str) -> Path:
    """Makes room to write `name`: nothing is there, and what leads to it is real folders inside `root`."""
    if not (path := _place(root, name)).is_symlink() and path.is_dir():
        for inner, status in reversed(walk(path).items()):  # `rmtree` recurses, and a tree can be deeper than that
            with suppress(OSError):
                _writable((path / inner).parent)
                (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(path / inner)
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    return path


def write_tree(root: Path, files: Mapping[str, str | None]) -> None:
    for name, text in files.items():
        if text is not None:
            cleared(root, name).write_bytes(text.encode(errors="replace"))
        elif os.path.islink(root / name) or not os.path.isdir(root / name):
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
            changes.append(Change(name, _kind(status), content.decode(), mode=_mode(status)))
        except UnicodeDecodeError:
            changes.append(Change(name, _kind(status), base64.b64encode(content).decode(), True, _mode(status)))
    return tuple(changes)


def apply_changes(workspace: Path, changes: tuple[Change, ...]) -> None:
    root, folders = workspace.resolve(), list[Change]()
    for change in changes:
        content = base64.b64decode(change.content) if change.base64 else change.content.encode()
        path = _place(workspace, change.path)
        if change.kind != "folder" or path.is_symlink() or not path.is_dir():  # else only its mode has changed
            cleared(workspace, change.path)
        if change.kind == "folder":
            path.mkdir(exist_ok=True)
            folders.append(change)
        elif change.kind == "link":
            path.symlink_to(os.fsdecode(content))
        elif change.kind == "pipe":
            os.mkfifo(path)
        elif change.kind != "gone":
            path.write_bytes(content)
        if change.kind in ("file", "program", "pipe"):
            path.chmod(change.mode if change.mode is not None else 0o755 if change.kind == "program" else 0o644)
    for change in reversed(folders):  # last, since a folder may be read-only
        if (
            change.mode is not None
            and os.path.isdir(path := workspace / change.path)
            and path.resolve() == root / change.path
        ):
            path.chmod(change.mode)
