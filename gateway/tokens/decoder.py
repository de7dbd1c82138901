"""Ids to text, and a token's own bytes."""

import codecs
import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from rolltap.gateway.tokens.tokenizer import stream_decoder

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's
# Byte-level BPE spells a printable byte as itself, and the others, in order, as the characters from 256 on.
_PRINTABLE = (*range(33, 127), *range(161, 173), *range(174, 256))
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + at): byte for at, byte in enumerate(_UNPRINTABLE)}


def raw_bytes(piece: str) -> bytes:
    """Read the bytes of a token that holds part of a character from its spelling in the vocabulary."""
    if match := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(match[1])
    if all(character in _BYTE_OF for character in piece):
        return bytes(_BYTE_OF[character] for character in piece)
    return piece.encode()


class _ByteTable(dict[int, bytes]):
    """The bytes of each token that has been decoded so far. A byte-level token's do not depend on its neighbours."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, token: int) -> bytes:
        text = self._tokenizer.decode([token], skip_special_tokens=False)
        self[token] = raw_bytes(self._tokenizer.id_to_token(token)) if "\ufffd" in text else text.encode()
        return self[token]


class Decoder:
    """Decodes with `tokenizers`. Special tokens are shown."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def stream(self) -> Callable[[Sequence[int]], str | None]:
        """Make a function from the next ids to their text. It keeps back a character that is incomplete."""
        return stream_decoder(self._tokenizer)


class _ByteLevelDecoder(Decoder):
    """Decodes from a table, which is faster."""

    def __init__(self, tokenizer: Any) -> None:
        self._bytes_of = _ByteTable(tokenizer).__getitem__

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._bytes_of, ids)).decode(errors="replace")

    def stream(self) -> Callable[[Sequence[int]], str | None]:
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        return lambda ids: utf8.decode(b"".join(map(self._bytes_of, ids)))


def decoder(tokenizer: Any, source: str) -> Decoder:
    """Choose the decoder for the tokenizer that was loaded from this tokenizer.json."""
    parts = msgspec.json.decode(source, type=dict[str, msgspec.Raw])
    described = msgspec.json.decode(parts.get("decoder", b"null")) or {}
    return _ByteLevelDecoder(tokenizer) if described.get("type") == "ByteLevel" else Decoder(tokenizer)
