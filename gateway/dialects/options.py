"""What every dialect reads alike: sampling adjustments, thinking, and the tools that may be called."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta

from rolltap.gateway.types import Effort, RequestError
from rolltap.traces.types import Tool

TopK = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


def top_k_or_none(top_k: int | None) -> int | None:
    """Both 0 and -1 keep every token."""
    return top_k if top_k and top_k > 0 else None


def template_options(
    given: dict[str, Any] | None = None, thinking: bool | None = None, effort: Effort | None = None
) -> str:
    """Serialise the chat template's options. Those `given` in `chat_template_kwargs` win over the API's own fields."""
    options: dict[str, Any] = {}
    if thinking is not None:
        options["enable_thinking"] = thinking
    if effort:
        options["reasoning_effort"] = effort
    return json.dumps(options | (given or {}), sort_keys=True)


def require_offered(names: Sequence[str], tools: Sequence[Tool], field: str) -> None:
    offered = {tool.name for tool in tools}
    for name in names:
        if name not in offered:
            raise RequestError("invalid", f"{field}: no tool is named {name!r}", field)
