"""Consolidate memory while nothing else is asked of the gateway, one short step at a time."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from rolltap.core.errors import describe
from rolltap.memory.consolidation.dreaming import waiting_step
from rolltap.memory.store.file import MemoryFile

IDLE_SECONDS = 2.0  # after the last request
RETRY_SECONDS = 60.0  # after a step that failed

log = logging.getLogger(__name__)


class Dreamer:
    def __init__(self, memory_file: MemoryFile) -> None:
        self._memory_file = memory_file
        self._requests = 0
        self._quiet_from = time.monotonic()

    @contextmanager
    def awake(self) -> Iterator[None]:
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            self._quiet_from = time.monotonic()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        dreaming = asyncio.create_task(self._dream())
        try:
            yield
        finally:
            dreaming.cancel()
            with suppress(asyncio.CancelledError):
                await dreaming

    async def _dream(self) -> None:
        while True:
            idle = not self._requests and time.monotonic() - self._quiet_from >= IDLE_SECONDS
            try:
                if not (idle and await asyncio.to_thread(self._step)):
                    await asyncio.sleep(IDLE_SECONDS / 2)
            except Exception as error:
                log.warning("memory could not dream, and will try again: %s", describe(error))
                await asyncio.sleep(RETRY_SECONDS)

    def _step(self) -> bool:
        if step := waiting_step(self._memory_file):
            step()
        return bool(step)
