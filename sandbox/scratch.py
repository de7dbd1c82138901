"""Temporary folders. Each is named for its process, so that a later one can remove what a kill left behind."""

import hashlib
import os
import re
import shutil
import socket
import stat
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from rolltap.sandbox.users import UIDS


def own_prefix() -> str:
    """Begin the name of something that belongs to this process."""
    return f"rolltap-{_machine()}{os.getpid():x}-"


def dead_owner(name: str) -> str | None:
    """Return a name's prefix, if it is that of a process on this machine which has died."""
    named = re.fullmatch(rf"(rolltap-{_machine()}([0-9a-f]{{1,6}})-)\w+", name)
    return named[1] if named and not _is_alive(int(named[2], 16)) else None


def new_folder(parent: Path | None = None) -> Path:
    """Make a folder that is closed to other users. Its name is short, since a Unix socket's path must be."""
    return Path(tempfile.mkdtemp(prefix=own_prefix(), dir=parent)).resolve()


def remove_folder(folder: Path) -> None:
    """Remove a folder, whatever a command did to its permissions."""
    with suppress(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        subprocess.run(["chmod", "-R", "u+rwX", folder], capture_output=True, check=False)
        subprocess.run(["rm", "-rf", folder], capture_output=True, check=False)
    with suppress(OSError):
        _keeper(folder).unlink()


def keep_while_exists(folder: Path, note: Path) -> None:
    """Have a folder outlive a kill for as long as a file exists, so that a resumed run finds it."""
    with suppress(FileExistsError):
        _keeper(folder).symlink_to(note.absolute())


def remove_abandoned(parent: Path | None = None) -> None:
    """Remove this user's folders whose processes have died."""
    parent = parent or Path(tempfile.gettempdir())
    for folder in parent.glob(f"rolltap-{_machine()}*"):
        if dead_owner(folder.name) and _is_ours(folder) and not os.path.exists(_keeper(folder)):
            remove_folder(folder)


def _machine() -> str:
    """Name the place in which process ids mean the same. Containers and machines may share a temporary folder."""
    pid_namespace = os.path.basename(os.path.realpath("/proc/self/ns/pid"))
    return hashlib.sha256(f"{socket.gethostname()} {pid_namespace}".encode()).hexdigest()[:6]


def _keeper(folder: Path) -> Path:
    """Name the link beside a folder that leads to the file which keeps it. No command can reach it there."""
    return folder.with_name(f"{folder.name}.kept")


def _is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def _is_ours(folder: Path) -> bool:
    """Under root, a workspace may still belong to the user that its last command ran as."""
    try:
        status = folder.lstat()
    except FileNotFoundError:  # another process has removed it
        return False
    user = os.geteuid()
    return stat.S_ISDIR(status.st_mode) and (status.st_uid == user or (user == 0 and status.st_uid in UIDS))
