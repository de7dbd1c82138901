"""What all of a command's processes and files take together. Resource limits bind only one of each.

Not counted are a nameless file that is only mapped or is in flight on a socket, pipe buffers, and empty files in
bubblewrap's /tmp. Sums are polled, so a command can overshoot by what it writes between two checks.
"""

import errno
import os
import stat
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from rolltap.sandbox.base import Limit, SandboxError, SandboxSettings
from rolltap.sandbox.disk import NO_SPACE, free_bytes, is_full

# By how much free space must move before the folders are walked again.
_MOVED_BYTES = 1 << 18
_MOVED_PATHS = 64


class Meter:
    """Measures a command's use. Folders are walked only once free space has moved, so an idle one costs little."""

    def __init__(self, folders: Sequence[Path], limits: SandboxSettings, mapped_mb: int) -> None:
        self._folders = folders
        self._limits = limits
        self._mapped = mapped_mb << 20
        self._free: list[tuple[int, int]] = []
        self._stored = 0
        self._rest_until = 0.0
        self._seen_full: Path | None = None

    def overfull(self) -> bool:
        """Walk the folders, and tell whether they hold more bytes or paths than the limits allow."""
        began = time.thread_time()
        self._free = self._free_now()
        stored = _stored(self._folders, self._limits.files)
        self._rest_until = time.monotonic() + 4 * (time.thread_time() - began)  # at most a fifth of a core
        self._stored = stored or 0
        return stored is None or stored > self._limits.disk_mb << 20

    def full_disk(self, output: str) -> Path | None:
        """Return a folder whose disk ran out of space while the command ran.

        Space may have come back between two looks. So the command's own error counts too, though only on a disk that
        could not hold what the limits allow: anywhere else, the policy could excuse itself by printing one.
        """
        self._look_for_full_disk()
        if self._seen_full or NO_SPACE not in output:
            return self._seen_full
        allowed = (self._limits.disk_mb << 20) - self._stored
        return next((folder for folder in self._folders if free_bytes(folder) < allowed), None)

    def _look_for_full_disk(self) -> None:
        self._seen_full = self._seen_full or next(filter(is_full, self._folders), None)

    def excess(self, processes: Sequence[Any]) -> Limit | None:
        """Name a limit that the command is over, if there is one."""
        self._look_for_full_disk()
        if len(processes) >= self._limits.processes:
            return "processes"
        memory = shared = 0
        nameless: dict[tuple[int, int], int] = {}
        for process in processes:
            with suppress(psutil.Error, OSError):
                taken = process.memory_info()
                memory += taken.rss
                shared += taken.shared
                nameless |= _nameless(process.pid)
        memory -= min(shared, self._mapped)
        # An open file with no name counts as disk if it lies beside the workspace, and otherwise as memory.
        devices = {folder.stat().st_dev for folder in self._folders}
        on_disk = sum(size for (device, _), size in nameless.items() if device in devices)
        if memory + sum(nameless.values()) - on_disk > self._limits.memory_mb << 20:
            return "memory"
        if time.monotonic() >= self._rest_until and self._free_space_moved() and self.overfull():
            return "disk"
        return "disk" if self._stored + on_disk > self._limits.disk_mb << 20 else None

    def _free_now(self) -> list[tuple[int, int]]:
        return [(status.f_bfree * status.f_frsize, status.f_ffree) for status in map(os.statvfs, self._folders)]

    def _free_space_moved(self) -> bool:
        """Tell whether it moved either way, since another episode's cleaning up can outweigh this one's writing."""
        return not self._free or any(
            abs(old_bytes - new_bytes) > _MOVED_BYTES or abs(old_paths - new_paths) > _MOVED_PATHS
            for (old_bytes, old_paths), (new_bytes, new_paths) in zip(self._free, self._free_now(), strict=True)
        )


def _nameless(pid: int) -> dict[tuple[int, int], int]:
    """Measure each memfd and unlinked file that a process holds open. Returns bytes by device and inode."""
    found = {}
    folder = f"/proc/{pid}/fd"
    for name in os.listdir(folder):
        with suppress(OSError):
            status = os.stat(f"{folder}/{name}")
            if stat.S_ISREG(status.st_mode) and not status.st_nlink:
                found[status.st_dev, status.st_ino] = 512 * status.st_blocks
    return found


def _stored(roots: Sequence[Path], max_paths: int) -> int | None:
    """Add up the bytes under `roots`. Returns None if there are too many paths, or some lie too deep to measure."""
    sizes: dict[int, int] = {}  # by inode, so that hard links count once
    pending = [str(root) for root in roots]
    paths = 0
    while pending:
        try:
            if os.geteuid() != 0:
                _open_up(pending[-1])
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    paths += 1
                    if paths > max_paths:
                        return None
                    with suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        sizes[status.st_ino] = 512 * status.st_blocks
                        if stat.S_ISDIR(status.st_mode):
                            pending.append(entry.path)
        except (FileNotFoundError, NotADirectoryError, PermissionError):  # it changed meanwhile
            continue
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # our own shortage, and not the policy's
                raise SandboxError(f"cannot measure the workspace: {error.strerror}") from error
            return None
    return sum(sizes.values())


def _open_up(folder: str) -> None:
    """Make a folder readable, or it would hide its size. By descriptor, since a link may have taken its place."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY)
        try:
            mode = stat.S_IMODE(os.fstat(descriptor).st_mode)
            if mode & 0o500 != 0o500:
                os.chmod(f"/proc/self/fd/{descriptor}", mode | 0o500)
        finally:
            os.close(descriptor)
