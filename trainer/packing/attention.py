"""Attention over a pass of a prefix tree: each block of tokens meets only its own ancestors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from rolltap.trainer.packing.prefix_tree import Segment

NAME = "rolltap_training"  # the registry is global, and the embedded engine has an entry too
BLOCK_ROWS = 256  # short segments share one masked call, up to this many tokens
DENSE_BIAS_DEVICES = ("cpu",)  # where PyTorch has no kernel for `causal_lower_right`, and would build it in each layer


class _Block(NamedTuple):
    rows: int
    keys_K: torch.Tensor | None  # among the held keys and then the pass's own. None: all of them
    bias_QK: torch.Tensor | None  # None: the block is one path, so its keys are in causal order


class TreeAttention:
    """For one pass. `context` has, for each held pass, its keys and values by layer and how many of them lead here."""

    def __init__(
        self, segments: Sequence[Segment], context: Sequence[tuple[dict[int, torch.Tensor], int]], model: Any
    ) -> None:
        self._states: dict[int, torch.Tensor] | None = {}
        self._context = context
        self._blocks = list(_blocks(segments, sum(count for _, count in context), model.device, model.dtype))

    def take_states(self) -> dict[int, torch.Tensor]:
        """The pass's own keys and values, by layer. A checkpointed graph refers to this object, so it keeps none."""
        states, self._states = self._states, None
        return states or {}

    def __call__(self, layer: int, query_AND: torch.Tensor, own_2HND: torch.Tensor, scale: float) -> torch.Tensor:
        if self._states is not None:
            self._states[layer] = own_2HND
        held = [states[layer][:, :, :count].to(own_2HND.dtype) for states, count in self._context]
        all_2HSD = torch.cat([*held, own_2HND], dim=2) if held else own_2HND
        # Key heads serve as the batch, so that the query heads that share one need no copy of it.
        queries = query_AND.unflatten(0, (own_2HND.shape[1], -1)).split([block.rows for block in self._blocks], dim=2)
        outputs = []
        for block, query_HGQD in zip(self._blocks, queries, strict=True):
            seen_2HKD = all_2HSD if block.keys_K is None else all_2HSD.index_select(2, block.keys_K)
            key_HGKD, value_HGKD = (part[:, None].expand(-1, query_HGQD.shape[1], -1, -1) for part in seen_2HKD)
            outputs.append(_attend(query_HGQD, key_HGKD, value_HGKD, block.bias_QK, scale).permute(2, 0, 1, 3))
        return torch.cat(outputs).flatten(1, 2)


def _attend(
    query_HGQD: torch.Tensor, key_HGKD: torch.Tensor, value_HGKD: torch.Tensor, bias_QK: Any, scale: float
) -> torch.Tensor:
    queries, keys = query_HGQD.shape[2], key_HGKD.shape[2]
    if bias_QK is not None or queries == keys:
        return scaled_dot_product_attention(
            query_HGQD, key_HGKD, value_HGKD, bias_QK, is_causal=bias_QK is None, scale=scale
        )
    if query_HGQD.device.type not in DENSE_BIAS_DEVICES:
        bias_QK = causal_lower_right(queries, keys)
        return scaled_dot_product_attention(query_HGQD, key_HGKD, value_HGKD, bias_QK, scale=scale)
    # With the queries reversed, query i sees key j if i + j < keys. So the bias is a view of one vector.
    line = torch.nn.functional.pad(query_HGQD.new_zeros(keys), (0, queries - 1), value=-torch.inf)
    bias_QK = line.as_strided((queries, keys), (1, 1))
    return scaled_dot_product_attention(query_HGQD.flip(2), key_HGKD, value_HGKD, bias_QK, scale=scale).flip(2)


def _blocks(segments: Sequence[Segment], held: int, device: torch.device, dtype: torch.dtype) -> Iterator[_Block]:
    offsets = [0, *accumulate(segment.tokens for segment in segments)]
    until, reach = offsets[1:], list[int]()  # where each segment's subtree ends, and how many held tokens it sees
    path: list[int] = []
    cuts, one_path = [0], True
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

    until_N, reach_N = torch.tensor([until, reach]).repeat_interleave(torch.tensor(offsets).diff(), dim=1)
    for start, stop in pairwise([*cuts, offsets[-1]]):
        held_P, own_O = torch.arange(int(reach_N[start:stop].max())), (until_N[:stop] > start).nonzero()[:, 0]
        keys_K, bias_QK = torch.cat([held_P, held + own_O]), None
        if until_N[start:stop].min() < stop:
            query_Q1 = torch.arange(start, stop)[:, None]
            seen_QK = torch.cat([held_P < reach_N[query_Q1], (own_O <= query_Q1) & (query_Q1 < until_N[own_O])], dim=1)
            bias_QK = torch.where(seen_QK.to(device), 0.0, -torch.inf).to(dtype)
        yield _Block(stop - start, None if len(keys_K) == held + offsets[-1] else keys_K.to(device), bias_QK)


def _forward(
    module: Any,
    query_1AND: torch.Tensor,
    key_1HND: torch.Tensor,
    value_1HND: torch.Tensor,
    mask: None,
    *,
    tree: TreeAttention,
    scaling: float,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    return tree(module.layer_idx, query_1AND[0], torch.cat([key_1HND, value_1HND]), scaling)[None], None


@contextmanager
def tree_attention(model: Any) -> Iterator[None]:
    """The decoder takes `tree=TreeAttention(...)`. Run backward inside too: checkpointing calls the layers again."""
    transformers.AttentionInterface.register(NAME, _forward)
    before, model.config._attn_implementation = model.config._attn_implementation, NAME
    try:
        yield
    finally:
        model.config._attn_implementation = before
