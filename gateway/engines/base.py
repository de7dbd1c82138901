"""What the gateway needs from an engine."""

from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import Literal, Protocol

from msgspec import Struct

from rolltap.traces.errors import RolltapError


class EngineError(RolltapError):
    """The engine failed. The policy is not to blame."""


class Generation(Struct, frozen=True):
    prompt_ids: Sequence[int]
    max_tokens: int
    stop_ids: frozenset[int]
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None


class Tokens(Struct, frozen=True):
    """The next piece of a reply. A stop token is included, since it was sampled.

    Log-probabilities are those of the distribution that was sampled from, after temperature and `top_p`.
    At temperature 0 they are the model's own.
    """

    ids: Sequence[int]
    logprobs: Sequence[float]
    weight_version: int
    finish: Literal["stop", "length"] | None = None


class Engine(Protocol):
    context_window: int

    def generate(self, generation: Generation) -> AsyncGenerator[Tokens, None]:
        """Sample one reply, all of it from one weight version. Closing the generator cancels the work."""

    async def load_adapter(self, path: Path, version: int) -> None:
        """Sample later calls from this LoRA adapter. Calls in flight finish on the weights they began with."""

    async def close(self) -> None: ...
