"""Tell whether the machine's disk is full, which is no fault of a command that kept to its limits."""

import errno
import os
from pathlib import Path

NO_SPACE = os.strerror(errno.ENOSPC)
_LAST_BYTES = 128 << 10  # a write can fail with a few blocks still free


def free_bytes(folder: Path) -> float:
    """Return the room that an ordinary user has in a folder. It is infinite where the file system states no size."""
    status = os.statvfs(folder)
    if not status.f_blocks or status.f_flag & os.ST_RDONLY:
        return float("inf")
    if status.f_files and not status.f_favail:
        return 0
    return status.f_bavail * status.f_frsize


def is_full(folder: Path) -> bool:
    return free_bytes(folder) < _LAST_BYTES


def full_disk_message(folder: Path) -> str:
    return f"the disk that holds {folder} is full. Free some space, or point TMPDIR at a larger disk."
