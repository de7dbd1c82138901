"""Tell which files of a workspace were read, however they were named: by a glob, a variable or a script.

The kernel notes a read in the file's access time. An agent that knows this can hide a read with `touch -a`.
"""

import os
import stat
from pathlib import Path

from rolltap.core.errors import RolltapError
from rolltap.verifiers.workspace import walk


def mark_unread(workspace: Path) -> None:
    """Set each file's access time to zero. Under the usual `relatime`, the next read then updates it."""
    if os.statvfs(workspace).f_flag & os.ST_NOATIME:
        raise RolltapError(
            f"{workspace} is on a file system mounted with noatime, where reads cannot be seen. "
            "Set TMPDIR to a folder on another, such as /dev/shm."
        )
    for name, status in _files(workspace).items():
        os.utime(workspace / name, ns=(0, status.st_mtime_ns))


def read_since_marked(workspace: Path) -> set[str]:
    """List the files that have been read since `mark_unread`, and those that are new. Ask before reading any."""
    return {name for name, status in _files(workspace).items() if status.st_atime_ns}


def _files(workspace: Path) -> dict[str, os.stat_result]:
    return {name: status for name, status in walk(workspace).items() if stat.S_ISREG(status.st_mode)}
