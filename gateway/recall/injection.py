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
    """Put the recalled text into the request's messages, as the model is to see them."""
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
    """Yield the calls whose prompts this call's prompt holds, the latest first."""
    call = draft
    while call.parent_id and continues(call):
        call = history.calls[call.parent_id]
        if call.new_chain == "choice":  # the first choice stores the prompt
            call = history.calls[call.parent_id or ""]
        yield call


def quotes_in(call: Call) -> list[tuple[int, str]]:
    """List the text that was recalled for a call, with the index of the message that it went before."""
    if not call.memory or call.memory.message is None:
        return []
    return [(call.memory.message, message.content) for message in call.added if message.name == NAME]


def newest_user_message(request: Request, draft: Call, history: History) -> tuple[int, str] | None:
    """Find the last user message that is not yet in the chain's prompt. Returns its index and its text."""
    start = 0
    if draft.parent_id and continues(draft):
        start = message_count(history.calls[draft.parent_id]) + 1
    if request.prompt is not None:  # it has one place for a quote: its start
        return (0, request.prompt) if isinstance(request.prompt, str) and not start else None
    for index in reversed(range(start, len(request.messages))):
        message = request.messages[index]
        if message.role == "user":
            return (index, message.content) if message.content.strip() else None
    return None
