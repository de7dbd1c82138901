"""Keep a copy of a trace folder's Parquet files in a shared folder or an S3-compatible store. Journals stay behind."""

import asyncio
import secrets
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from rolltap.core.disk import atomic_write, make_private_folders, names_in
from rolltap.core.errors import RolltapError, describe
from rolltap.core.terminal import warn
from rolltap.traces.store.parquet import TABLES

SECONDS = 15
_FAULTS = (OSError, pa.ArrowException)


class _Store(Protocol):
    place: str

    def sizes(self, table: str) -> dict[str, int]: ...

    def put(self, name: str, data: bytes) -> None:
        """It appears whole, or not at all."""

    def delete(self, name: str) -> None: ...


class _Folder:
    def __init__(self, target: str, name: str) -> None:
        self._root = Path(target, name)
        self.place = str(self._root)
        make_private_folders(self._root, TABLES)

    def sizes(self, table: str) -> dict[str, int]:
        return {path.name: path.stat().st_size for path in (self._root / table).glob("*.parquet")}

    def put(self, name: str, data: bytes) -> None:
        with atomic_write(self._root / name, private=True) as partial:
            partial.write_bytes(data)

    def delete(self, name: str) -> None:
        (self._root / name).unlink()


class _Bucket:
    def __init__(self, target: str, name: str) -> None:
        from pyarrow import fs

        self._selector: Any = fs.FileSelector
        self._system, prefix = fs.FileSystem.from_uri(target)
        self._root = f"{prefix.rstrip('/')}/{name}"
        self.place = f"s3://{self._root}"

    def sizes(self, table: str) -> dict[str, int]:
        found = self._system.get_file_info(self._selector(f"{self._root}/{table}", allow_not_found=True))
        return {info.base_name: info.size for info in found if info.base_name.endswith(".parquet")}

    def put(self, name: str, data: bytes) -> None:
        with self._system.open_output_stream(f"{self._root}/{name}", compression=None) as stream:
            stream.write(data)

    def delete(self, name: str) -> None:
        self._system.delete_file(f"{self._root}/{name}")


class Mirror:
    """The copy lies under `target`, in a folder that belongs to this trace folder alone, also after a restart."""

    def __init__(self, folder: Path, target: str, label: str) -> None:
        self._folder = folder
        self._copying = threading.Lock()
        make_private_folders(folder)
        note = folder / "mirror.id"
        if not note.exists():
            with atomic_write(note, private=True) as partial:
                partial.write_text(secrets.token_hex(4))
        name = f"{label}-{note.read_text().strip()}"
        try:
            self._store: _Store = _Bucket(target, name) if target.startswith("s3://") else _Folder(target, name)
            self._store.put(note.name, note.read_bytes())  # so that wrong keys show at once
        except _FAULTS as error:
            raise RolltapError(f"cluster.traces: cannot write to {target}: {describe(error)}") from error
        self.place = self._store.place

    def copy(self) -> None:
        with self._copying:
            for table in TABLES:
                while not self._copy_table(table):
                    pass

    def _copy_table(self, table: str) -> bool:
        """Copy new files, then delete merged ones. Returns False if a merge took a file meanwhile."""
        copied_sizes = self._store.sizes(table)
        local = {name for name in names_in(self._folder / table) if name.endswith(".parquet")}
        for name in sorted(local):
            path = self._folder / table / name
            try:
                if path.stat().st_size == copied_sizes.get(name):
                    continue
                data = path.read_bytes()
            except FileNotFoundError:
                return False
            self._store.put(f"{table}/{name}", data)
        if local:  # a table that was deleted here is not a merge
            for name in copied_sizes.keys() - local:
                self._store.delete(f"{table}/{name}")
        return True


@asynccontextmanager
async def mirroring(folder: Path, target: str, label: str, seconds: float = SECONDS) -> AsyncIterator[str]:
    """Mirror in the background, and yield the copy's location. Exit after the gateway stops, for a complete copy."""
    mirror = await asyncio.to_thread(Mirror, folder, target, label)

    async def copied(then: str | None) -> bool:
        """A store that is down does not stop a run, whose traces are safe where they are."""
        try:
            await asyncio.to_thread(mirror.copy)
        except _FAULTS as error:
            if then:
                warn(f"cannot copy {folder} to {mirror.place}: {describe(error)}. {then}")
            return False
        return True

    async def keep_copying() -> None:
        sound = True
        while True:
            await asyncio.sleep(seconds)
            sound = await copied("The run continues, and tries again." if sound else None)

    copying = asyncio.create_task(keep_copying())
    try:
        yield mirror.place
    finally:
        copying.cancel()
        with suppress(asyncio.CancelledError):
            await copying
        await copied("The copy is not whole.")
