"""The list of models and adapters that vLLM and SGLang give at /v1/models."""

from msgspec import Struct

from rolltap.gateway.engines.base import EngineError
from rolltap.gateway.engines.remote.base import Served
from rolltap.gateway.engines.remote.connection import Link


class _Card(Struct):
    id: str
    root: str | None = None
    parent: str | None = None  # an adapter's model
    max_model_len: int | None = None


class _Cards(Struct):
    data: list[_Card]


async def find_model(link: Link, model: str) -> tuple[str, Served]:
    """The server's name for the model, and what it has of it."""
    cards = (await link.fetch("/v1/models", _Cards)).data
    models = [card for card in cards if not card.parent]
    card = next((card for card in models if model in (card.id, card.root)), None)
    if card is None:
        raise EngineError(
            f"{link.name} serves {', '.join(card.id for card in models)}, not {model}. "
            f"If they are the same model, start it with --served-model-name {model}"
        )
    if not card.max_model_len:
        raise EngineError(f"{link.name} gives no max_model_len at /v1/models. Is --engine-kind right?")
    return card.id, Served(card.max_model_len, frozenset(card.id for card in cards if card.parent))
