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
_BYTES_A_CHANGE = 40  # beside its name and content

Difference = Literal["added", "modified", "deleted", "chmod"]


class Unwieldy(RolltapError):
    """A workspace is too deep or too large to examine. That is the policy's doing."""


def walk(folder: Path | None) -> dict[str, os.stat_result]:
    """List the files, folders, links and pipes under `folder`, parents first.

    What an agent closed to its owner is made readable again.
    """
    if folder is None:
        return {}
    _open_up(folder, os.lstat(folder), 0o700)
    found: dict[str, os.stat_result] = {}
    pending = [""]
    while pending:
        prefix = pending.pop()
        for entry in sorted(os.scandir(folder / prefix), key=lambda entry: entry.name):
            name = prefix + entry.name
            if len(os.fsencode(name)) > MAX_PATH_BYTES or len(found) >= MAX_PATHS:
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
    """Add permissions to a path, if it lacks them. Returns its status afterwards."""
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
    if stat.S_ISDIR(status.st_mode):
        return "folder"
    return "pipe" if stat.S_ISFIFO(status.st_mode) else "link"


def _is_real_folder(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def _mode(status: os.stat_result) -> int:
    """Return the permissions, but not a file's set-id bits: it loses those when the sandbox changes its owner."""
    return status.st_mode & (0o7777 if stat.S_ISDIR(status.st_mode) else 0o1777)


def _content(path: Path, status: os.stat_result) -> bytes:
    kind = _kind(status)
    if kind in ("folder", "pipe"):
        return b""
    return os.fsencode(os.readlink(path)) if kind == "link" else path.read_bytes()


def differences(start: Path | None, workspace: Path) -> dict[str, Difference]:
    """Find the paths that differ between two folders. Contents are compared, since an agent can set a file's times."""
    before, after = walk(start), walk(workspace)
    found: dict[str, Difference] = {name: "deleted" for name in before if name not in after}
    for name, new in after.items():
        old = before.get(name)
        if start is None or old is None:
            found[name] = "added"
        elif _is_modified(start / name, old, workspace / name, new):
            found[name] = "modified"
        elif _mode(old) != _mode(new):
            found[name] = "chmod"
    return found


def _is_modified(old_path: Path, old: os.stat_result, new_path: Path, new: os.stat_result) -> bool:
    if stat.S_IFMT(old.st_mode) != stat.S_IFMT(new.st_mode):
        return True
    if stat.S_ISDIR(new.st_mode):
        return False
    return old.st_size != new.st_size or _content(old_path, old) != _content(new_path, new)


def copy_into(source: Path, target: Path) -> None:
    """Copy a folder's contents into one that has none of those paths. Modes are kept, and times, for build tools."""
    paths = walk(source)
    sparse_bytes = sum(max(0, status.st_size - 512 * status.st_blocks) for status in paths.values())
    if sparse_bytes > 1 << 30:
        raise Unwieldy("the workspace has sparse files of over 1 GiB")
    copies: dict[int, Path] = {}  # hard links stay links, or a small workspace could make a huge copy
    for name, status in paths.items():
        if stat.S_ISDIR(status.st_mode):
            (target / name).mkdir()
        elif status.st_ino in copies:
            os.link(copies[status.st_ino], target / name, follow_symlinks=False)
        else:
            copies[status.st_ino] = target / name
            copy_file(source / name, target / name)
    for name, status in reversed(paths.items()):  # last, since a folder may be read-only
        if stat.S_ISDIR(status.st_mode):
            shutil.copystat(source / name, target / name)


def copy_file(source: Path, target: Path) -> None:
    """Copy a file, a link or a pipe."""
    if stat.S_ISFIFO(os.lstat(source).st_mode):
        os.mkfifo(target)
        shutil.copystat(source, target)
    else:
        shutil.copy2(source, target, follow_symlinks=False)


def _make_parents(root: Path, name: str) -> Path:
    """Make every parent of `name` a real folder inside `root`. Returns its path."""
    parts = PurePosixPath(name).parts
    if not parts or parts[0] == "/" or ".." in parts:
        raise RolltapError(f"{name!r} is not a path inside the workspace")
    path = root
    for part in parts[:-1]:
        path = _writable(path) / part
        if not _is_real_folder(path):
            path.unlink(missing_ok=True)
            path.mkdir()
    return _writable(path) / parts[-1]


def cleared(root: Path, name: str) -> Path:
    """Remove whatever is at `name`, and make its parents real folders inside `root`. Returns its path."""
    path = _make_parents(root, name)
    if _is_real_folder(path):
        for inner, status in reversed(walk(path).items()):  # `rmtree` recurses, and a tree can be deeper than that
            with suppress(OSError):
                _writable((path / inner).parent)
                remove = os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink
                remove(path / inner)
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    return path


def write_tree(root: Path, files: Mapping[str, str | None]) -> None:
    """Write files over whatever is there. A text of None makes a folder."""
    for name, text in files.items():
        if text is not None:
            cleared(root, name).write_bytes(text.encode(errors="replace"))
        elif os.path.islink(root / name) or not os.path.isdir(root / name):
            cleared(root, name).mkdir()


def changes_of(workspace: Path, changed: Mapping[str, Difference], max_bytes: int) -> tuple[Change, ...] | None:
    """Pack the changed paths for storing. Returns None if they take more than `max_bytes`, or a name is not UTF-8."""
    changes: list[Change] = []
    total_bytes = 0
    for name, difference in changed.items():
        status = None if difference == "deleted" else os.lstat(workspace / name)
        total_bytes += len(name) + _BYTES_A_CHANGE
        if status and _kind(status) != "folder":
            total_bytes += status.st_size
        if total_bytes > max_bytes or os.fsencode(name) != name.encode(errors="replace"):
            return None
        if not status:
            changes.insert(0, Change(name, "gone"))  # children before their parents
            continue
        content = _content(workspace / name, status)
        try:
            changes.append(Change(name, _kind(status), content.decode(), mode=_mode(status)))
        except UnicodeDecodeError:
            encoded = base64.b64encode(content).decode()
            changes.append(Change(name, _kind(status), encoded, base64=True, mode=_mode(status)))
    return tuple(changes)


def apply_changes(workspace: Path, changes: tuple[Change, ...]) -> None:
    """Replay what `changes_of` packed, on a copy of the starting files."""
    root = workspace.resolve()
    folders: list[Change] = []
    for change in changes:
        content = base64.b64decode(change.content) if change.base64 else change.content.encode()
        path = _make_parents(workspace, change.path)
        only_mode_changed = change.kind == "folder" and _is_real_folder(path)
        if not only_mode_changed:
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
            default_mode = 0o755 if change.kind == "program" else 0o644
            path.chmod(default_mode if change.mode is None else change.mode)

    for change in reversed(folders):  # last, since a folder may be read-only
        path = workspace / change.path
        if change.mode is not None and os.path.isdir(path) and path.resolve() == root / change.path:
            path.chmod(change.mode)
