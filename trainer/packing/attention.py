"""Attention over a pass of a prefix tree: each block of tokens meets only its own ancestors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

from rolltap.gateway.engines.embedded.attention import causal_suffix
from rolltap.gateway.engines.embedded.cpu.attention import Tiles, Visibility, can_attend, tiled_attention
from rolltap.gateway.engines.embedded.scoring import Scoring
from rolltap.trainer.packing.prefix_tree import Segment

NAME = "rolltap_training"  # the registry is global, and the embedded engine has an entry too
BLOCK_ROWS = 256  # short segments share one masked call, up to this many tokens
DENSE_BIAS_DEVICES = ("cpu",)  # where PyTorch has no kernel for `causal_suffix`, and would build it in each layer


class _Block(NamedTuple):
    rows: int
    keys_K: torch.Tensor | None  # among the held keys and then the pass's own. None: all of them
    bias_QK: torch.Tensor | None  # None: the block is one path, so its keys are in causal order


class TreeAttention:
    """The attention of one pass.

    `context` has, for each held pass, its keys and values by layer and how many of them lead here.
    """

    def __init__(
        self, segments: Sequence[Segment], context: Sequence[tuple[dict[int, torch.Tensor], int]], model: Any
    ) -> None:
        self._states: dict[int, torch.Tensor] | None = {}
        self._context = context
        held_tokens = sum(count for _, count in context)
        self._blocks = cache(partial(_blocks, segments, held_tokens, model.device, model.dtype))  # by sliding window
        self._tiles = cache(partial(_tiles, self._blocks, held_tokens + sum(segment.tokens for segment in segments)))

    def take_states(self) -> dict[int, torch.Tensor]:
        """Hand over the pass's keys and values, by layer. A checkpointed graph holds this object, so it keeps none."""
        states, self._states = self._states, None
        return states or {}

    def __call__(
        self, layer: int, query_AND: torch.Tensor, own_2HND: torch.Tensor, scoring: Scoring, window: int | None
    ) -> torch.Tensor:
        if self._states is not None:
            self._states[layer] = own_2HND
        held = [states[layer][:, :, :count] for states, count in self._context]
        all_2HSD = torch.cat([*held, own_2HND], dim=2) if held else own_2HND
        group = len(query_AND) // own_2HND.shape[1]
        if scoring.is_plain and can_attend(query_AND, group, width=query_AND.shape[2]):
            return tiled_attention(query_AND.transpose(0, 1), all_2HSD, self._tiles(window, group), scoring.scale)
        # Key heads serve as the batch, so that the query heads that share one need no copy of it.
        query_HGND = query_AND.unflatten(0, (own_2HND.shape[1], -1))
        blocks = self._blocks(window)
        queries = query_HGND.split([block.rows for block in blocks], dim=2)
        outputs = []
        for block, query_HGQD in zip(blocks, queries, strict=True):
            key_HKD, value_HKD = all_2HSD if block.keys_K is None else all_2HSD.index_select(2, block.keys_K)
            output_HGQD = _attend(query_HGQD, key_HKD, value_HKD, block.bias_QK, scoring)
            outputs.append(output_HGQD.permute(2, 0, 1, 3))
        return torch.cat(outputs).flatten(1, 2)


def _tiles(blocks: Callable[[int | None], list[_Block]], keys: int, window: int | None, group: int) -> Tiles:
    def visibility(block: _Block) -> Visibility:
        keys_K = np.arange(keys) if block.keys_K is None else block.keys_K.numpy()
        if block.bias_QK is None:
            return keys_K, np.tri(block.rows, len(keys_K), len(keys_K) - block.rows, dtype=bool)
        return keys_K, (block.bias_QK == 0).numpy()

    return Tiles(map(visibility, blocks(window)), group)


def _attend(
    query_HGQD: torch.Tensor, key_HKD: torch.Tensor, value_HKD: torch.Tensor, bias_QK: Any, scoring: Scoring
) -> torch.Tensor:
    if not scoring.is_plain:
        return scoring.attend(query_HGQD, key_HKD, value_HKD, bias_QK)
    scale = scoring.scale
    key_HGKD, value_HGKD = (part[:, None].expand(-1, query_HGQD.shape[1], -1, -1) for part in (key_HKD, value_HKD))
    queries, keys = query_HGQD.shape[2], key_HGKD.shape[2]
    if bias_QK is not None or queries == keys:
        return scaled_dot_product_attention(
            query_HGQD, key_HGKD, value_HGKD, bias_QK, is_causal=bias_QK is None, scale=scale
        )
    if query_HGQD.device.type not in DENSE_BIAS_DEVICES:
        bias_QK = causal_suffix(queries, keys)
        return scaled_dot_product_attention(query_HGQD, key_HGKD, value_HGKD, bias_QK, scale=scale)
    # With the queries reversed, query i sees key j if i + j < keys. So the bias is a view of one vector.
    line = torch.nn.functional.pad(query_HGQD.new_zeros(keys), (0, queries - 1), value=-torch.inf)
    bias_QK = line.as_strided((queries, keys), (1, 1))
    return scaled_dot_product_attention(query_HGQD.flip(2), key_HGKD, value_HGKD, bias_QK, scale=scale).flip(2)


