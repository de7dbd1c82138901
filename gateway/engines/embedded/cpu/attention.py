"""Attention under any mask, with its gradient.

Queries are cut into tiles of a few each. A tile lists the keys that any of its queries sees, and which see each. So a
shared prefix is read once for a tile, and keys that it does not see cost nothing.

Shapes: A is query heads, H key heads, Q queries, K keys, S slots, D a head's width.
"""

import ctypes
import math
from collections.abc import Iterable
from ctypes import c_float, c_long, c_void_p
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rolltap.gateway.engines.embedded.cpu.library import ALIGNMENT, address, kernels, panel_columns

MAX_WIDTH = 256  # as in attention.h
MAX_PARTS = 8  # copies of the keys' gradient, for threads to add to

Visibility = tuple[NDArray[np.int64], NDArray[np.bool_]]
"""For some queries in a row: the slots that they may see, and [query, key] whether each does."""


class _Tiles(ctypes.Structure):
    _fields_ = (
        ("count", c_long),
        *((name, c_void_p) for name in ("first_query", "first_key", "keys", "seen_by")),
    )


class AttentionArguments(ctypes.Structure):
    _fields_ = (
        ("tiles", _Tiles),
        *((name, c_long) for name in ("key_heads", "group", "width", "slots")),
        ("scale", c_float),
        *((name, c_void_p) for name in ("queries", "output", "keys_values", "log_sums")),
    )


class _Gradients(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("output", "queries", "keys_values")),
        ("parts", c_long),
    )


def can_attend(like: torch.Tensor, group: int, width: int) -> bool:
    """Whether the kernels take heads of this width, of which `group` share a key head."""
    if not (like.is_cpu and like.dtype == torch.float32 and width % ALIGNMENT == 0 and width <= MAX_WIDTH):
        return False
    library = kernels()
    return library is not None and group <= panel_columns(library)


class Tiles:
    """A pass's mask. It serves every layer."""

    def __init__(self, blocks: Iterable[Visibility], group: int) -> None:
        library = kernels()
        assert library
        self.library = library
        self.group = group
        size = panel_columns(library) // group
        bit_Q1 = np.uint32(1) << np.arange(size, dtype=np.uint32)[:, None]
        first_query = [0]
        first_key = [0]
        keys = []
        seen_by = []
        for slots_K, sees_QK in blocks:
            for start in range(0, len(sees_QK), size):
                tile_QK = sees_QK[start : start + size]
                bits_K = (tile_QK * bit_Q1[: len(tile_QK)]).sum(0, dtype=np.uint32)
                seen = np.flatnonzero(bits_K)
                seen = seen[np.argsort(bits_K[seen], kind="stable")]  # keys that one query alone sees come together
                keys.append(slots_K[seen].astype(np.int32))
                seen_by.append(bits_K[seen])
                first_query.append(first_query[-1] + len(tile_QK))
                first_key.append(first_key[-1] + len(seen))
        self._queries = first_query[-1]
        self._arrays = (np.array(first_query), np.array(first_key), np.concatenate(keys), np.concatenate(seen_by))
        self._tiles = _Tiles(len(keys), *(array.ctypes.data for array in self._arrays))

    def arguments(
        self, query_QAD: torch.Tensor, output_QAD: torch.Tensor, slots: int, scale: float
    ) -> AttentionArguments:
        queries, heads, width = query_QAD.shape
        assert queries == self._queries
        return AttentionArguments(
            tiles=self._tiles,
            key_heads=heads // self.group,
            group=self.group,
            width=width,
            slots=slots,
            scale=scale,
            queries=address(query_QAD),
            output=address(output_QAD),
        )


def tiled_attention(
    query_QAD: torch.Tensor, keys_values_2HSD: torch.Tensor, tiles: Tiles, scale: float
) -> torch.Tensor:
    inputs = (query_QAD.contiguous(), keys_values_2HSD.contiguous(), tiles, scale)
    output_QAD: torch.Tensor = _Attend.apply(*inputs)  # type: ignore[no-untyped-call]
    return output_QAD


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query_QAD: torch.Tensor, keys_values_2HSD: torch.Tensor, tiles: Tiles, scale: float
    ) -> torch.Tensor:
        output_QAD = torch.empty_like(query_QAD)
        tensors = (query_QAD, keys_values_2HSD, output_QAD, query_QAD.new_empty(query_QAD.shape[:2]))
        tiles.library.attend(ctypes.byref(_arguments(tiles, scale, *tensors)), torch.get_num_threads())
        ctx.save_for_backward(*tensors)
        ctx.tiles = tiles
        ctx.scale = scale
        return output_QAD

    @staticmethod
    def backward(ctx: Any, output_gradient_QAD: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None, None]:
        query_QAD, keys_values_2HSD, *_ = tensors = ctx.saved_tensors
        threads = torch.get_num_threads()
        parts = min(threads // math.gcd(threads, keys_values_2HSD.shape[1]), MAX_PARTS)  # so that threads share evenly
        output_gradient_QAD = output_gradient_QAD.contiguous()
        query_gradient_QAD = torch.zeros_like(query_QAD)
        gradient_P2HSD = keys_values_2HSD.new_zeros(parts, *keys_values_2HSD.shape)
        gradients = _Gradients(
            output=address(output_gradient_QAD),
            queries=address(query_gradient_QAD),
            keys_values=address(gradient_P2HSD),
            parts=parts,
        )
        arguments = _arguments(ctx.tiles, ctx.scale, *tensors)
        ctx.tiles.library.attend_backward(ctypes.byref(arguments), ctypes.byref(gradients), threads)
        return query_gradient_QAD, gradient_P2HSD.sum(0), None, None


def _arguments(
    tiles: Tiles,
    scale: float,
    query_QAD: torch.Tensor,
    keys_values_2HSD: torch.Tensor,
    output_QAD: torch.Tensor,
    log_sums_QA: torch.Tensor,
) -> AttentionArguments:
    arguments = tiles.arguments(query_QAD, output_QAD, slots=keys_values_2HSD.shape[2], scale=scale)
    arguments.keys_values = address(keys_values_2HSD)
    arguments.log_sums = address(log_sums_QA)
    return arguments
