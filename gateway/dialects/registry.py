"""The dialects, and the list of models in each one's shape."""

import re
from collections.abc import Mapping
from typing import Any

from rolltap.gateway.dialects.anthropic import AnthropicDialect
from rolltap.gateway.dialects.base import Dialect
from rolltap.gateway.dialects.chat import ChatDialect
from rolltap.gateway.dialects.completions import CompletionsDialect
from rolltap.gateway.dialects.gemini import GeminiDialect
from rolltap.gateway.dialects.responses import ResponsesDialect

_ANTHROPIC = AnthropicDialect()
_GEMINI = GeminiDialect()
DIALECTS: tuple[Dialect, ...] = (ChatDialect(), ResponsesDialect(), CompletionsDialect(), _ANTHROPIC, _GEMINI)

_NAME = "{model:.+(?<!Content)(?<!Contents)}"  # so that Gemini's other methods, such as :embedContent, are not found
MODEL_PATHS = ("/v1/models", f"/v1/models/{_NAME}", "/v1beta/models", f"/v1beta/models/{_NAME}")

_ANTHROPIC_PATH = re.compile(r"(/[em]/[^/]+){0,2}/v1/messages(/|$)")
_GEMINI_PATH = re.compile(r"(/[em]/[^/]+){0,2}/(v1beta/|v1alpha/|v1/models/.+:\w+(Content|Contents|Tokens)$)")


def likeliest_dialect(path: str, headers: Mapping[str, str]) -> Dialect:
    """Guess the dialect of a route that none owns: by its path, or else by each SDK's own header."""
    if _GEMINI_PATH.match(path) or "x-goog-api-key" in headers or "x-goog-api-client" in headers:
        return _GEMINI
    if _ANTHROPIC_PATH.match(path) or "anthropic-version" in headers:
        return _ANTHROPIC
    return DIALECTS[0]


def describe_models(path: str, headers: Mapping[str, str], asked: str | None, served: str, window: int | None) -> Any:
    """Describe the list of models, or the one model that was asked for. Any name is an alias of the served model."""
    name = asked or served
    dialect = likeliest_dialect(path, headers)
    entry: dict[str, Any]
    if dialect is _GEMINI:
        entry = {"name": f"models/{name}", "displayName": served, "inputTokenLimit": window, "outputTokenLimit": window}
        entry["supportedGenerationMethods"] = ["generateContent", "countTokens"]
        return entry if asked else {"models": [entry]}
    if dialect is _ANTHROPIC:
        entry = {"id": name, "type": "model", "display_name": served, "created_at": "1970-01-01T00:00:00Z"}
        entry |= {"lifecycle": "active", "max_input_tokens": window, "max_tokens": window}
        return entry if asked else {"data": [entry], "has_more": False, "first_id": name, "last_id": name}
    entry = {"id": name, "object": "model", "created": 0, "owned_by": "rolltap", "max_model_len": window}
    return entry if asked else {"object": "list", "data": [entry]}
