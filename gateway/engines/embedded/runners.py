"""Run the model one step for many sequences, and return the logits of their next tokens."""

from array import array
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from transformers import AttentionInterface

from rolltap.gateway.engines.embedded.attention import (
    Blocks,
    Layout,
    Path,
    cached_attention,
    fused_blocks,
    shared_blocks,
    shared_masks,
)
from rolltap.gateway.engines.embedded.cpu.attention import Tiles
from rolltap.gateway.engines.embedded.cpu.decoder import FusedDecoder
from rolltap.gateway.engines.embedded.prefix_tree import ROOT, PrefixTree

CPU_CACHE_BYTES = 1 << 30
MAX_SLOTS = 1 << 21  # each step goes over all of them, on the host

Queries = dict[int, tuple[int, int]]
"""The tokens of one forward pass, in order: slot -> token, position."""


class Tuning(NamedTuple):
    """What suits a kind of device."""

    pass_tokens: int  # new tokens in one forward pass
    windows: int  # the most context windows that are worth caching
    blocks: Blocks
    sorts: bool  # whether `blocks` gains from having sequences that share keys side by side


CPU = Tuning(pass_tokens=512, windows=16, blocks=shared_blocks, sorts=True)
GPU = Tuning(pass_tokens=2048, windows=256, blocks=fused_blocks, sorts=False)


def default_cache_bytes(model: Any) -> int:
    """On CUDA, a third of the free memory that a second copy of the weights would leave. A trainer starts later."""
    if model.device.type != "cuda":
        return CPU_CACHE_BYTES
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(model.device)
    return max(free - int(model.get_memory_footprint()), 0) // 3


def _cache_owners(model: Any) -> dict[int, Any]:
    """Map each attention layer's index to the layer whose keys it reads. Gemma 4's last layers reuse earlier ones'."""
    owners = {}
    last_of_type = {}
    for at, layer in enumerate(model.get_decoder().layers):
        if hasattr(layer, "self_attn"):
            layer_type = getattr(layer.self_attn, "layer_type", None)
            if not getattr(layer.self_attn, "is_kv_shared_layer", False):
                last_of_type[layer_type] = layer.self_attn
            owners[at] = last_of_type[layer_type]
    return owners


class Decoding:
    """A sequence being sampled. Its runner keeps its place in `slots` or `cache`."""

    def __init__(self, prompt_ids: list[int]) -> None:
        self.ids = prompt_ids
        self.prompt_tokens = len(prompt_ids)
        self.slots = array("q")  # each step hands all of them to NumPy, which is slow to read a list
        self.cache: Any = None
        self.cached = 0  # how many tokens `cache` holds

    @property
    def pending(self) -> int:
        return len(self.ids) - len(self.slots)


class Runner(Protocol):
    def step(self, model: Any, sequences: list[Decoding]) -> tuple[list[Decoding], torch.Tensor]:
        """Advance some of the sequences. Returns those now ready, and logits for each."""

    def reset(self) -> None:
        """Forget all that is cached, so that the model may change. No sequence may be under way."""


