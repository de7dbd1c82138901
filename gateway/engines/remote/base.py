"""What the engines in other processes share: checks on a reply, adapters, and recovery from a server's restart."""

import asyncio
import hashlib
import logging
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from rolltap.gateway.engines.base import EngineError, Generation, Tokens
from rolltap.gateway.engines.remote.connection import Link, Rejected
from rolltap.gateway.engines.remote.sharing import Sharing
from rolltap.gateway.types import RequestError

HEALTH_SECONDS = 5
NAME_PREFIX = "rolltap-"
MIN_TOP_P = 1e-9  # the servers refuse 0

Finish = Literal["stop", "length"] | None
Piece = tuple[list[int], list[float], Finish]  # new ids, and their log-probabilities
log = logging.getLogger(__name__)


class Adapter(Struct, frozen=True):
    name: str  # on the server. Other weights never get it, so no cache outlives the weights that filled it
    path: Path
    version: int
    is_whole: bool = False  # a checkpoint, which takes the place of the server's own weights


class Served(Struct, frozen=True):
    context_window: int
    adapters: frozenset[str] = frozenset()  # and the whole checkpoint that it holds, if any


class OutsideEngine(ABC):
    follows_schemas = True
    shares_weights = True  # with the server's other clients

    def __init__(self, link: Link) -> None:
        self.context_window = 0
        self.sharing = Sharing()
        self._link = link
        self._model = ""
        self._adapter: Adapter | None = None
        self._loaded: list[Adapter] = []
        self._in_flight: Counter[Adapter | None] = Counter()
        self._doubted = False  # it failed, so it may have been started again, with no adapter or another model
        self._changing = asyncio.Lock()
        self._gate = asyncio.Lock()  # held while a whole checkpoint loads; new calls wait at it
        self._call_ended = asyncio.Event()

    def __str__(self) -> str:
        return self._link.name

    @abstractmethod
    async def _inspect(self, model: str) -> Served:
        """Raises unless the server has this model: one model's ids are nonsense to another."""

    @abstractmethod
    def _sample(self, generation: Generation, adapter: Adapter | None) -> AsyncGenerator[Piece, None]: ...

    async def _load(self, adapter: Adapter) -> None:
        raise EngineError(f"{self} cannot load an adapter. Merge it into the model, or use vLLM or SGLang.")

    async def _unload(self, adapter: Adapter) -> None:
        raise NotImplementedError

    async def connect(self, model: str, context_window: int | None) -> None:
        window = (await self._inspect(model)).context_window
        self._model = model
        self.context_window = min(window, context_window or window)

    async def generate(self, generation: Generation) -> AsyncGenerator[Tokens, None]:
        if self._doubted:
            await self._recover()
        async with self._gate:
            adapter = self._adapter
            self._in_flight[adapter] += 1
        count = 0
        try:
            async with aclosing(self._sample(generation, adapter)) as pieces:
                async for ids, logprobs, finish in pieces:
                    count += len(ids)
                    if len(ids) != len(logprobs) or not math.isfinite(sum(logprobs)):
                        raise EngineError(f"{self} gave {len(ids)} ids without a finite log-probability for each")
                    if count > generation.max_tokens:
                        raise EngineError(f"{self} gave {count} ids, over the limit of {generation.max_tokens}")
                    if ids and not 0 <= min(ids) <= max(ids) < 1 << 31:
                        raise EngineError(f"{self} gave a number that is no token id")
                    yield Tokens(ids, logprobs, adapter.version if adapter else 0, finish)
                    if finish:
                        return
            raise EngineError(f"the reply of {self} broke off after {count} tokens")
        except EngineError as error:
            self._doubted = True
            if (generation.schema or generation.grammar) and isinstance(error, Rejected) and _blames_schema(error):
                raise RequestError("invalid", f"the engine cannot follow this JSON Schema: {error}") from error
            raise
        finally:
            self._in_flight[adapter] -= 1
            self._call_ended.set()

    async def load_adapter(self, path: Path, version: int) -> None:
        adapter = Adapter(self._name_of(path, version), path, version)
        async with self._changing:
            await self._acquire(adapter)
            self._adapter = adapter
            idle = [old for old in self._loaded if not self._in_flight[old]]
            self._loaded = [*(old for old in self._loaded if old not in idle), adapter]
            for old in idle:
                del self._in_flight[old]
                try:
                    await self._release(old)
                except EngineError as error:  # the new weights are in use, so the change has not failed
                    log.warning("an old adapter was not unloaded: %s", error)

    async def _replace_weights(self, path: Path, version: int) -> None:
        """Load a whole checkpoint. A server holds only one, so the calls in flight must finish first."""
        checkpoint = Adapter(self._name_of(path, version), path, version, is_whole=True)
        async with self._changing, self._gate:
            while self._in_flight.total():
                self._call_ended.clear()
                await self._call_ended.wait()
            try:
                await self._load(checkpoint)
            except BaseException:
                self._doubted = True  # it may hold a part of it
                raise
            self._adapter = checkpoint
            self._in_flight.clear()

    async def healthy(self) -> bool:
        try:
            await self._link.tell("/health", seconds=HEALTH_SECONDS)
            if self._doubted:
                # An adapter may take longer to load than a health check may. The load then continues.
                await asyncio.wait_for(asyncio.shield(self._recover()), HEALTH_SECONDS)
        except (EngineError, TimeoutError):
            self._doubted = True
        return not self._doubted

    async def close(self) -> None:
        # A server may outlive many runs, and would keep the last adapter of each.
        with suppress(EngineError, TimeoutError):
            async with asyncio.timeout(HEALTH_SECONDS):
                while self._loaded:
                    await self._release(self._loaded.pop())
        self._link.close()

    async def _acquire(self, adapter: Adapter) -> None:
        """Load an adapter, unless another worker has, and the server still holds it."""
        async with self.sharing.lock(self._link.name):
            others = self.sharing.join(self._link.name, adapter.name)
            try:
                if not others or adapter.name not in (await self._inspect(self._model)).adapters:
                    await self._load(adapter)
            except BaseException:
                self.sharing.leave(self._link.name, adapter.name)
                raise

    async def _release(self, adapter: Adapter) -> None:
        """Unload an adapter, unless another worker still uses it."""
        async with self.sharing.lock(self._link.name):
            if not self.sharing.leave(self._link.name, adapter.name):
                await self._unload(adapter)

    async def _recover(self) -> None:
        async with self._changing, self.sharing.lock(self._link.name):
            if not self._doubted:
                return
            served = await self._inspect(self._model)
            if served.context_window < self.context_window:
                raise EngineError(f"the context window of {self} has shrunk to {served.context_window} tokens")
            if self._adapter and self._adapter.name not in served.adapters:
                await self._load(self._adapter)
                self._loaded = [] if self._adapter.is_whole else [self._adapter]
            self._doubted = False

    def _name_of(self, path: Path, version: int) -> str:
        return f"{NAME_PREFIX}{version}-{self.sharing.tag(path)}"


def _blames_schema(error: Rejected) -> bool:
    return error.status in (400, 500) and any(word in str(error).lower() for word in ("schema", "grammar"))


def check_counts(product: str, generation: Generation, ids: int, prompt_tokens: int, completion_tokens: int) -> None:
    if (prompt_tokens, completion_tokens) != (len(generation.prompt_ids), ids):
        raise EngineError(
            f"{product} was sent {len(generation.prompt_ids)} ids and returned {ids}, "
            f"but counted {prompt_tokens} and {completion_tokens}"
        )


def later_seed(seed: int | None, offset: int) -> int | None:
    """Derive the seed of a request that resumes `offset` tokens into a reply, so that it draws new numbers."""
    if seed is None:
        return None
    digest = hashlib.sha256(f"{seed}+{offset}".encode()).digest()
    return int.from_bytes(digest[:4]) >> 1
