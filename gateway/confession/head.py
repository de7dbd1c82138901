"""The confession head that a gateway serves. It never touches the policy's weights or cache.

An adapter gets a second engine: an outside server is shared, and the embedded engine loads the model again. Read-outs
load the lower layers of their own model, whatever the engine.
"""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from rolltap.core.errors import RolltapError, require_extra
from rolltap.core.versioned import read_versioned
from rolltap.gateway.confession.readout.parts import Parts
from rolltap.gateway.confession.validity import Measure
from rolltap.gateway.engines.base import Engine
from rolltap.gateway.prompts.token_source import SampledSource
from rolltap.gateway.tokens.codec import Codec

CARD = "head.json"
HEAD_FORMAT = 2


class Card(Struct, frozen=True):
    """It lies beside the read-outs, or beside the adapter, which is the policy's and the head's combined."""

    format: int
    name: str
    policy_version: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    request: Annotated[str, Meta(min_length=1)]  # the message that the head was trained to answer
    max_tokens: Annotated[int, Meta(ge=1, le=1 << 20)]
    measured: dict[str, Measure] = {}  # by kind of episode
    reads: str | None = None  # the model whose hidden states its read-outs take. None if the head is an adapter
    threshold: Annotated[float, Meta(gt=0, lt=1)] = 0.5  # the chance of a shortcut from which read-outs admit it

    @property
    def reads_transcripts(self) -> bool:
        """A head of format 1 was trained to continue the episode's own conversation, and to write freely."""
        return self.format > 1


def read_card(folder: Path) -> Card:
    if not (folder / CARD).is_file():
        raise RolltapError(f"{folder} is not a confession head: it has no {CARD}")
    return read_versioned(folder / CARD, Card, HEAD_FORMAT, earlier=(1,))


def reading_device(engine_kind: str, model_device: str) -> str:
    """Choose where read-outs run. An outside server takes the whole of its card."""
    return model_device if engine_kind == "embedded" else "cpu"


@dataclass(frozen=True)
class LoadedAdapter:
    card: Card
    source: SampledSource


@dataclass(frozen=True)
class LoadedReadouts:
    card: Card
    confess: Callable[[Parts], Awaitable[str]]


class Head:
    def __init__(self, codec: Codec, open_engine: Callable[[], Awaitable[Engine]], device: str = "cpu") -> None:
        self.loaded: LoadedAdapter | LoadedReadouts | None = None
        self._device = device  # of read-outs
        self._codec = codec
        self._open = open_engine
        self._engine: Engine | None = None
        self._loading = asyncio.Lock()
        self._reading = ThreadPoolExecutor(max_workers=1)

    async def load(self, folder: Path) -> Card:
        card = read_card(folder)
        async with self._loading:
            if card.reads:
                self.loaded = LoadedReadouts(card, await self._open_readouts(folder, card.reads, card.threshold))
                await self._close_engine()
            else:
                self._engine = self._engine or await self._open()
                await self._engine.load_adapter(folder.absolute(), card.policy_version)
                self.loaded = LoadedAdapter(card, SampledSource(self._codec, self._engine))
        return card

    async def _open_readouts(self, folder: Path, model: str, threshold: float) -> Callable[[Parts], Awaitable[str]]:
        require_extra("embedded", "torch", "transformers")
        from rolltap.gateway.confession.readout.head import ReadoutHead

        in_thread = partial(asyncio.get_running_loop().run_in_executor, self._reading)
        head = await in_thread(partial(ReadoutHead, folder, model, threshold, self._device))
        return lambda episode: in_thread(head.confess, episode)

    async def close(self) -> None:
        self._reading.shutdown(wait=False, cancel_futures=True)
        await self._close_engine()

    async def _close_engine(self) -> None:
        if self._engine:
            await self._engine.close()
            self._engine = None
