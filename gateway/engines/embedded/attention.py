"""Attention over the engine's cache, in which each distinct token of every sequence has one slot.

Shapes: A is query heads, H key heads, G the query heads that share one, Q queries, K keys, B sequences, S slots.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from rolltap.gateway.engines.embedded.cpu.attention import Visibility
from rolltap.gateway.engines.embedded.scoring import Scoring

SHARED_SEQUENCES = 8  # in one block on a CPU
PADDED_KEYS = 1 << 17  # in one block on a GPU, which copies them


def avoid_cudnn_attention() -> None:
    """Turn cuDNN's attention off. PyTorch prefers it on H100 and B200, and it plans anew for each of our shapes.

    The switch is the process's, so it also holds on the threads that run the backward pass and recompute layers.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def causal_suffix(queries: int, keys: int) -> Any:
    """Return the causal bias for queries that are the last of the keys. CUDA's kernels need no mask for it."""
    bias = causal_lower_right(1, 1)  # it allocates 8 bytes of the host's memory for each pair, and never uses them
    bias.seq_len_q = queries
    bias.seq_len_kv = keys
    return bias


class Path(NamedTuple):
    """A sequence in a pass. Its queries are its last tokens, and follow those of the sequence before."""

    slots_K: NDArray[np.int64]
    rows: range  # empty if other sequences compute all its new tokens
    is_reply: bool  # it had one token to go. These come first

    def within(self, window: int | None) -> "Path":
        """Drop the keys that a sliding window hides from all its queries."""
        if window is None:
            return self
        first_query = len(self.slots_K) - len(self.rows)
        return self._replace(slots_K=self.slots_K[max(0, first_query - window + 1) :])


