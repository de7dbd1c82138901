"""Run the model one step for many sequences, and return the logits of their next tokens."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
from transformers import AttentionInterface

from rolltap.gateway.engines.embedded.prefix_tree import ROOT, PrefixTree

PASS_TOKENS = 512  # new tokens in one forward pass
# Each query is scored against the keys of a block of sequences, and masked down to its own. A GPU prefers few blocks.
CPU_BLOCK = 8
GPU_BLOCK = 24
CACHE_BYTES = 1 << 30  # or one context window, if that is more


@dataclass(eq=False)
class Decoding:
    """A sequence being sampled. Its runner keeps its place in `slots` or `cache`."""

    ids: list[int]
    slots: list[int] = field(default_factory=list)
    cache: Any = None
    cached: int = 0  # how many tokens `cache` holds

    @property
    def pending(self) -> int:
        return len(self.ids) - len(self.slots)


class Runner(Protocol):
    def step(self, model: Any, sequences: list[Decoding]) -> tuple[list[Decoding], torch.Tensor]:
        """Advance some of the sequences. Returns those now ready, and logits for each."""

    def reset(self) -> None:
        """Forget all that is cached. No sequence may be under way."""


@dataclass
class _Block:
    """The queries of a few sequences, and the slots that they attend to."""

    queries: slice
    read: torch.Tensor  # [key]
    mask: torch.Tensor  # [query, key], additive


@dataclass
class _Layout:
    """Where one forward pass writes and reads the cache."""

    keys_values: torch.Tensor  # [layer, 2, slot, head, dim]
    write: torch.Tensor  # [query]
    blocks: list[_Block]


def _tree_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: None, **options: Any
) -> tuple[torch.Tensor, None]:
    layout: _Layout = options["tree_layout"]
    keys, values = layout.keys_values[module.layer_idx]
    keys[layout.write] = key[0].transpose(0, 1)
    values[layout.write] = value[0].transpose(0, 1)
    outputs = [
        torch.nn.functional.scaled_dot_product_attention(
            query[:, :, block.queries],
            keys.index_select(0, block.read).transpose(0, 1)[None],
            values.index_select(0, block.read).transpose(0, 1)[None],
            attn_mask=block.mask,
            scale=options["scaling"],
            enable_gqa=True,
        ).transpose(1, 2)
        for block in layout.blocks
    ]
    return torch.cat(outputs, dim=1), None


class TreeRunner:
    """All sequences form one row under a tree mask: no padding, and each distinct prefix is computed once."""

    def __init__(self, model: Any, context_window: int, cache_bytes: int = CACHE_BYTES) -> None:
        AttentionInterface.register("rolltap_tree", _tree_attention)
        model.set_attn_implementation("rolltap_tree")
        config = model.config
        dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        layers = config.num_hidden_layers
        heads = config.num_key_value_heads
        token_bytes = layers * 2 * heads * dim * model.dtype.itemsize
        capacity = max(context_window, cache_bytes // token_bytes)
        capacity = min(capacity, 16 * context_window)
        self._keys_values = torch.empty(layers, 2, capacity, heads, dim, dtype=model.dtype, device=model.device)
        self._tree = PrefixTree(capacity)
        self.computed_tokens = 0

    def reset(self) -> None:
        self._tree.clear()

    def step(self, model: Any, sequences: list[Decoding]) -> tuple[list[Decoding], torch.Tensor]:
        sequences = self._fit(sequences)
        # Prompts fill what room the replies under way leave. Sorting puts sequences that share keys in one block.
        batch = sorted(sequences, key=lambda s: (s.pending > 1, s.ids))
        replies = sum(s.pending == 1 for s in batch)
        self._tree.make_room(min(sum(s.pending for s in batch), PASS_TOKENS))

        queries: dict[int, tuple[int, int, int]] = {}  # slot -> token, position, index of a sequence that holds it
        advanced: list[Decoding] = []
        for sequence in batch:
            if len(queries) == PASS_TOKENS:
                break
            self._extend(sequence, len(advanced), queries)
            advanced.append(sequence)
        self.computed_tokens += len(queries)

        ready = [s for s in advanced if not s.pending]
        row_of = {slot: row for row, slot in enumerate(queries)}
        device = self._keys_values.device
        rows = torch.tensor([row_of[s.slots[-1]] for s in ready], dtype=torch.long, device=device)
        rows, of_sequence = rows.unique(return_inverse=True)
        tokens, positions, owners = torch.tensor(list(queries.values())).T
        layout = self._layout(advanced, min(replies, len(advanced)), list(queries), positions, owners)
        logits = model(
            input_ids=tokens[None].to(device),
            position_ids=positions[None].to(device),
            use_cache=False,
            logits_to_keep=rows,
            tree_layout=layout,
        ).logits
        return ready, logits[0, of_sequence]

    def _fit(self, sequences: list[Decoding]) -> list[Decoding]:
        """Choose the oldest sequences that fit the cache together. The others wait, and look their prefix up again."""
        started = [s for s in sequences if s.slots]
        while True:
            held = self._tree.hold([s.slots for s in started])
            needed = held + sum(s.pending for s in started)
            if needed <= self._tree.capacity:
                break
            started.pop().slots = []
        for sequence in sequences:
            if not sequence.slots:
                needed += sequence.pending
                if needed > self._tree.capacity:
                    break
                started.append(sequence)
        return started

    def _extend(self, sequence: Decoding, index: int, queries: dict[int, tuple[int, int, int]]) -> None:
        parent = sequence.slots[-1] if sequence.slots else ROOT
        for position in range(len(sequence.slots), len(sequence.ids)):
            if len(queries) == PASS_TOKENS:
                return
            token = sequence.ids[position]
            slot = self._tree.child(parent, token)
            if slot is None or position == len(sequence.ids) - 1:  # the last token runs even if cached, for logits
                slot = self._tree.add(parent, token) if slot is None else slot
                queries.setdefault(slot, (token, position, index))
            sequence.slots.append(slot)
            parent = slot

    def _layout(
        self, sequences: list[Decoding], replies: int, write: list[int], positions: torch.Tensor, owners: torch.Tensor
    ) -> _Layout:
        pool = self._keys_values
        blocks = []
        # Replies and prompts get blocks apart, or each prompt token would be scored against all the replies' keys.
        size = CPU_BLOCK if pool.is_cpu else GPU_BLOCK
        starts = [*range(0, replies, size), *range(replies, len(sequences), size)]
        for first, end in pairwise([*starts, len(sequences)]):
            paths = [np.array(s.slots) for s in sequences[first:end]]
            read = np.unique(np.concatenate(paths))
            self._tree.touch(read)
            first_row, end_row = torch.searchsorted(owners.contiguous(), torch.tensor([first, end])).tolist()
            rows = slice(first_row, end_row)
            # A query sees the keys of its own sequence, up to its own position. All others count as later.
            position_in = np.full((len(paths), len(read)), np.iinfo(np.int32).max, dtype=np.int32)  # [sequence, key]
            for index, path in enumerate(paths):
                position_in[index, np.searchsorted(read, path)] = np.arange(len(path))
            key_positions = torch.from_numpy(position_in)[owners[rows] - first]  # [query, key]
            hidden = (key_positions > positions[rows, None]).to(pool.device)
            mask = torch.zeros(hidden.shape, dtype=pool.dtype, device=pool.device).masked_fill_(hidden, -torch.inf)
            if len(mask):
                blocks.append(_Block(rows, torch.from_numpy(read).to(pool.device), mask))
        return _Layout(pool, torch.tensor(write, device=pool.device), blocks)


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
