"""The file in which a reader saves what it has worked out about a folder, for the next reader.

It holds episodes' ids and some of their text, so a deletion removes it. The deletion first writes its tombstones and
then takes this lock. A reader saves under the lock, and only if there is no tombstone and none of its files has gone.
So a reader that still remembers a deleted episode cannot write it back.
"""

import functools
import hashlib
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rolltap.core.disk import PRIVATE_FILE, PRIVATE_FOLDER, atomic_write, claim, names_in
from rolltap.traces.store import tombstones

FOLDER = ".index"
SUFFIX = ".duckdb"
CHECKSUM_BYTES = 4


def index_path(folder: Path, engine: str) -> Path:
    """Name the index after its folder and the code that makes it, so that no other index is ever opened."""
    key = hashlib.sha256(f"{folder.stat().st_ino} {engine} {_source_digest()}".encode())
    return folder / FOLDER / f"{key.hexdigest()[:32]}{SUFFIX}"


def save_index(path: Path, sources: Iterable[Path], write: Callable[[Path], None]) -> None:
    """Replace the index with what `write` writes, which was read from `sources`. Does nothing if that is unsafe."""
    folder = path.parent.parent
    if folder.stat().st_uid != os.geteuid():  # the owner could not delete it
        return
    path.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
    with _holding(path.parent, wait=False) as held:
        is_deleting = any(name.endswith(tombstones.SUFFIX) for name in names_in(folder / "journal"))
        if not held or is_deleting or not all(map(os.path.exists, sources)):
            return
        path.parent.chmod(PRIVATE_FOLDER)
        _remove_files(path.parent)
        try:
            with atomic_write(path) as partial:
                write(partial)
                checksum = _checksum(partial.read_bytes())
                with partial.open("ab") as file:
                    file.write(checksum)
                partial.chmod(PRIVATE_FILE)
        except BaseException:
            _remove_files(path.parent)
            raise


def is_intact(path: Path) -> bool:
    """Tell whether an index is there, and ends in its checksum. Its tables are read only as queries need them."""
    try:
        data = memoryview(path.read_bytes())
    except OSError:
        return False
    return data[-CHECKSUM_BYTES:] == _checksum(data[:-CHECKSUM_BYTES])


def drop_index(folder: Path) -> None:
    with suppress(FileNotFoundError, NotADirectoryError), _holding(folder / FOLDER, wait=True):
        _remove_files(folder / FOLDER)


@contextmanager
def _holding(directory: Path, wait: bool) -> Iterator[bool]:
    """Take the lock, and yield whether it was won. Raises NotADirectoryError for a link, which is not ours."""
    if directory.is_symlink():
        raise NotADirectoryError(directory)
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield claim(descriptor, wait)
    finally:
        os.close(descriptor)


def _remove_files(directory: Path) -> None:
    """Remove every index, and whatever a crash left of one."""
    for path in directory.glob(f"*{SUFFIX}*"):
        path.unlink(missing_ok=True)


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(CHECKSUM_BYTES)


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