def _blocks(
    segments: Sequence[Segment], held: int, device: torch.device, dtype: torch.dtype, window: int | None
) -> list[_Block]:
    """Cut a pass into blocks of queries, and find the keys that each block sees."""
    offsets = [0, *accumulate(segment.tokens for segment in segments)]
    until = offsets[1:]  # where each segment's subtree ends
    reach: list[int] = []  # how many held tokens each segment sees
    path: list[int] = []  # the present segment's ancestors
    cuts = [0]  # where each block starts
    one_path = True  # no segment of the present block has branched
    for at, segment in enumerate(segments):
        while path and not segments[path[-1]].leads_to(segment):
            path.pop()
        one_path = one_path and (at == 0 or path[-1:] == [at - 1])
        if not one_path and offsets[at + 1] - cuts[-1] > BLOCK_ROWS:
            cuts.append(offsets[at])
            one_path = True
        path.append(at)
        reach.append(segments[path[0]].start)
        for ancestor in path:
            until[ancestor] = offsets[at + 1]

    lengths = torch.tensor(offsets).diff()
    until_N, reach_N = torch.tensor([until, reach]).repeat_interleave(lengths, dim=1)
    position_N = torch.cat([torch.arange(segment.start, segment.end) for segment in segments])
    longest = max(segment.end for segment in segments)
    window = window or longest
    slides = window < longest
    if slides:  # so that a block's bias and keys grow with the window, and not with the path
        rows = max(window, BLOCK_ROWS)
        cuts = [cut for start, stop in pairwise([*cuts, offsets[-1]]) for cut in range(start, stop, rows)]

    blocks = []
    for start, stop in pairwise([*cuts, offsets[-1]]):
        oldest = max(0, int(position_N[start:stop].min()) - window + 1)  # the first position that the block sees
        held_P = torch.arange(int(reach_N[start:stop].max()))[oldest:]  # a held token's index is its position
        own_O = ((until_N[:stop] > start) & (position_N[:stop] >= oldest)).nonzero()[:, 0]
        keys_K = torch.cat([held_P, held + own_O])
        bias_QK = None
        if slides or until_N[start:stop].min() < stop:  # or a subtree ends inside the block: causal order is not enough
            query_Q1 = torch.arange(start, stop, device=device)[:, None]
            sees_held_QP = held_P.to(device) < reach_N[start:stop, None].to(device)
            sees_own_QO = (own_O.to(device) <= query_Q1) & (query_Q1 < until_N[own_O].to(device))
            sees_QK = torch.cat([sees_held_QP, sees_own_QO], dim=1)
            if slides:
                position_K = torch.cat([held_P, position_N[own_O]]).to(device)
                sees_QK &= position_K > position_N[start:stop, None].to(device) - window
            bias_QK = torch.where(sees_QK, 0.0, -torch.inf).to(dtype)
        sees_all = len(keys_K) == held + offsets[-1]
        blocks.append(_Block(rows=stop - start, keys_K=None if sees_all else keys_K.to(device), bias_QK=bias_QK))
    return blocks


def _forward(
    module: Any,
    query_1AND: torch.Tensor,
    key_1HND: torch.Tensor,
    value_1HND: torch.Tensor,
    mask: None,
    *,
    tree: TreeAttention,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    own_2HND = torch.cat([key_1HND, value_1HND])
    return tree(module.layer_idx, query_1AND[0], own_2HND, Scoring.of(options), sliding_window)[None], None


@contextmanager
def tree_attention(model: Any) -> Iterator[None]:
    """Make the decoder take `tree=TreeAttention(...)`. Run backward inside too: checkpointing reruns the layers."""
    transformers.AttentionInterface.register(NAME, _forward)
    before = model.config._attn_implementation
    model.config._attn_implementation = NAME
    try:
        yield
    finally:
        model.config._attn_implementation = before
