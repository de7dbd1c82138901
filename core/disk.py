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
    """Write to the path given, and `path` appears complete and on disk, or not at all."""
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
    """As `atomic_write`. It fails if a file, or a folder that holds any, lies at `path` by the end."""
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
    """Creates the file if need be. One that is deleted before the lock is won is created again."""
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
    """Takes the exclusive lock. False if another holds it, or if its last holder deleted the file."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return os.fstat(descriptor).st_nlink > 0


def names_in(folder: Path) -> set[str]:
    """One listing can miss both a file that is being deleted and its replacement, so this waits for two that agree."""
    earlier = None
    try:
        while (names := set(os.listdir(folder))) != earlier:
            earlier = names
    except (FileNotFoundError, NotADirectoryError):
        return set()
    return names


class Listing:
    """A folder's names, listed again only if its modification time has moved, or is too recent to tell."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._names: set[str] = set()
        self._settled: tuple[int, int] | None = None

    def names(self) -> set[str]:
        """The very same set for as long as nothing changes."""
        asked = time.time_ns()
        try:
            status = os.stat(self.path)
            state = status.st_mtime_ns, status.st_ctime_ns
        except FileNotFoundError:
            state = 0, 0
        if state != self._settled:
            if (names := names_in(self.path)) != self._names:
                self._names = names
            tick = 30_000_000 if state[1] % 1_000_000_000 else 2_000_000_000  # two changes within it share a time
            self._settled = state if asked - state[1] > tick else None
        return self._names
