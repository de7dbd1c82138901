"""An engine that holds several versions at once, each in an engine of its own, and follows versions.json."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from rolltap.core.errors import RolltapError, describe
from rolltap.gateway.engines.base import Engine, Generation, Tokens, adjustments_of, follows_grammars, takes_arrays
from rolltap.gateway.settings import LearningSettings
from rolltap.gateway.types import RequestError
from rolltap.gateway.versions.record import VERSIONS, adapter_of, read_versions

POLL_SECONDS = 0.2

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Slot:
    engine: Engine
    version: int | None = None
    calls: int = 0  # in flight
    used_at: float = 0
    call_ended: asyncio.Event = field(default_factory=asyncio.Event)


class VersionedEngine:
    """A version loads into a spare engine before it gets an episode, so the others answer meanwhile.

    An old episode's version is loaded again if it has lost its engine. The serving version never loses its own.
    """

    def __init__(self, engines: Sequence[Engine], settings: LearningSettings) -> None:
        first = engines[0]
        self.context_window = first.context_window
        self.follows_schemas = first.follows_schemas
        self.follows_grammars = follows_grammars(first)
        self.takes_arrays = takes_arrays(first)
        self.adjustments = adjustments_of(first)
        self.settings = settings
        self.serving = -1  # until `following` has read the file
        self._canary: int | None = None
        self._slots = [_Slot(engine) for engine in engines]
        self._loading = asyncio.Lock()
        self._stamp: object = None

    def version_for(self, earlier: int | None) -> int:
        """Choose an episode's version: that of its earlier calls, unless the user has deleted it, or a new one."""
        if earlier is not None and (self._holding(earlier) or adapter_of(self.settings.run, earlier).is_dir()):
            return earlier
        if self._canary is not None and random.random() < self.settings.canary_share:
            return self._canary
        return self.serving

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        """Load what the file says now, and then each change to it."""
        await self._refresh()
        follower = asyncio.create_task(self._follow())
        try:
            yield
        finally:
            follower.cancel()
            await asyncio.wait([follower])

    async def generate(self, generation: Generation) -> AsyncGenerator[Tokens, None]:
        slot = await self._slot_of(generation.weight_version)
        slot.calls += 1
        try:
            async with aclosing(slot.engine.generate(generation)) as stream:
                async for tokens in stream:
                    yield tokens
        finally:
            slot.calls -= 1
            slot.used_at = time.monotonic()
            slot.call_ended.set()

    async def load_adapter(self, path: Path, version: int) -> None:
        raise RequestError("invalid", "this gateway serves only the versions that `rolltap learn` passes", "adapter")

    async def healthy(self) -> bool:
        slot = self._holding(self.serving)
        return slot is not None and await slot.engine.healthy()

    async def close(self) -> None:
        """Whoever opened the engines closes them."""

    async def _follow(self) -> None:
        reported = None
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                await self._refresh()
                reported = None
            except (RolltapError, OSError) as error:
                if describe(error) != reported:
                    reported = describe(error)
                    log.error("version %d is still served, since: %s", self.serving, reported)
                await asyncio.sleep(10 * POLL_SECONDS)

    async def _refresh(self) -> None:
        status = (self.settings.run / VERSIONS).stat()
        stamp = status.st_ino, status.st_mtime_ns
        if stamp == self._stamp:
            return
        versions = read_versions(self.settings.run)
        canary = versions.canary.number if versions.canary else None
        if canary != self._canary:
            self._canary = None
        await self._slot_of(versions.serving.number)
        self.serving = versions.serving.number
        if canary is not None:
            await self._slot_of(canary)
        self._canary = canary
        self._stamp = stamp

    def _holding(self, version: int) -> _Slot | None:
        return next((slot for slot in self._slots if slot.version == version), None)

    async def _slot_of(self, version: int) -> _Slot:
        """Find a version's engine, or load it into the one that is least needed."""
        if slot := self._holding(version):
            return slot
        async with self._loading:
            if slot := self._holding(version):
                return slot
            spare = [slot for slot in self._slots if slot.version != self.serving]
            slot = min(spare, key=self._need)
            slot.version = None  # so that no further call takes it
            while slot.calls:
                slot.call_ended.clear()
                await slot.call_ended.wait()
            await slot.engine.load_adapter(adapter_of(self.settings.run, version), version)
            slot.version = version
            slot.used_at = time.monotonic()
            return slot

    def _need(self, slot: _Slot) -> tuple[bool, bool, float]:
        is_canary = slot.version is not None and slot.version == self._canary
        return is_canary, slot.calls > 0, slot.used_at