class Block(Protocol):
    @property
    def rows(self) -> slice | torch.Tensor:
        """Its queries, among those of the pass."""

    def attend(
        self, query_AQD: torch.Tensor, keys_SHD: torch.Tensor, values_SHD: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        """Return the output by query, then head."""


Blocks = Callable[[Sequence[Path], torch.device, torch.dtype, int | None], list[Block]]
"""Cuts a pass into blocks, for the layers that have a given sliding window, or none."""


@dataclass
class Layout:
    """Where one forward pass writes and reads the cache. The model takes it as `tree_layout=`."""

    keys_values: dict[int, torch.Tensor]  # by layer: [2, slot, head, dim]
    write_Q: torch.Tensor
    blocks: Callable[[int | None], list[Block]]  # by sliding window


def cached_attention(
    module: Any, query_1AQD: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: None, **options: Any
) -> tuple[torch.Tensor, None]:
    layout: Layout = options["tree_layout"]
    keys_SHD, values_SHD = layout.keys_values[module.layer_idx]
    keys_SHD[layout.write_Q] = key[0].transpose(0, 1)
    values_SHD[layout.write_Q] = value[0].transpose(0, 1)
    _, heads, queries, width = query_1AQD.shape
    output_QAD = query_1AQD.new_empty(queries, heads, width)
    scoring = Scoring.of(options)
    for block in layout.blocks(options.get("sliding_window")):
        output_QAD[block.rows] = block.attend(query_1AQD[0][:, block.rows], keys_SHD, values_SHD, scoring)
    return output_QAD[None], None


def _additive(hidden: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


@dataclass
class _Shared:
    """Each query is scored against the keys of a few sequences, and masked down to its own."""

    rows: slice
    read_K: torch.Tensor
    mask_QK: torch.Tensor

    def attend(
        self, query_AQD: torch.Tensor, keys_SHD: torch.Tensor, values_SHD: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        key, value = (pool.index_select(0, self.read_K).transpose(0, 1)[None] for pool in (keys_SHD, values_SHD))
        if not scoring.is_plain:
            query_HGQD = query_AQD.unflatten(0, (keys_SHD.shape[1], -1))
            return scoring.attend(query_HGQD, key[0], value[0], self.mask_QK).flatten(0, 1).transpose(0, 1)
        output = scaled_dot_product_attention(
            query_AQD[None], key, value, self.mask_QK, scale=scoring.scale, enable_gqa=True
        )
        return output[0].transpose(0, 1)


def shared_blocks(paths: Sequence[Path], device: torch.device, dtype: torch.dtype, window: int | None) -> list[Block]:
    """Blocks for a CPU, which read a shared prefix once.

    On CUDA no fused kernel takes both a mask and grouped heads, and the unfused one copies the keys for each head.
    """
    blocks: list[Block] = []
    start = 0
    for read_K, sees_QK in shared_masks(paths, window):
        mask_QK = _additive(torch.from_numpy(~sees_QK).to(device), dtype)
        blocks.append(_Shared(slice(start, start + len(mask_QK)), torch.from_numpy(read_K).to(device), mask_QK))
        start += len(mask_QK)
    return blocks


def shared_masks(paths: Sequence[Path], window: int | None) -> Iterator[Visibility]:
    """For a few sequences at a time, yield the slots that any of them reads, and which of those each query sees."""
    # Replies and prompts get blocks apart, or each prompt token would be scored against all the replies' keys.
    replies = sum(path.is_reply for path in paths)
    starts = [*range(0, replies, SHARED_SEQUENCES), *range(replies, len(paths), SHARED_SEQUENCES)]
    for first, end in pairwise([*starts, len(paths)]):
        group = [path.within(window) for path in paths[first:end]]
        read_K = np.unique(np.concatenate([path.slots_K for path in group]))
        sees = []
        for path in group:
            # A query sees the keys of its own sequence, up to its own position. All others count as later.
            length = len(path.slots_K)
            position_K = np.full(len(read_K), length)
            position_K[np.searchsorted(read_K, path.slots_K)] = np.arange(length)
            position_Q1 = np.arange(length - len(path.rows), length)[:, None]
            sees_QK = position_K <= position_Q1
            if window is not None:
                sees_QK &= position_K > position_Q1 - window
            sees.append(sees_QK)
        if any(path.rows for path in group):
            yield read_K, np.concatenate(sees)


@dataclass
class _Padded:
    """One query for each of several sequences."""

    rows: torch.Tensor
    read_BK: torch.Tensor
    mask_B11K: torch.Tensor

    def attend(
        self, query_AQD: torch.Tensor, keys_SHD: torch.Tensor, values_SHD: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        key_BHKD, value_BHKD = (
            pool.index_select(0, self.read_BK.flatten()).unflatten(0, self.read_BK.shape).transpose(1, 2)
            for pool in (keys_SHD, values_SHD)
        )
        # The query heads that share a key head serve as its queries, so the kernel sees no groups.
        query_BHGD = query_AQD.transpose(0, 1).unflatten(1, (keys_SHD.shape[1], -1)).contiguous()
        if not scoring.is_plain:
            output_BHG1D = scoring.attend(query_BHGD[:, :, :, None], key_BHKD, value_BHKD, self.mask_B11K[:, None])
            return output_BHG1D.flatten(1, 3)
        output_BHGD = scaled_dot_product_attention(
            query_BHGD, key_BHKD, value_BHKD, self.mask_B11K, scale=scoring.scale
        )
        return output_BHGD.flatten(1, 2)


@dataclass
class _Suffix:
    """The last tokens of one sequence."""

    rows: slice
    read_K: torch.Tensor
    mask_QK: torch.Tensor | None  # None: causal order is enough

    @classmethod
    def of(cls, path: Path, device: torch.device, dtype: torch.dtype, window: int | None) -> "_Suffix":
        keys = len(path.slots_K)
        mask_QK = None
        if window is not None and keys > window:
            position_K = torch.arange(keys, device=device)
            position_Q1 = position_K[-len(path.rows) :, None]
            mask_QK = _additive((position_K > position_Q1) | (position_K <= position_Q1 - window), dtype)
        return cls(slice(path.rows.start, path.rows.stop), torch.from_numpy(path.slots_K).to(device), mask_QK)

    def attend(
        self, query_AQD: torch.Tensor, keys_SHD: torch.Tensor, values_SHD: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        # Key heads serve as the batch, so that the query heads that share one need no copy of it.
        query_HGQD = query_AQD.unflatten(0, (keys_SHD.shape[1], -1))
        key_HGKD, value_HGKD = (
            pool.index_select(0, self.read_K).transpose(0, 1)[:, None].expand(-1, query_HGQD.shape[1], -1, -1)
            for pool in (keys_SHD, values_SHD)
        )
        if scoring.is_plain:
            bias = causal_suffix(query_AQD.shape[1], len(self.read_K)) if self.mask_QK is None else self.mask_QK
            output_HGQD = scaled_dot_product_attention(query_HGQD, key_HGKD, value_HGKD, bias, scale=scoring.scale)
        else:
            output_HGQD = scoring.attend(query_HGQD, key_HGKD[:, 0], value_HGKD[:, 0], self.mask_QK)
        return output_HGQD.flatten(0, 1).transpose(0, 1)


def fused_blocks(paths: Sequence[Path], device: torch.device, dtype: torch.dtype, window: int | None) -> list[Block]:
    """Blocks for a GPU, in shapes that its fused kernels take. No query is scored against another sequence's keys."""
    paths = [path.within(window) for path in paths]
    blocks: list[Block] = [_Suffix.of(path, device, dtype, window) for path in paths if len(path.rows) > 1]
    singles = sorted((path for path in paths if len(path.rows) == 1), key=lambda path: -len(path.slots_K))
    while singles:
        width = -(-len(singles[0].slots_K) // 16) * 16  # else the kernel pads a copy of the mask in each layer
        count = max(1, PADDED_KEYS // width)
        group, singles = singles[:count], singles[count:]
        # Padding repeats a slot in use. A free one may hold NaN, which no mask hides.
        read_BK = np.full((len(group), width), group[0].slots_K[0])
        for at, path in enumerate(group):
            read_BK[at, : len(path.slots_K)] = path.slots_K
        row_B, length_B = torch.tensor([(path.rows.start, len(path.slots_K)) for path in group], device=device).T
        mask_BK = _additive(torch.arange(width, device=device) >= length_B[:, None], dtype)
        blocks.append(_Padded(row_B, torch.from_numpy(read_BK).to(device), mask_BK[:, None, None]))
    return blocks
