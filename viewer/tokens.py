"""A chain's token ids as text, and the first token at which a chain parts from another."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rolltap.core.errors import RolltapError
from rolltap.traces.conversation import Chain, chain_tree, missing_call
from rolltap.traces.phases import Phase
from rolltap.traces.samples import by_id, shared_length, token_ids
from rolltap.traces.types import Call, Trace

AROUND = 8  # tokens on either side of a split


class Tokenizers:
    """Only one whose hash the call recorded is used, since another would spell the ids wrongly. None is fetched."""

    def __init__(self, given: Path | None) -> None:
        self._given = given / "tokenizer.json" if given and given.is_dir() else given
        if self._given and not self._given.is_file():
            raise RolltapError(f"--tokenizer: there is no file {self._given}")
        self._loaded: dict[str, Any] = {}

    def of(self, call: Call) -> Any:
        from rolltap.gateway.tokens.codec import digest
        from rolltap.gateway.tokens.tokenizer import load_tokenizer

        for path in () if call.tokenizer_hash in self._loaded else self._candidates(call.model):
            with suppress(OSError, ValueError):
                if path.is_file() and digest(source := path.read_text(encoding="utf-8-sig")) == call.tokenizer_hash:
                    self._loaded[call.tokenizer_hash] = load_tokenizer(source)
                    break
        return self._loaded.get(call.tokenizer_hash)

    def _candidates(self, model: str) -> Iterator[Path]:
        from huggingface_hub.constants import HF_HUB_CACHE

        yield from filter(None, [self._given, Path(model, "tokenizer.json")])
        with suppress(OSError, ValueError):
            yield from Path(HF_HUB_CACHE, f"models--{model.replace('/', '--')}").glob("snapshots/*/tokenizer.json")


def spelled(ids: Sequence[int], tokenizer: Any) -> list[str]:
    """One text for each id. A character that spans several goes with the last of them."""
    if tokenizer is None:
        return [f"{number} " for number in ids]
    from rolltap.gateway.tokens.tokenizer import stream_decoder

    decode = stream_decoder(tokenizer)
    return [decode([number]) or "" for number in ids]


def chain_tokens(trace: Trace, chain: Chain, tokenizers: Tokenizers) -> dict[str, Any]:
    """For each call: the tokens that its prompt added, and then those that it sampled."""
    if missing := missing_call(trace):
        raise RolltapError(f"call {missing} is missing, so the prompts that build on it are not known")
    last = chain.calls[-1]
    ids, tokenizer = token_ids(last, by_id(trace)), tokenizers.of(last) if last.trainable else None
    texts, turns, start = spelled(ids, tokenizer), [], 0
    for call in chain.calls if ids else ():
        own = slice(start, start := call.length)
        turns.append(
            {
                "call_id": call.call_id,
                "start": own.start,
                "ids": ids[own],
                "texts": texts[own],
                "logprobs": call.logprobs,
            }
        )
    carries_loss = chain.is_work and not Phase.of(trace.episode).is_evaluation
    return {"turns": turns, "loss": carries_loss, "spelled": tokenizer is not None, "model": last.model}


def splits(trace: Trace, tokenizers: Tokenizers) -> dict[int, dict[str, Any]]:
    """By chain: where its first prompt and reply leave the tokens of its parent chain."""
    chains, calls, found = chain_tree(trace), by_id(trace), {}
    for chain in () if missing_call(trace) else chains:
        first, other = chain.calls[0], chains[chain.parent - 1].calls[-1] if chain.parent else None
        if other and first.length and other.length:
            own, theirs = token_ids(first, calls), token_ids(other, calls)
            at = shared_length(own, theirs)
            start = max(0, at - AROUND)
            ours = spelled(own[start : at + AROUND], tokenizers.of(first))
            after = spelled(theirs[start : at + AROUND], tokenizers.of(other))[at - start :]
            found[chain.number] = {"at": at, "before": ours[: at - start], "own": ours[at - start :], "other": after}
    return found
