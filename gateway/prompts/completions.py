"""Prompts that the client wrote out itself, as text or ids. No chat template applies, and control tokens count.

One continues a call if it starts with that call's prompt and all that it sampled, stop string or end token included.
What it adds is stored as one user message.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from rolltap.gateway.episodes.history import History, continues, message_count
from rolltap.gateway.prompts.base import Prompt
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.off_loop import encoded
from rolltap.gateway.types import RequestError
from rolltap.traces.samples import shared_length
from rolltap.traces.types import Call, Message, NewChain


class _Prefix(NamedTuple):
    """An earlier call's text, with which a new prompt starts."""

    length: int  # in characters
    with_reply: bool
    call: Call | None


def text_of(prompt: str | tuple[int, ...], codec: Codec) -> str:
    if isinstance(prompt, str):
        return prompt
    if prompt and not 0 <= min(prompt) <= max(prompt) < codec.vocabulary:
        raise RequestError("invalid", f"prompt: this model's token ids are from 0 to {codec.vocabulary - 1}", "prompt")
    return codec.decode(prompt)


async def raw_prompt(
    draft: Call, prompt: str | tuple[int, ...], quote: str, history: History, codec: Codec, window: int
) -> Prompt:
    """Build the prompt for a text or a list of ids. A quote goes at the start of a text that continues no call."""
    text = text_of(prompt, codec)
    prefixes = _prefixes(text, draft, history, codec)
    longest = max(prefixes, key=lambda prefix: (prefix.length, prefix.with_reply), default=_Prefix(0, False, None))
    seen, with_reply, parent = longest
    earlier = history.ids.of(parent.call_id).tolist() if parent else []

    if not isinstance(prompt, str):
        ids = list(prompt)
        if with_reply and ids[: len(earlier)] != earlier:  # the same text, in other ids
            seen = 0
            with_reply = False
    elif with_reply:
        new_text = text[seen:]
        ids = earlier + await encoded(partial(codec.encode_raw, new_text, window, midway=True), len(new_text))
    else:
        ids = await encoded(partial(codec.encode_raw, text, window, quote=quote), len(text))
    if not ids:
        raise RequestError("invalid", "the prompt is empty", "prompt")

    new_chain: NewChain | None = "history_changed" if history.calls else "first"
    shared_tokens = 0
    shared_messages = 0
    if parent and with_reply:
        new_chain = history.joining(parent, draft)
        shared_tokens = len(earlier)
    elif parent:
        new_chain = "retry" if seen == len(text) else "reply_changed"
        shared_tokens = min(shared_length(ids, earlier), history.ids.prompt_length(parent.call_id))
    if parent and seen:
        shared_messages = message_count(parent) + int(with_reply)
    draft = replace(
        draft,
        parent_id=parent.call_id if parent else None,
        new_chain=new_chain,
        shared_tokens=shared_tokens,
        prompt_ids=tuple(ids[shared_tokens:]),
        prompt_tokens=len(ids),
        shared_messages=shared_messages,
        messages=(Message("user", text[seen:]),) if seen < len(text) or not seen else (),
        tools=(),
    )
    return Prompt(draft, ids)


def _prefixes(text: str, draft: Call, history: History, codec: Codec) -> Iterator[_Prefix]:
    """Yield each earlier prompt that the text starts with, and again with its reply if the text has that too."""
    ends: dict[tuple[str | None, bool], int] = {}  # where each call ends in the text, without and with its reply
    for call in history.calls.values():
        start = ends.get((call.parent_id, continues(call))) if call.shared_messages else 0
        if start is None or call.tokenizer_hash != draft.tokenizer_hash or call.template_hash:
            continue
        added = "".join(message.content for message in call.messages)
        if not text.startswith(added, start):
            continue
        end = start + len(added)
        ends[call.call_id, False] = end
        yield _Prefix(end, with_reply=False, call=call)
        reply = codec.decode(history.ids.sampled(call.call_id))
        if history.can_continue(call) and text.startswith(reply, end):
            ends[call.call_id, True] = end + len(reply)
            yield _Prefix(end + len(reply), with_reply=True, call=call)
