"""What the gateway needs from an engine."""

from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import Literal, Protocol, runtime_checkable

from msgspec import Struct

from rolltap.core.errors import RolltapError
from rolltap.gateway.types import Held, Part, Request, RequestError
from rolltap.traces.types import FinishReason, Sampling


class EngineError(RolltapError):
    """The engine failed. The policy is not to blame."""


class Generation(Struct, frozen=True):
    prompt_ids: Sequence[int]  # a list, unless the engine `takes_arrays`
    max_tokens: int
    stop_ids: frozenset[int]
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    schema: str | None = None  # JSON Schema for the reply. Set only if the engine `follows_schemas`
    episode_id: str = ""  # an episode's calls share a prefix, so they do best on one server
    weight_version: int = 0  # the episode's, for an engine that holds several
    stream: bool = True  # False: nothing waits on single tokens, so the reply may come in one piece
    grammar: str | None = None  # llguidance's, in place of `schema`. Set only if the engine `follows_grammars`
    coalesce: bool = False  # a stream's tokens may wait a moment for the next ones, to be handled together
    # Each of these is set only if it is among the engine's `adjustments`.
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0

    @property
    def truncates(self) -> bool:
        """Whether unlikely tokens are ruled out. Greedy decoding rules out none."""
        return self.temperature > 0 and (self.top_p < 1 or self.top_k > 0 or self.min_p > 0)

    @property
    def penalises(self) -> bool:
        return self.frequency_penalty != 0 or self.presence_penalty != 0 or self.repetition_penalty != 1


class Tokens(Struct, frozen=True):
    """The next piece of a reply. A stop token is included, since it was sampled.

    Log-probabilities are those of the distribution that was sampled from, after penalties, temperature, `min_p`,
    `top_k` and `top_p`. At temperature 0 they are the model's own, though an engine may apply penalties first.
    Under a grammar they are among the tokens that it allows, so a token that it forces has exactly 0.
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


def takes_arrays(engine: Engine) -> bool:
    """Whether a prompt may reach it as an `array`, which is cheaper than a list. It says so by an attribute."""
    return getattr(engine, "takes_arrays", False)


def adjustments_of(engine: Engine) -> frozenset[str]:
    """Name those of `ADJUSTMENTS` that it applies, and counts in its log-probabilities. It says so by an attribute."""
    return frozenset(getattr(engine, "adjustments", ()))


def require_adjustments(sampling: Sampling, engine: Engine) -> None:
    for name in sampling.adjustments:
        if name not in adjustments_of(engine):
            reason = f"this engine cannot sample with {name}. Leave it out, or use engine.kind = embedded or vllm."
            raise RequestError("invalid", reason, name)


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

    def answer(self, request: Request, sampling: Sampling) -> AsyncGenerator[Part | Held | Outcome, None]:
        """One reply, then its outcome. `Held` stands for a piece of a tool call that is not whole yet.

        Raises `RequestError` if the request is at fault, or else `EngineError`.
        """

    async def count(self, request: Request) -> int: ...

    async def close(self) -> None: ...