class TreeRunner:
    """All sequences form one row under a tree mask: no padding, and each distinct prefix is computed once."""

    def __init__(
        self, model: Any, context_window: int, cache_bytes: int = CPU_CACHE_BYTES, tuning: Tuning | None = None
    ) -> None:
        """The cache holds one context window at least, whatever `cache_bytes` says."""
        AttentionInterface.register("rolltap_tree", cached_attention)
        model.set_attn_implementation("rolltap_tree")
        self._device = model.device
        self._dtype = model.dtype
        self._tuning = tuning or (CPU if model.device.type == "cpu" else GPU)
        owners = _cache_owners(model)
        query_heads = model.config.num_attention_heads
        shapes = {owner: (query_heads // owner.num_key_value_groups, owner.head_dim) for owner in owners.values()}
        token_bytes = sum(2 * heads * dim * model.dtype.itemsize for heads, dim in shapes.values())
        capacity = min(cache_bytes // max(token_bytes, 1), self._tuning.windows * context_window, MAX_SLOTS)
        self.capacity = max(capacity, context_window)
        pools = {
            owner: torch.empty(2, self.capacity, heads, dim, dtype=model.dtype, device=model.device)
            for owner, (heads, dim) in shapes.items()
        }
        self._keys_values = {at: pools[owner] for at, owner in owners.items()}
        self._tree = PrefixTree(self.capacity)
        self.computed_tokens = 0

    def reset(self) -> None:
        self._tree.clear()

    def step(self, model: Any, sequences: list[Decoding]) -> tuple[list[Decoding], torch.Tensor]:
        sequences = self._fit(sequences)
        # Prompts fill what room the replies under way leave.
        batch = sorted(sequences, key=lambda s: (s.pending > 1, s.ids if self._tuning.sorts else []))
        self._tree.make_room(min(sum(s.pending for s in batch), self._tuning.pass_tokens))

        queries: Queries = {}
        paths: list[Path] = []
        for sequence in batch:
            first_row = len(queries)
            if first_row == self._tuning.pass_tokens:
                break
            is_reply = sequence.pending == 1
            if self._extend(sequence, queries):
                paths.append(Path(np.array(sequence.slots), range(first_row, len(queries)), is_reply))
                self._tree.touch(sequence.slots)
        self.computed_tokens += len(queries)

        ready = [s for s in batch if not s.pending]
        row_of = {slot: row for row, slot in enumerate(queries)}
        rows, of_sequence = np.unique(np.array([row_of[s.slots[-1]] for s in ready], np.int64), return_inverse=True)
        logits_RV = self._forward(model, queries, paths, torch.from_numpy(rows), sequences)
        if np.array_equal(of_sequence, np.arange(len(rows))):  # the usual case, which needs no copy
            return ready, logits_RV
        return ready, logits_RV[torch.from_numpy(of_sequence)]

    def _forward(
        self, model: Any, queries: Queries, paths: list[Path], kept_R: torch.Tensor, sequences: list[Decoding]
    ) -> torch.Tensor:
        """Run a planned pass, and return the logits of the queries to keep."""
        tokens, positions = torch.tensor(list(queries.values()), device=self._device).T
        blocks = cache(partial(self._tuning.blocks, paths, self._device, self._dtype))
        logits_1RV: torch.Tensor = model(
            input_ids=tokens[None],
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=kept_R.to(self._device),
            tree_layout=Layout(self._keys_values, torch.tensor(list(queries), device=self._device), blocks),
            **self._model_options(sequences),
        ).logits
        return logits_1RV[0]

    def _fit(self, sequences: list[Decoding]) -> list[Decoding]:
        """Choose the oldest sequences that fit the cache together. The others wait, and look their prefix up again."""
        started = [s for s in sequences if s.slots]
        while True:
            held = self._tree.hold([s.slots for s in started])
            needed = held + sum(s.pending for s in started)
            if needed <= self._tree.capacity:
                break
            del started.pop().slots[:]
        for sequence in sequences:
            if not sequence.slots:
                needed += sequence.pending
                if needed > self._tree.capacity:
                    break
                started.append(sequence)
        return started

    def _extend(self, sequence: Decoding, queries: Queries) -> bool:
        """Add as many of the sequence's tokens to the pass as fit. Returns whether it takes part."""
        parent = sequence.slots[-1] if sequence.slots else ROOT
        for position in range(len(sequence.slots), len(sequence.ids)):
            if len(queries) == self._tuning.pass_tokens:
                break
            token = sequence.ids[position]
            slot = self._tree.child(parent, token)
            if slot is None or position == len(sequence.ids) - 1:  # the last token runs even if cached, for logits
                slot = self._tree.add(parent, token) if slot is None else slot
                queries.setdefault(slot, (token, position))
            sequence.slots.append(slot)
            parent = slot
        return True

    def _model_options(self, sequences: list[Decoding]) -> dict[str, Any]:
        """Return what else the model needs for the pass that was just planned."""
        return {}


class FusedRunner(TreeRunner):
    """Runs each pass in one call of the CPU kernels. It holds the weights from `take_weights` until `reset`."""

    _decoder: FusedDecoder | None = None

    def reset(self) -> None:
        super().reset()
        if self._decoder:
            self._decoder.give_back()
            self._decoder = None

    def take_weights(self, model: Any) -> FusedDecoder:
        if not self._decoder:
            with torch.inference_mode(False), torch.no_grad():  # the weights that it gives back must be ordinary ones
                self._decoder = FusedDecoder(model, list(self._keys_values.values()))
        return self._decoder

    def _forward(
        self, model: Any, queries: Queries, paths: list[Path], kept_R: torch.Tensor, sequences: list[Decoding]
    ) -> torch.Tensor:
        decoder = self.take_weights(model)
        token_Q, position_Q = torch.tensor(list(zip(*queries.values(), strict=True)))
        tiles = Tiles(shared_masks(paths, window=None), decoder.group)
        return decoder.logits(token_Q, position_Q, torch.tensor(list(queries)), tiles, kept_R)


class PlainRunner:
    """One sequence at a time on the model's own cache, for models on which a tree mask would be wrong."""

    def reset(self) -> None:
        """Each cache belongs to its sequence."""

    def step(self, model: Any, sequences: list[Decoding]) -> tuple[list[Decoding], torch.Tensor]:
        logits = []
        for sequence in sequences:
            while sequence.cached < len(sequence.ids):
                # Not every cache takes several tokens once it has begun, so forced ones go in singly.
                new = [sequence.ids[sequence.cached]] if sequence.cached else sequence.ids
                output = model(
                    input_ids=torch.tensor([new], device=model.device),
                    cache=sequence.cache,
                    use_cache=True,
                    logits_to_keep=1,
                )
                sequence.cache = output.get("cache")
                sequence.cached += len(new)
            logits.append(output.logits[0, -1])
        return sequences, torch.stack(logits)
