"""Text to ids. With `tokenizers` alone, this would be the largest part of what a call costs."""

from functools import partial
from typing import Any

import fastokens
import msgspec

from rolltap.gateway.tokens.repeats import Encode, encode_with_repeats
from rolltap.gateway.tokens.tokenizer import added_tokens, without_length_limits

_BYTE_LEVEL_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_PROBE = (
    "def f(x):\n\t    return 1234567.89e-3  # It's HERE, isn'T it?\r\n\r\n  \n"
    "naïve e\u0301 ﬁ Ǆ 你好，世界。こんにちは 안녕 مرحبا हिन्दी ½ ٣٤ 👩‍💻\u00a0\u2028\x00\x7f ... ---\n/ "  # noqa: RUF001
)


def _with_split_apart(source: str) -> str:
    """Make ByteLevel's built-in regex a step of its own, which fastokens runs twice as fast."""
    parts = msgspec.json.decode(source, type=dict[str, msgspec.Raw])
    whole = msgspec.json.decode(parts.get("pre_tokenizer", b"null")) or {}
    *steps, last = whole.get("pretokenizers") or [whole]
    if last.get("type") != "ByteLevel" or not last.get("use_regex", True) or last.get("add_prefix_space"):
        return source
    steps.append({"type": "Split", "pattern": {"Regex": _BYTE_LEVEL_WORDS}, "behavior": "Isolated", "invert": False})
    sequence = {"type": "Sequence", "pretokenizers": [*steps, last | {"use_regex": False}]}
    return msgspec.json.encode({**parts, "pre_tokenizer": sequence}).decode()


def _is_bpe(source: str) -> bool:
    parts = msgspec.json.decode(source, type=dict[str, msgspec.Raw])
    return "merges" in msgspec.json.decode(parts["model"], type=dict[str, msgspec.Raw])


def encoder(tokenizer: Any, source: str) -> Encode:
    """Choose fastokens for a BPE tokenizer on which it agrees with `tokenizers`. No start or end token is added."""

    def reference(text: str) -> list[int]:
        return list(tokenizer.encode_batch([text], add_special_tokens=False)[0].ids)

    def quick(text: str) -> list[int]:
        try:
            return list(fast.encode(text, add_special_tokens=False).ids)
        except ValueError:  # its regex engine has limits
            return reference(text)

    if not _is_bpe(source):
        return reference
    try:
        fast = fastokens.Tokenizer.from_json_str(_with_split_apart(without_length_limits(source)))
    except ValueError:  # a part that it does not implement
        return partial(encode_with_repeats, encode=reference)
    added = [token.content for token in added_tokens(tokenizer).values()][:512]
    probes = [_PROBE, " ".join(added), "a".join(added), "\n".join(added), _PROBE.join(added[:4])]
    agrees = all(quick(text) == reference(text) for text in probes)
    return partial(encode_with_repeats, encode=quick if agrees else reference)
