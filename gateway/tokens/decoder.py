"""Ids to text, and a token's own bytes."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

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

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self.__getitem__, ids)).decode(errors="replace")


def decoder(tokenizer: Any, source: str) -> Callable[[Sequence[int]], str]:
    """Choose a table for a byte-level tokenizer, since that is faster than `tokenizers`. Special tokens are shown."""
    parts = msgspec.json.decode(source, type=dict[str, msgspec.Raw])
    described = msgspec.json.decode(parts.get("decoder", b"null")) or {}
    if described.get("type") == "ByteLevel":
        return _ByteTable(tokenizer).decode
    return lambda ids: str(tokenizer.decode(list(ids), skip_special_tokens=False))
