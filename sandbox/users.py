"""As root, each command runs as a user of its own: root is exempt from the limit on processes."""

import os
import secrets
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rolltap.sandbox.base import SandboxError

# The range that systemd sets aside for short-lived users. It lies within the 65,536 ids that containers map.
UIDS = range(61184, 65520)


@contextmanager
def leased_user(*folders: Path) -> Iterator[int]:
    """Lease a user id that no other rolltap holds and no process has, and give it the folders meanwhile."""
    taken = _users_with_processes()
    for uid in (secrets.choice(UIDS) for _ in range(200)):
        with socket.socket(socket.AF_UNIX) as lease:  # an abstract name: the kernel frees it if we die
            try:
                lease.bind(f"\0rolltap-user-{uid}")
            except OSError:
                continue
            if uid not in taken:
                try:
                    for folder in folders:
                        _give(folder, uid)
                    yield uid
                finally:
                    for folder in folders:
                        _give(folder, 0)
                return
    raise SandboxError("no user id is free for the sandbox")


def _users_with_processes() -> set[int]:
    users = set()
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            users.add(os.stat(f"/proc/{name}").st_uid)
    return users


def _give(folder: Path, uid: int) -> None:
    """Change the owner of a folder and all in it, following no link."""
    entries = list(os.scandir(folder)) if folder.is_dir() else []
    if any(entry.is_dir(follow_symlinks=False) and os.listdir(entry) for entry in entries):
        subprocess.run(["chown", "-hRP", f"{uid}:{uid}", folder], capture_output=True, check=False)  # at any depth
    else:
        for path in (folder, *entries):
            os.chown(path, uid, uid, follow_symlinks=False)
