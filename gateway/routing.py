"""Routes: models that answer in the policy's place when a call asks for them by name. They are never trained."""

from dataclasses import dataclass

from msgspec.structs import replace

from rolltap.gateway.prompts.base import Source
from rolltap.gateway.settings import RouteSettings
from rolltap.traces.types import Sampling


@dataclass(frozen=True)
class RouteModel:
    name: str  # that calls ask for
    model: str  # that answers them
    source: Source
    settings: RouteSettings

    def sampling(self, asked: Sampling) -> Sampling:
        """Lay the route's settings over the caller's. Of two token limits, the lower holds."""
        own = self.settings
        return replace(
            asked,
            temperature=asked.temperature if own.temperature is None else own.temperature,
            top_p=asked.top_p if own.top_p is None else own.top_p,
            max_tokens=min(filter(None, (own.max_tokens, asked.max_tokens)), default=None),
            seed=asked.seed if own.seed is None else own.seed,
        )
