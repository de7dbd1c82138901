"""Files that survive a crash, and the locks by which processes share them. A lock dies with its process."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

# Traces hold prompts, tool results and whatever secrets those held, so they are their owner's alone.
PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path, scratch: Path | None = None, *, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to. On exit, `path` appears complete and synced, or not at all."""
    partial = partial_path(path, scratch)
    try:
        if private:
            partial.unlink(missing_ok=True)  # one that a crash left would keep its mode
            partial.touch(PRIVATE_FILE, exist_ok=False)
        yield partial
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Like `atomic_write`, for a folder. It fails if `path` is by then a file, or a folder that is not empty."""
    partial = partial_path(path)
    shutil.rmtree(partial, ignore_errors=True)  # a crash left it
    partial.mkdir(parents=True)
    try:
        yield partial
        for member in (*partial.rglob("*"), partial):
            sync(member)
        partial.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def make_private_folders(root: Path, names: Iterable[str] = ()) -> None:
    """Make a folder, and these inside it, for their owner alone. One that exists keeps its mode."""
    root.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    for name in names:
        (root / name).mkdir(PRIVATE_FOLDER, exist_ok=True)


def partial_path(path: Path, scratch: Path | None = None) -> Path:
    return (scratch or path.parent) / f".{path.name}.partial"


def open_locked(path: Path, flags: int, shared: bool = False) -> int:
    """Open and lock a file, creating it if need be. One that is deleted before the lock is won is created again."""
    while True:
        descriptor = os.open(path, flags | os.O_CREAT, PRIVATE_FILE)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
            if os.fstat(descriptor).st_nlink:
                return descriptor
        except OSError:
            os.close(descriptor)
            raise
        os.close(descriptor)


def claim(descriptor: int, wait: bool = False) -> bool:
    """Take the exclusive lock. Returns False if another process holds it, or if its last holder deleted the file."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return os.fstat(descriptor).st_nlink > 0


def is_claimed(path: Path) -> bool:
    """Tell whether a process holds the exclusive lock. For an instant, asking keeps others from taking it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def names_in(folder: Path) -> set[str]:
    """List a folder until two listings agree. One alone can miss both a file being deleted and its replacement."""
    previous = None
    try:
        while True:
            names = set(os.listdir(folder))
            if names == previous:
                return names
            previous = names
    except (FileNotFoundError, NotADirectoryError):
        return set()


class Listing:
    """A folder's names, listed again only if its modification time has moved, or is too recent to tell."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._names: set[str] = set()
        self._settled: tuple[int, int] | None = None

    def names(self) -> set[str]:
        """Give the names. It is the same set object for as long as they do not change."""
        asked_at = time.time_ns()
        try:
            status = os.stat(self.path)
            state = status.st_mtime_ns, status.st_ctime_ns
        except FileNotFoundError:
            state = 0, 0
        if state != self._settled:
            names = names_in(self.path)
            if names != self._names:
                self._names = names
            changed_at = state[1]
            # Two changes within a tick share a time. Some file systems keep only whole seconds.
            tick = 30_000_000 if changed_at % 1_000_000_000 else 2_000_000_000
            self._settled = state if asked_at - changed_at > tick else None
        return self._names
