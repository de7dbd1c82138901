"""The tokens that a grammar allows next. The sampler and the trainer both ask here, so they use one distribution."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer

from rolltap.core.errors import RolltapError
from rolltap.gateway.tokens.codec import Codec

MASKED = -1e30  # a forbidden token's logit. Finite, so that it adds 0 to an entropy and not NaN


class GrammarError(RolltapError):
    """A grammar does not compile, or a token does not fit it."""


class Matcher:
    """One reply's place in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def mask(self) -> bytes:
        """A bit for each token, set if it may come next."""
        mask = self._matcher.compute_bitmask()
        self._check()
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(self._matcher.get_error().partition("\n")[0][:300])


class Grammars:
    """Compiles grammars for one model. `logits` is the width of its output, which may exceed its tokenizer's."""

    def __init__(self, codec: Codec, logits: int) -> None:
        self._codec = codec
        self._size = max(logits, codec.vocabulary)
        self._compiled = lru_cache(maxsize=64)(self._compile)

    def matcher(self, grammar: str) -> Matcher:
        return Matcher(self._compiled(grammar).deep_copy())

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return LLTokenizer(self._codec.tokenizer.to_str(), n_vocab=self._size, eos_token=self._codec.end_id)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0)
        Matcher(matcher).mask()  # raises if it did not compile
        return matcher


def only_token(mask: bytes) -> int | None:
    """The token that the mask forces, if it allows just one."""
    bits = int.from_bytes(mask, "little")
    return bits.bit_length() - 1 if bits.bit_count() == 1 else None


def masked(logits_BV: torch.Tensor, masks: Sequence[bytes | None]) -> torch.Tensor:
    """The logits, with each row's forbidden tokens ruled out. A row with no mask stays as it is."""
    if not any(masks):
        return logits_BV
    forbidden_BV = np.zeros(logits_BV.shape, bool)
    for row, mask in enumerate(masks):
        if mask:
            allowed_V = np.unpackbits(np.frombuffer(mask, np.uint8), count=logits_BV.shape[1], bitorder="little")
            forbidden_BV[row] = allowed_V == 0
    return logits_BV.masked_fill(torch.from_numpy(forbidden_BV).to(logits_BV.device), MASKED)
