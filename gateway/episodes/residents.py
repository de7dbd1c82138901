"""Decide which episodes stay in memory.

Loading an episode costs as much as it is long, so one whose agent is still at work must stay. Few agents say when they
have finished, though. So an episode counts as idle once it has been quiet for several times its longest pause so far.
Idle episodes get a small share of the memory, and those at work may fill all of it.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

MAX_BYTES = 1 << 30
IDLE_SHARE = 1 / 16  # while more than this is in use, idle episodes leave
MIN_PATIENCE = 15  # seconds
MAX_PATIENCE = 3600
FIRST_PATIENCE = 600  # for a long episode that has made one call, so that its pace is not known
LONG_EPISODE_BYTES = 64_000
ENDED_PATIENCE = 120  # at most. Its scores and confessions are still to come
PAUSES_WAITED = 4
SWEEP_SECONDS = 1


@dataclass(slots=True)
class _Resident:
    used_at: float
    size: int = 0
    patience: float = MIN_PATIENCE


class Residents:
    def __init__(self, max_bytes: int, in_use: Callable[[str], bool]) -> None:
        self._max_bytes = max_bytes
        self._in_use = in_use
        self._size = 0
        self._residents: OrderedDict[str, _Resident] = OrderedDict()  # least recently used first
        self._swept_at = monotonic()

    def note_use(self, episode_id: str, size: int, ended: bool, longest_pause: float) -> None:
        resident = self._residents.setdefault(episode_id, _Resident(monotonic()))
        self._residents.move_to_end(episode_id)
        self._size += size - resident.size
        resident.size = size
        resident.used_at = monotonic()
        patience = max(PAUSES_WAITED * longest_pause, MIN_PATIENCE)
        if not longest_pause and size > LONG_EPISODE_BYTES:
            patience = FIRST_PATIENCE
        resident.patience = min(patience, ENDED_PATIENCE if ended else MAX_PATIENCE)

    def remove(self, episode_id: str) -> None:
        if episode_id in self._residents:
            self._size -= self._residents.pop(episode_id).size

    def evict(self) -> list[str]:
        """Remove the episodes that have to leave memory now, and return their ids."""
        leaving = self._evict_idle()
        while self._size > self._max_bytes:
            oldest = next((key for key in self._residents if not self._in_use(key)), None)
            if oldest is None:
                break
            self.remove(oldest)
            leaving.append(oldest)
        return leaving

    def _evict_idle(self) -> list[str]:
        """This walks past every episode that is at work, so it runs only now and then."""
        now, allowed = monotonic(), self._max_bytes * IDLE_SHARE
        if self._size <= allowed or now - self._swept_at < SWEEP_SECONDS:
            return []
        self._swept_at = now
        leaving = []
        for key, resident in list(self._residents.items()):
            if self._size <= allowed:
                break
            is_idle = now - resident.used_at > resident.patience
            if is_idle and not self._in_use(key):
                self.remove(key)
                leaving.append(key)
        return leaving
