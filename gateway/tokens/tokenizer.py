"""Load a tokenizer.json with `tokenizers`, before or after its version 1.0.

transformers needs an earlier version, while an install without it gets the newest. The two share no way to load a
tokenizer that encodes, to list its added tokens or to decode a stream. This file holds the differences.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer
from tokenizers.decoders import DecodeStream

_COMPILES = hasattr(Tokenizer, "compile")  # since 1.0


def without_length_limits(source: str) -> str:
    """Turn off truncation and padding in the text of a tokenizer.json. Either would change a prompt."""
    parts = msgspec.json.decode(source, type=dict[str, msgspec.Raw])
    return msgspec.json.encode({**parts, "truncation": None, "padding": None}).decode()


def load_tokenizer(source: str) -> Any:
    """Build a tokenizer that encodes and decodes, and never truncates or pads, from the text of a tokenizer.json."""
    tokenizer: Any = Tokenizer.from_str(without_length_limits(source))
    return tokenizer.compile() if _COMPILES else tokenizer


def added_tokens(tokenizer: Any) -> dict[int, AddedToken]:
    return dict(tokenizer.added_tokens if _COMPILES else tokenizer.get_added_tokens_decoder())


def stream_decoder(tokenizer: Any) -> Callable[[Sequence[int]], str | None]:
    """Make a function from the next ids to their text. It gives None while a character is incomplete."""
    step: Callable[[Any], str | None]
    if _COMPILES:
        step = tokenizer.decode_stream(skip_special_tokens=False).step
    else:
        step = partial(DecodeStream(skip_special_tokens=False).step, tokenizer)
    return step
