"""A chain's token ids as text, and the first token at which a chain parts from another."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rolltap.core.errors import RolltapError
from rolltap.traces.conversation import Chain, chain_tree, missing_call
from rolltap.traces.samples import by_id, sample_of, shared_length, token_ids
from rolltap.traces.types import Call, Trace

AROUND = 8  # tokens on either side of a split


class Tokenizers:
    """Finds the tokenizer whose hash a call recorded, as another would decode the ids wrongly. It downloads none."""

    def __init__(self, given: Path | None) -> None:
        self._given = given / "tokenizer.json" if given and given.is_dir() else given
        if self._given and not self._given.is_file():
            raise RolltapError(f"--tokenizer: there is no file {self._given}")
        self._loaded: dict[str, Any] = {}

    def of(self, call: Call) -> Any:
        from rolltap.gateway.tokens.codec import digest
        from rolltap.gateway.tokens.tokenizer import load_tokenizer

        if call.tokenizer_hash in self._loaded:
            return self._loaded[call.tokenizer_hash]
        for path in self._candidates(call.model):
            with suppress(OSError, ValueError):
                if not path.is_file():
                    continue
                source = path.read_text(encoding="utf-8-sig")
                if digest(source) == call.tokenizer_hash:
                    self._loaded[call.tokenizer_hash] = load_tokenizer(source)
                    break
        return self._loaded.get(call.tokenizer_hash)

    def _candidates(self, model: str) -> Iterator[Path]:
        from huggingface_hub.constants import HF_HUB_CACHE

        yield from filter(None, [self._given, Path(model, "tokenizer.json")])
        with suppress(OSError, ValueError):
            yield from Path(HF_HUB_CACHE, f"models--{model.replace('/', '--')}").glob("snapshots/*/tokenizer.json")


def spelled(ids: Sequence[int], tokenizer: Any) -> list[str]:
    """Decode each id to its own text. A character that spans several ids goes with the last of them."""
    if tokenizer is None:
        return [f"{number} " for number in ids]
    from rolltap.gateway.tokens.tokenizer import stream_decoder

    decode = stream_decoder(tokenizer)
    return [decode([number]) or "" for number in ids]


def chain_tokens(trace: Trace, chain: Chain, tokenizers: Tokenizers) -> dict[str, Any]:
    """List, for each call of a chain, the tokens that its prompt added and then those that it sampled."""
    if missing := missing_call(trace):
        raise RolltapError(f"call {missing} is missing, so the prompts that build on it are not known")
    last = chain.calls[-1]
    if not last.length:
        return {"turns": []}
    sample = sample_of(chain.calls, by_id(trace))
    tokenizer = tokenizers.of(last) if last.trainable else None
    texts = spelled(sample.input_ids, tokenizer)
    turns = []
    start = 0
    for call in chain.calls:
        own = slice(start, call.length)
        turns.append(
            {
                "call_id": call.call_id,
                "start": start,
                "ids": sample.input_ids[own],
                "texts": texts[own],
                "loss_mask": sample.loss_mask[own],
                "logprobs": call.logprobs,
            }
        )
        start = call.length
    return {"turns": turns, "spelled": tokenizer is not None, "model": last.model}


def splits(trace: Trace, tokenizers: Tokenizers) -> dict[int, dict[str, Any]]:
    """Find where each chain's first call departs from the tokens of its parent chain. The keys are chain numbers."""
    if missing_call(trace):
        return {}
    chains = chain_tree(trace)
    calls = by_id(trace)
    found = {}
    for chain in chains:
        if not chain.parent:
            continue
        first = chain.calls[0]
        parent = chains[chain.parent - 1].calls[-1]
        if not (first.length and parent.length):
            continue
        ids = token_ids(first, calls)
        parent_ids = token_ids(parent, calls)
        split = shared_length(ids, parent_ids)
        window = slice(max(0, split - AROUND), split + AROUND)
        texts = spelled(ids[window], tokenizers.of(first))
        parent_texts = spelled(parent_ids[window], tokenizers.of(parent))
        shared = split - window.start
        found[chain.number] = {
            "at": split,
            "before": texts[:shared],
            "own": texts[shared:],
            "other": parent_texts[shared:],
        }
    return found
