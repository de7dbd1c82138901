"""A call's sampled tokens and their log-probabilities, for a client that asks for them."""

import re
from typing import Any

from rolltap.gateway.types import SampledToken
from rolltap.traces.types import Call

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's
# Byte-level BPE spells a printable byte as itself, and the others, in order, as the characters from 256 on.
_PRINTABLE = (*range(33, 127), *range(161, 173), *range(174, 256))
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + at): byte for at, byte in enumerate(_UNPRINTABLE)}


def sampled_tokens(call: Call, tokenizer: Any) -> tuple[SampledToken, ...]:
    """List all that was sampled, with the reasoning, the markup of tool calls and the stop token."""
    # SentencePiece drops the space at the start of a text, so each token is decoded behind a letter.
    letter = tokenizer.encode("a", add_special_tokens=False).ids[-1]
    skip = len(tokenizer.decode([letter]))
    spelled = {}
    for token in set(call.sampled_ids):
        text = tokenizer.decode([letter, token], skip_special_tokens=False)[skip:]
        spelled[token] = _raw_bytes(tokenizer.id_to_token(token)) if "\ufffd" in text else text.encode()
    scored = zip(call.sampled_ids, call.logprobs, strict=True)
    return tuple(SampledToken(token, spelled[token], logprob) for token, logprob in scored)


def _raw_bytes(piece: str) -> bytes:
    """Read the bytes of a token that holds part of a character from its spelling in the vocabulary."""
    if match := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(match[1])
    if all(character in _BYTE_OF for character in piece):
        return bytes(_BYTE_OF[character] for character in piece)
    return piece.encode()
