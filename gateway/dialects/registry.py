"""The dialects, and the list of models in each one's shape."""

from collections.abc import Mapping
from typing import Any

from rolltap.gateway.dialects.base import Dialect
from rolltap.gateway.dialects.chat import ChatDialect

DIALECTS: tuple[Dialect, ...] = (ChatDialect(),)
MODEL_PATHS = ("/v1/models", "/v1/models/{model:.+}")


def likeliest_dialect(path: str, headers: Mapping[str, str]) -> Dialect:
    """For an error on a route that no dialect owns."""
    return DIALECTS[0]


def describe_models(path: str, headers: Mapping[str, str], asked: str | None, served: str, window: int | None) -> Any:
    """The list, or the one model that was asked for. Any name is an alias of the served model."""
    entry = {"id": asked or served, "object": "model", "created": 0, "owned_by": "rolltap", "max_model_len": window}
    return entry if asked else {"object": "list", "data": [entry]}
