"""For the dialects whose turns are lists of blocks, and whose tool arguments are objects."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from rolltap.gateway.json_body import parse_arguments
from rolltap.traces.types import Image, Message, Role, ToolCall

Piece = str | Image


def joined(role: Role, pieces: Iterable[Piece], call_id: str | None = None, name: str | None = None) -> Message:
    """One message, with a new line between its texts and each image in its place."""
    texts: list[str] = []
    images = []
    length = 0
    for piece in pieces:
        if isinstance(piece, Image):
            images.append(replace(piece, at=length))
        elif piece:
            length += len(piece) + bool(texts)
            texts.append(piece)
    return Message(role, "\n".join(texts), tool_call_id=call_id, name=name, images=tuple(images))


def answered(history: Sequence[Message], results: list[Message]) -> list[Message]:
    """The results in the order of their calls. Most templates show no ids, so the model pairs them by place."""
    if len(results) < 2 or not history:
        return results
    places: dict[str | None, int] = {call.id: place for place, call in enumerate(history[-1].tool_calls)}
    return sorted(results, key=lambda result: places.get(result.tool_call_id, len(places)))


def arguments_object(call: ToolCall) -> dict[str, Any]:
    """A hosted model may write arguments that are no JSON object. The agent then gets their text, and can say so."""
    arguments = parse_arguments(call.arguments)
    return arguments if isinstance(arguments, dict) else {"malformed_arguments": call.arguments}
