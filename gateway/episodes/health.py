"""Tell whether calls can be recorded. It needs no call to find out, or to see that the folder works again."""

import asyncio
import logging
import math
import os
import tempfile
from pathlib import Path
from time import monotonic

from rolltap.core.errors import describe
from rolltap.traces.store.reader import TraceReader

FAILURE_SECONDS = 10  # for which a failed write counts, unless a later one succeeds. A nearly full disk passes a probe

_PROBE = bytes(4096)
_NO_EPISODE = "health check"  # no id has a space

log = logging.getLogger(__name__)


class StoreHealth:
    def __init__(self, folder: Path, reader: TraceReader) -> None:
        self._folder = folder
        self._reader = reader
        self._failed_at = -math.inf

    def note_write(self, written: asyncio.Future[None]) -> None:
        if not written.cancelled():
            self._failed_at = monotonic() if written.exception() else -math.inf

    async def can_record(self) -> bool:
        if monotonic() - self._failed_at < FAILURE_SECONDS:
            return False
        try:
            await asyncio.to_thread(self._probe)
        except Exception as error:
            log.error("calls cannot be recorded in %s: %s", self._folder, describe(error))
            return False
        return True

    def _probe(self) -> None:
        """Do what an episode's first call does: look for the episode, then write beside the journals."""
        self._reader.read([_NO_EPISODE])
        with tempfile.TemporaryFile(dir=self._folder / "journal") as file:
            os.write(file.fileno(), _PROBE)
