"""Prompts that the client wrote out itself, as text or ids. No chat template applies, and control tokens count.

One continues a call if it starts with that call's prompt and all that it sampled, stop string or end token included.
What it adds is stored as one user message.
"""

from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from rolltap.gateway.episodes.history import History, continues, message_count
from rolltap.gateway.prompts.base import Prompt
from rolltap.gateway.tokens.codec import Codec
from rolltap.gateway.tokens.off_loop import encoded
from rolltap.gateway.types import RequestError
from rolltap.traces.samples import shared_length
from rolltap.traces.types import Call, Message, NewChain


def text_of(prompt: str | tuple[int, ...], codec: Codec) -> str:
    if isinstance(prompt, str):
        return prompt
    if prompt and not 0 <= min(prompt) <= max(prompt) < codec.vocabulary:
        raise RequestError("invalid", f"prompt: this model's token ids are from 0 to {codec.vocabulary - 1}", "prompt")
    return codec.decode(prompt)


async def raw_prompt(
    draft: Call, prompt: str | tuple[int, ...], quote: str, history: History, codec: Codec, window: int
) -> Prompt:
    """A quote goes at the start of a text that continues no call."""
    text = text_of(prompt, codec)
    seen, whole, parent = max(_prefixes(text, draft, history, codec), key=lambda m: m[:2], default=(0, False, None))
    earlier = history.ids.of(parent.call_id) if parent else []
    if whole and not isinstance(prompt, str) and list(prompt[: len(earlier)]) != earlier:
        seen, whole = 0, False  # the same text, in other ids
    if not isinstance(prompt, str):
        ids = list(prompt)
    elif whole:
        ids = earlier + await encoded(partial(codec.encode_raw, text[seen:], window, midway=True), len(text) - seen)
    else:
        ids = await encoded(partial(codec.encode_raw, text, window, quote=quote), len(text))
    if not ids:
        raise RequestError("invalid", "the prompt is empty", "prompt")

    new_chain: NewChain | None = "history_changed" if history.calls else "first"
    shared = 0
    if parent and whole:
        new_chain, shared = history.joining(parent, draft), len(earlier)
    elif parent:
        new_chain = "retry" if seen == len(text) else "reply_changed"
        shared = min(shared_length(ids, earlier), history.ids.prompt_length(parent.call_id))
    draft = replace(
        draft,
        parent_id=parent.call_id if parent else None,
        new_chain=new_chain,
        shared_tokens=shared,
        prompt_ids=tuple(ids[shared:]),
        prompt_tokens=len(ids),
        shared_messages=message_count(parent) + whole if parent and seen else 0,
        messages=(Message("user", text[seen:]),) if seen < len(text) or not seen else (),
        tools=(),
    )
    return Prompt(draft, ids)


def _prefixes(text: str, draft: Call, history: History, codec: Codec) -> Iterator[tuple[int, bool, Call]]:
    """Each earlier prompt that the text starts with: its length, whether that takes in the reply, and its call."""
    ends: dict[tuple[str | None, bool], int] = {}
    for call in history.calls.values():
        start = ends.get((call.parent_id, continues(call))) if call.shared_messages else 0
        if start is None or (call.tokenizer_hash, call.template_hash) != (draft.tokenizer_hash, ""):
            continue
        if text.startswith(own := "".join(message.content for message in call.messages), start):
            end = ends[call.call_id, False] = start + len(own)
            yield end, False, call
            said = codec.decode(history.ids.sampled(call.call_id))
            if history.can_continue(call) and text.startswith(said, end):
                ends[call.call_id, True] = end + len(said)
                yield end + len(said), True, call
