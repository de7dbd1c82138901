"""A process's place among a gateway's workers, and which of them owns an episode."""

import secrets
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from rolltap.gateway.episodes.auto_assign import UNNAMED

FIRST = 0  # it starts the others


@dataclass(frozen=True)
class Worker:
    """By default, the only one."""

    index: int = FIRST
    count: int = 1
    group: str = field(default_factory=lambda: secrets.token_hex(6))  # the same in all of a gateway's workers
    folder: Path = Path()  # which they share: their sockets, and their locks

    @property
    def has_peers(self) -> bool:
        return self.count > 1

    def socket_of(self, index: int) -> Path:
        return self.folder / f"{index}.sock"

    def owner(self, episode_id: str | None) -> int:
        """Name the worker that serves an episode.

        Calls that name none are matched against all unnamed episodes' replies, so one worker has all of those.
        """
        if not episode_id or episode_id.startswith(UNNAMED):
            return FIRST
        return zlib.crc32(episode_id.encode(errors="replace")) % self.count

    def new_episode_id(self) -> str:
        """Draw an id that this worker owns."""
        while True:
            episode_id = secrets.token_hex(8)
            if self.owner(episode_id) == self.index:
                return episode_id


class Misdirected(Exception):
    """A request's body has shown that its episode is another worker's."""

    def __init__(self, owner: int, body: bytes) -> None:
        self.owner = owner
        self.body = body
