"""Where recalled text stands in a prompt: before the user's message that it was recalled for. Pure functions.

It is no part of the history that requests are matched by, so a client that sends its own messages back continues its
chain, and the text stays where it was.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from rolltap.gateway.episodes.history import History, continues, message_count
from rolltap.gateway.types import Request
from rolltap.traces.types import Call, Message

NAME = "memory"  # of the message in `Call.added`


def quoted(request: Request) -> Request:
    """As the model is to see it."""
    if not request.quotes:
        return request
    messages = list(request.messages)
    for at, text in request.quotes:
        images = tuple(replace(image, at=image.at + len(text)) for image in messages[at].images)
        messages[at] = replace(messages[at], content=text + messages[at].content, images=images)
    return replace(request, messages=tuple(messages), quotes=())


def added(text: str) -> Message:
    return Message("user", text, name=NAME)


def chain_before(draft: Call, history: History) -> Iterator[Call]:
    """The calls whose prompts its own holds, the latest first."""
    while draft.parent_id and continues(draft):
        draft = history.calls[draft.parent_id]
        yield (draft := history.calls[draft.parent_id or ""] if draft.new_chain == "choice" else draft)


def quotes_in(call: Call) -> list[tuple[int, str]]:
    at = call.memory.message if call.memory else None
    return [] if at is None else [(at, message.content) for message in call.added if message.name == NAME]


def asking(request: Request, draft: Call, history: History) -> tuple[int, str] | None:
    """The last of the user's messages that is not yet in the chain's prompt, with its place."""
    start = message_count(history.calls[draft.parent_id]) + 1 if draft.parent_id and continues(draft) else 0
    if request.prompt is not None:  # it has one place for a quote: its start
        return (0, request.prompt) if isinstance(request.prompt, str) and not start else None
    asked = [(at, m.content) for at, m in enumerate(request.messages[start:], start) if m.role == "user"]
    return asked[-1] if asked and asked[-1][1].strip() else None
