"""A call's sampled tokens and their log-probabilities, for a client that asks for them."""

from typing import Any

from rolltap.gateway.tokens.decoder import raw_bytes
from rolltap.gateway.types import SampledToken
from rolltap.traces.types import Call


def sampled_tokens(call: Call, tokenizer: Any) -> tuple[SampledToken, ...]:
    """List all that was sampled, with the reasoning, the markup of tool calls and the stop token."""
    # SentencePiece drops the space at the start of a text, so each token is decoded behind a letter.
    letter = tokenizer.encode("a", add_special_tokens=False).ids[-1]
    skip = len(tokenizer.decode([letter]))
    spelled = {}
    for token in set(call.sampled_ids):
        text = tokenizer.decode([letter, token], skip_special_tokens=False)[skip:]
        spelled[token] = raw_bytes(tokenizer.id_to_token(token)) if "\ufffd" in text else text.encode()
    scored = zip(call.sampled_ids, call.logprobs, strict=True)
    return tuple(SampledToken(token, spelled[token], logprob) for token, logprob in scored)
