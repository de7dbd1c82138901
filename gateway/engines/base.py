"""What the gateway needs from an engine."""

from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import Literal, Protocol, runtime_checkable

from msgspec import Struct

from rolltap.core.errors import RolltapError
from rolltap.gateway.types import Part, Request
from rolltap.traces.types import FinishReason, Sampling


class EngineError(RolltapError):
    """The engine failed. The policy is not to blame."""


class Generation(Struct, frozen=True):
    prompt_ids: Sequence[int]
    max_tokens: int
    stop_ids: frozenset[int]
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    schema: str | None = None  # JSON Schema for the reply. Set only if the engine `follows_schemas`
    episode_id: str = ""  # an episode's calls share a prefix, so they do best on one server
    stream: bool = True  # False: nothing waits on single tokens, so the reply may come in one piece
    grammar: str | None = None  # llguidance's, in place of `schema`. Set only if the engine `follows_grammars`


class Tokens(Struct, frozen=True):
    """The next piece of a reply. A stop token is included, since it was sampled.

    Log-probabilities are those of the distribution that was sampled from, after temperature and `top_p`.
    At temperature 0 they are the model's own. Under a grammar they are among the tokens that it allows, so a token
    that it forces has exactly 0.
    """

    ids: Sequence[int]
    logprobs: Sequence[float]
    weight_version: int
    finish: Literal["stop", "length"] | None = None


class Engine(Protocol):
    context_window: int
    follows_schemas: bool

    def generate(self, generation: Generation) -> AsyncGenerator[Tokens, None]:
        """Sample one reply, all of it from one weight version. Closing the generator cancels the work."""

    async def load_adapter(self, path: Path, version: int) -> None:
        """Sample later calls from this LoRA adapter. Calls in flight finish on the weights they began with."""

    async def healthy(self) -> bool:
        """Whether it can take a call now. Answers within seconds, and never raises."""

    async def close(self) -> None: ...


def follows_grammars(engine: Engine) -> bool:
    """Whether it masks its logits as llguidance does, which the trainer can repeat. It says so by an attribute."""
    return getattr(engine, "follows_grammars", False)


class Outcome(Struct, frozen=True):
    """How a hosted model's reply ended."""

    finish: FinishReason
    prompt_tokens: int
    completion_tokens: int
    malformed: bool = False
    ignored: tuple[str, ...] = ()  # what of the request the provider could not take


@runtime_checkable
class HostedEngine(Protocol):
    """A model behind a provider's API. It takes messages and gives no ids, so its calls cannot be trained on."""

    def answer(self, request: Request, sampling: Sampling) -> AsyncGenerator[Part | Outcome, None]:
        """One reply, then its outcome. Raises `RequestError` if the request is at fault, or else `EngineError`."""

    async def count(self, request: Request) -> int: ...

    async def close(self) -> None: ...
