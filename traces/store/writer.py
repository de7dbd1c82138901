"""Make rows durable: append them to a journal, and in the background roll journals into Parquet and merge that."""

import asyncio
import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread

from msgspec.structs import replace

from rolltap.core.disk import make_private_folders, open_locked, sync
from rolltap.core.errors import RolltapError, describe
from rolltap.traces.store.compact import Compactor
from rolltap.traces.store.delete import finish_deleting
from rolltap.traces.store.journal import HEADER, encode_commit
from rolltap.traces.store.journal_to_parquet import roll_journals
from rolltap.traces.store.other_writers import OtherWriters
from rolltap.traces.store.parquet import TABLES
from rolltap.traces.types import Row, now

FOLDERS = (*TABLES, "journal")

_TICK = timedelta(microseconds=1)
_Group = list[tuple[bytes, asyncio.Future[None]]]  # commits that share one fsync, each with the future that awaits it

log = logging.getLogger(__name__)


class RecordError(RolltapError):
    """Rows could not be made durable."""


class _Journal:
    """An open journal. Its lock tells other processes that its writer is alive."""

    def __init__(self, other_writers: OtherWriters) -> None:
        self._other_writers = other_writers
        self._path = other_writers.new_journal()
        self._descriptor = open_locked(self._path, os.O_WRONLY | os.O_EXCL)
        self.size = 0

    def append(self, data: bytes) -> None:
        """Write and sync. Close the journal after a failure: a reader may have seen bytes that must not change."""
        if not self.size:
            data = HEADER + data
        try:
            written = 0
            while written < len(data):
                written += os.write(self._descriptor, data[written:])
            os.fsync(self._descriptor)
            if not self.size:
                sync(self._path.parent)
                self._other_writers.announce(self._path)
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._descriptor, self.size)  # these calls fail, so they must not read as delivered
                if not self.size:
                    self._path.unlink()
            raise
        self.size += len(data)

    def close(self) -> None:
        with suppress(OSError):  # all that was acknowledged has been synced
            os.close(self._descriptor)


class TraceWriter:
    """Writes rows durably. Rows that arrive while the disk is busy share an fsync. Writers may share a folder."""

    def __init__(
        self, folder: Path, roll_bytes: int = 16 << 20, roll_seconds: float = 30, group: str | None = None
    ) -> None:
        """Writers of one `group` never write to the same episode, so they need not follow one another."""
        try:
            make_private_folders(folder, FOLDERS)
            sync(folder)
            roll_journals(folder)
            self._other_writers = OtherWriters(folder / "journal", group)
        except OSError as error:
            raise RecordError(f"cannot write traces to {folder}: {error.strerror}") from error
        self._folder = folder
        self._roll_bytes = roll_bytes
        self._roll_seconds = roll_seconds
        self._stamp = now()
        self._waiting: _Group = []
        self._committing = False
        self._closed = False
        self._groups: SimpleQueue[_Group] = SimpleQueue()  # an empty one ends the disk thread
        self._journal: _Journal | None = None  # belongs to the disk thread
        self._compactor = Compactor(folder)  # belongs to the Parquet thread
        self._parquet = ThreadPoolExecutor(1, "parquet")
        self._roll_queued = False
        self._disk = Thread(target=self._commit_groups, name="journal", daemon=True)
        self._disk.start()
        self._parquet.submit(self._merge)  # a crash may have cut a merge short, or a deletion
        self._parquet.submit(self._finish_deleting)

    def append(self, rows: Sequence[Row]) -> asyncio.Future[None]:
        """Queue rows at once, to be stored all or none. The future is done when they are on disk."""
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        try:
            if self._closed:
                raise ValueError("the writer is closed")
            commit = encode_commit([self._stamped(row) for row in rows])
            self._waiting.append((commit, future))
        except ValueError as error:
            future.set_exception(self._failure(error))
            return future
        if not self._committing:
            self._committing = True
            loop.call_soon(self._hand_over)
        return future

    def mark(self) -> int:
        """Give a point in time for `changed_elsewhere`, before reading an episode. Call both on the event loop."""
        return self._other_writers.mark()

    def changed_elsewhere(self, episode_id: str, mark: int) -> bool:
        """Tell whether another writer has added a call or episode row since the mark. Only a yes can be mistaken."""
        return self._other_writers.changed(episode_id, mark)

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._hand_over()
        self._groups.put([])
        await asyncio.to_thread(self._disk.join)
        await asyncio.to_thread(self._parquet.shutdown)
        self._other_writers.close()

    def _stamped(self, row: Row) -> Row:
        self._stamp = max(now(), self._stamp + _TICK)  # the latest row wins, so no two may tie
        return replace(row, recorded_at=self._stamp)

    def _failure(self, error: Exception) -> RecordError:
        reason = getattr(error, "strerror", None) or describe(error)
        failure = RecordError(f"cannot record to {self._folder}: {reason}")
        log.error("%s", failure)
        return failure

    def _hand_over(self) -> None:
        """Pass the waiting commits to the disk thread, as one group."""
        self._committing = bool(self._waiting)
        if self._waiting:
            self._groups.put(self._waiting)
            self._waiting = []

    def _settle(self, group: _Group, failure: RecordError | None) -> None:
        for _, future in group:
            if future.done():
                continue
            if failure:
                future.set_exception(failure)
            else:
                future.set_result(None)
        self._hand_over()

    def _commit_groups(self) -> None:
        """Run the disk thread. It reads a plain queue, because an executor would add two futures to every commit."""
        roll_at = None
        while True:
            with suppress(Empty):
                group = self._groups.get(timeout=roll_at and max(0, roll_at - time.monotonic()))
                if not group:
                    return self._roll()
                failure = self._write(b"".join(commit for commit, _ in group))
                _, future = group[0]
                with suppress(RuntimeError):  # its loop has closed, and nobody is waiting
                    future.get_loop().call_soon_threadsafe(self._settle, group, failure)
                roll_at = roll_at or time.monotonic() + self._roll_seconds
            is_old = roll_at and time.monotonic() >= roll_at
            is_full = self._journal and self._journal.size >= self._roll_bytes
            if is_old or is_full:
                roll_at = None
                self._roll()

    def _write(self, data: bytes) -> RecordError | None:
        try:
            self._journal = self._journal or _Journal(self._other_writers)
            self._journal.append(data)
        except Exception as error:
            self._end_journal()
            return self._failure(error)
        return None

    def _end_journal(self) -> None:
        if self._journal:
            self._journal.close()
            self._journal = None

    def _roll(self) -> None:
        self._end_journal()
        if not self._roll_queued:
            self._roll_queued = True
            with suppress(RuntimeError):  # the interpreter is ending; the next writer will roll it
                self._parquet.submit(self._write_parquet)

    def _write_parquet(self) -> None:
        self._roll_queued = False
        try:
            roll_journals(self._folder)
        except Exception as error:
            log.error("cannot write Parquet in %s; the rows stay in the journal: %s", self._folder, describe(error))
        self._merge()

    def _finish_deleting(self) -> None:
        try:
            finish_deleting(self._folder)
        except Exception as error:
            log.error("cannot finish deleting episodes from %s: %s", self._folder, describe(error))

    def _merge(self) -> None:
        reported = set(self._compactor.problems)
        try:
            self._compactor.tidy()
        except Exception as error:
            log.error("cannot merge the files of %s; no row is lost: %s", self._folder, describe(error))
        for path in self._compactor.problems.keys() - reported:
            log.warning("%s is not merged: %s", path, self._compactor.problems[path])
