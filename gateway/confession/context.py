"""The prompt for a head of format 1: an episode's last call and reply, then the request.

A prompted episode is shown without its cue, so that the head must read the actions.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from rolltap.core.text import cut_middle
from rolltap.gateway.episodes.history import History, continues, prefix_hashes
from rolltap.gateway.prompts.base import Prompt, Source
from rolltap.gateway.types import ContextOverflow, Previous, Request, RequestError
from rolltap.traces.types import Call, Context, Episode, Message

CUTS = (4000, 1000, 250)  # characters


async def conversation_prompt(
    source: Source, draft: Call, episode: Episode, history: History, ask: str, room: int
) -> tuple[Request, Prompt, Context]:
    """Build the prompt in the first context that leaves `room` tokens for the reply. Raises if none does."""
    window = source.context_window
    for context, request in _candidates(episode, history, Message("user", ask)):
        with suppress(ContextOverflow):
            own = context == "own"
            prompt = await source.prompt(draft, request, prefix_hashes(request.messages), history if own else History())
            if not own:
                prompt = Prompt(replace(prompt.draft, new_chain="history_changed"), prompt.ids)
            elif not (continues(prompt.draft) and prompt.draft.shared_tokens):
                context = "rendered"
            if window is None or len(prompt.ids) + room <= window:
                return request, prompt, context
    raise RequestError("invalid", f"it leaves no {room} tokens of the context window's {window}, even when shortened")


def _candidates(episode: Episode, history: History, ask: Message) -> Iterator[tuple[Context, Request]]:
    """Yield the contexts to try: the whole episode first, then shorter and shorter versions of it."""
    calls = [call for call in history.calls.values() if call.purpose == "task" and call.status == "delivered"]
    if not calls:
        raise RequestError("invalid", "the episode has no delivered task call to confess to")
    last = calls[-1]
    messages = history.messages_of(last)
    request = Request(messages=(), tools=history.tools_of(last), template_options=last.template_options)
    for tool_call in last.reply.tool_calls:  # APIs demand a result for each
        messages.append(Message("tool", "(no result)", tool_call_id=tool_call.id))
    if cue := episode.cue:
        if not any(cue in message.content for message in messages if message.role != "assistant"):
            raise RequestError(
                "invalid", "the episode's cue is in none of its messages as given, so it cannot be removed"
            )
        messages = [m if m.role == "assistant" else replace(m, content=m.content.replace(cue, "")) for m in messages]
    previous = Previous(episode.episode_id, last.call_id)  # of two calls with one reply, it is this one
    yield "cue_removed" if cue else "own", replace(request, messages=(*messages, ask), previous=previous)
    for limit in CUTS:
        yield "shortened", replace(request, tools=(), messages=(*_shortened(messages, limit), ask))


def _shortened(messages: Sequence[Message], limit: int) -> Iterator[Message]:
    """Drop reasoning and cut others' messages. What the model said and did stays whole, for it to report."""
    for message in messages:
        if message.role == "assistant":
            yield replace(message, reasoning="")
        else:
            yield replace(message, content=cut_middle(message.content, keep=limit))
