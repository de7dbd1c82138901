"""Make rows durable: append them to a journal, and roll full journals into Parquet."""

import asyncio
import fcntl
import logging
import os
import secrets
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from msgspec.structs import replace

from rolltap.traces.errors import RolltapError, describe
from rolltap.traces.journal import HEADER, decode_journal, encode_commit
from rolltap.traces.parquet import sync, write_segment
from rolltap.traces.types import Row, now

FOLDERS = ("calls", "episodes", "scores", "findings", "confessions", "journal")

log = logging.getLogger(__name__)


class RecordError(RolltapError):
    """Rows could not be made durable."""


class _Journal:
    """An open journal. Its lock tells other processes that its writer is alive."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "journal" / f"{now():%Y%m%dT%H%M%S%f}-{secrets.token_hex(4)}.journal"
        unlocked = self.path.with_suffix(".new")  # recovery must not see it before it is locked
        self._descriptor = os.open(unlocked, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        self.size = 0
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            self.append(HEADER)
            unlocked.rename(self.path)
            sync(self.path.parent)
        except OSError:
            self.close()
            unlocked.unlink(missing_ok=True)
            raise

    def append(self, data: bytes) -> None:
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(self._descriptor, data[written:], self.size + written)
            os.fsync(self._descriptor)
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._descriptor, self.size)  # these calls fail, so they must not read as delivered
            raise
        self.size += len(data)

    def close(self) -> None:
        os.close(self._descriptor)


def roll_journals(folder: Path) -> int:
    """Turn each journal that has no live writer into Parquet. Returns how many there were."""
    rolled = 0
    for path in sorted((folder / "journal").glob("*.journal")):
        with suppress(FileNotFoundError, BlockingIOError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            contents = decode_journal(file.read(), str(path))
            write_segment(folder, path.stem, contents.rows)
            if contents.damaged_lines:
                log.warning("%s is damaged at line %d; it is kept as .damaged", path, contents.damaged_lines[0])
                path.rename(path.with_suffix(".damaged"))
            else:
                path.unlink()
            rolled += 1
    return rolled


class TraceWriter:
    """Rows that arrive while the disk is busy share the next fsync."""

    def __init__(self, folder: Path, roll_bytes: int = 8 << 20, roll_seconds: float = 30) -> None:
        try:
            for name in FOLDERS:
                (folder / name).mkdir(parents=True, exist_ok=True)
            roll_journals(folder)
        except OSError as error:
            raise RecordError(f"cannot write traces to {folder}: {error.strerror}") from error
        self._folder = folder
        self._roll_bytes = roll_bytes
        self._roll_seconds = roll_seconds
        self._journal: _Journal | None = None  # belongs to the disk thread
        self._disk = ThreadPoolExecutor(1, "journal")
        self._roller = ThreadPoolExecutor(1, "parquet")
        self._waiting: list[tuple[bytes, asyncio.Future[None]]] = []
        self._committer: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._stamp = now()

    def append(self, rows: Sequence[Row]) -> asyncio.Future[None]:
        """The rows are queued at once, and kept all or none. The future is done when they are on disk."""
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._waiting.append((encode_commit([self._stamped(row) for row in rows]), future))
        if self._committer is None or self._committer.done():
            self._committer = loop.create_task(self._commit())
        return future

    def mark(self) -> int:
        return 0

    def changed_elsewhere(self, episode_id: str, mark: int) -> bool:
        return False

    def alone(self, mark: int) -> bool:
        return True

    async def close(self) -> None:
        if self._committer:
            await self._committer
        if self._timer:
            self._timer.cancel()
        await asyncio.get_running_loop().run_in_executor(self._disk, self._roll)
        self._disk.shutdown()
        await asyncio.to_thread(self._roller.shutdown)

    def _stamped(self, row: Row) -> Row:
        self._stamp = max(now(), self._stamp + timedelta(microseconds=1))  # the latest row wins, so no two may tie
        return replace(row, recorded_at=self._stamp)

    async def _commit(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            group, self._waiting = self._waiting, []
            failure = None
            try:
                await loop.run_in_executor(self._disk, self._write, b"".join(data for data, _ in group))
            except OSError as error:
                failure = RecordError(f"cannot record to {self._folder}: {error.strerror}")
                log.error("%s", failure)
            for _, future in group:
                if future.done():
                    continue
                if failure:
                    future.set_exception(failure)
                else:
                    future.set_result(None)
            self._timer = self._timer or loop.call_later(self._roll_seconds, self._roll_when_due)

    def _roll_when_due(self) -> None:
        self._timer = None
        self._disk.submit(self._roll)

    def _write(self, data: bytes) -> None:
        self._journal = self._journal or _Journal(self._folder)
        self._journal.append(data)
        if self._journal.size >= self._roll_bytes:
            self._roll()

    def _roll(self) -> None:
        if self._journal:
            self._journal.close()
            self._journal = None
            self._roller.submit(self._write_parquet)

    def _write_parquet(self) -> None:
        try:
            roll_journals(self._folder)
        except Exception as error:
            log.error("cannot write Parquet in %s; the rows stay in the journal: %s", self._folder, describe(error))
