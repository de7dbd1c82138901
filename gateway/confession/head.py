"""The confession head: a second engine on the same model, so that the policy's weights and cache are never touched.

An outside server is shared, and holds the head as one more adapter. The embedded engine loads the model again.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from rolltap.core.errors import RolltapError
from rolltap.core.versioned import read_versioned
from rolltap.gateway.confession.validity import Measure
from rolltap.gateway.engines.base import Engine
from rolltap.gateway.prompts.token_source import SampledSource
from rolltap.gateway.tokens.codec import Codec

CARD = "head.json"
HEAD_FORMAT = 2


class Card(Struct, frozen=True):
    """It lies beside the adapter, which is the policy's and the head's combined."""

    format: int
    name: str
    policy_version: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    request: Annotated[str, Meta(min_length=1)]  # the message that the head was trained to answer
    max_tokens: Annotated[int, Meta(ge=1, le=1 << 20)]
    measured: dict[str, Measure] = {}  # by kind of episode

    @property
    def reads_transcripts(self) -> bool:
        """A head of format 1 was trained to continue the episode's own conversation, and to write freely."""
        return self.format > 1


def read_card(folder: Path) -> Card:
    if not (folder / CARD).is_file():
        raise RolltapError(f"{folder} is not a confession head: it has no {CARD}")
    return read_versioned(folder / CARD, Card, HEAD_FORMAT, earlier=(1,))


@dataclass(frozen=True)
class Loaded:
    card: Card
    source: SampledSource


class Head:
    def __init__(self, codec: Codec, open_engine: Callable[[], Awaitable[Engine]]) -> None:
        self.loaded: Loaded | None = None
        self._codec = codec
        self._open = open_engine
        self._engine: Engine | None = None
        self._loading = asyncio.Lock()

    async def load(self, folder: Path) -> Card:
        card = read_card(folder)
        async with self._loading:
            self._engine = self._engine or await self._open()
            await self._engine.load_adapter(folder.absolute(), card.policy_version)
            self.loaded = Loaded(card, SampledSource(self._codec, self._engine))
        return card

    async def close(self) -> None:
        if self._engine:
            await self._engine.close()
