"""Learn which episodes the folder's other writers have added to.

Every writer names each journal that it starts in one shared file, the roster, before it acknowledges a row of it. So a
writer that is alone has only to see that the roster has not grown. Otherwise it follows the others' journals. When it
has missed something, it counts every episode as changed: that costs reloads, but never a stale answer.

This rests on flock and fresh file times, so the folder must be on a local file system.
"""

import os
import secrets
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from rolltap.core.disk import claim, names_in, open_locked
from rolltap.traces.store.journal import Scan
from rolltap.traces.store.parquet import HISTORY_TABLES
from rolltap.traces.types import now

BACKLOG_BYTES = 2 << 20  # the most of one journal that is read at once, on the event loop
REMEMBERED = 50_000  # episodes


def has_writers(journals: Path) -> bool:
    try:
        with (journals / "roster").open("rb") as roster:
            return not claim(roster.fileno())
    except FileNotFoundError:
        return False


def make_writers_reload(journals: Path) -> None:
    """Make every writer read its episodes from disk again, by announcing a journal that it cannot follow."""
    with suppress(FileNotFoundError):
        descriptor = os.open(journals / "roster", os.O_WRONLY | os.O_APPEND)  # "ab" alone would create the file
        with open(descriptor, "ab") as roster:
            roster.write(b"\nnone.journal\n")


class OtherWriters:
    def __init__(self, journals: Path, group: str | None = None) -> None:
        self._journals = journals
        self._roster = open_locked(journals / "roster", os.O_RDWR | os.O_APPEND, shared=True)
        self._roster_read = os.fstat(self._roster).st_size
        own = secrets.token_hex(6)
        self._group = group or own  # the journals that have this in their names are not followed
        self._own = f"{group}{own}" if group else own
        self._unopened = {name for name in names_in(journals) if name.endswith(".journal") and self._group not in name}
        self._followed: dict[str, tuple[BinaryIO, Scan]] = {}  # by path; held open, to be read to the end once rolled
        self._clock = 0  # counts what the others have done
        self._changed: OrderedDict[str, int] = OrderedDict()  # by episode, oldest first
        self._all_changed = 0

    def new_journal(self) -> Path:
        return self._journals / f"{now():%Y%m%dT%H%M%S%f}-{self._own}.journal"

    def announce(self, journal: Path) -> None:
        line = f"\n{journal.name}\n".encode()  # the first newline ends any line that a full disk cut short
        while os.write(self._roster, line) < len(line):
            pass

    def mark(self) -> int:
        """Catch up with the other writers, and return the clock."""
        size = os.lseek(self._roster, 0, os.SEEK_END)  # cheaper than fstat, and every call asks several times
        if size > self._roster_read:
            self._read_roster(size)
        for name in [*self._unopened]:
            self._open(name)
        for path in [*self._followed]:
            self._follow(path)
        return self._clock

    def changed(self, episode_id: str, mark: int) -> bool:
        return self.mark() > mark and max(self._all_changed, self._changed.get(episode_id, 0)) > mark

    def close(self) -> None:
        """The last writer to leave deletes the roster."""
        for file, _ in self._followed.values():
            file.close()
        with suppress(OSError):
            if claim(self._roster):
                (self._journals / "roster").unlink()
        os.close(self._roster)

    def _read_roster(self, size: int) -> None:
        unread = os.pread(self._roster, size - self._roster_read, self._roster_read)
        lines, newline, _ = unread.rpartition(b"\n")
        self._roster_read += len(lines + newline)
        names = lines.decode(errors="replace").split()
        self._unopened.update(name for name in names if self._group not in name)

    def _open(self, name: str) -> None:
        path = str(self._journals / name)
        try:
            if path not in self._followed:
                self._followed[path] = open(path, "rb"), Scan()  # noqa: SIM115
            self._unopened.remove(name)
        except OSError as error:
            self._lose_track()
            if isinstance(error, FileNotFoundError):
                self._unopened.remove(name)

    def _follow(self, path: str) -> None:
        file, scan = self._followed[path]
        rolled = not os.access(path, os.F_OK)
        size = os.fstat(file.fileno()).st_size
        if size - scan.offset > BACKLOG_BYTES:
            scan.offset = size  # if that is in mid-line, the rest of the line will read as damage
            self._lose_track()
        elif size > scan.offset:
            for entry in scan.advance(file):
                if entry.table in HISTORY_TABLES:
                    self._note(entry.episode_id)
            if scan.problem:
                scan.damaged_lines.clear()
                self._lose_track()
        if rolled:
            del self._followed[path]
            file.close()

    def _note(self, episode_id: str) -> None:
        self._clock += 1
        self._changed[episode_id] = self._clock
        self._changed.move_to_end(episode_id)
        if len(self._changed) > REMEMBERED:
            self._all_changed = self._changed.popitem(last=False)[1]

    def _lose_track(self) -> None:
        self._clock += 1
        self._all_changed = self._clock
        self._changed.clear()
