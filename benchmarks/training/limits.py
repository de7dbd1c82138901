"""This machine's limits as measured now, and the least work that a model's pass takes."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from rolltap.gateway.engines.embedded.linear import float32_product

SIDE = 2048


class Limits(NamedTuple):
    bytes_a_second: float
    flops: float  # in float32

    def __str__(self) -> str:
        return f"{self.bytes_a_second / 1e9:.1f} GB/s and {self.flops / 1e9:.0f} float32 GFLOP/s"


def measure_limits() -> Limits:
    """Take the best of two ways to read 1 GiB, and of PyTorch's two matrix libraries."""
    vector = torch.ones(1 << 28)
    reading = min(_best_seconds(vector.sum), _best_seconds(lambda: vector @ vector))
    left, right = torch.randn(2, SIDE, SIDE)
    multiplying = min(_best_seconds(lambda: left @ right.T), _best_seconds(lambda: float32_product(left, right)))
    return Limits(vector.nbytes / reading, 2 * SIDE**3 / multiplying)


def _best_seconds(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(10):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


class Work(NamedTuple):
    """Counts for a Llama-shaped model. Norms, activations and softmaxes count for nothing."""

    layer_weights: int
    head_weights: int
    lora_weights: int  # for each unit of rank
    pair_flops: int  # for a query and a key that it sees, in one forward pass
    cached_numbers: int  # a token's keys and values

    @classmethod
    def of(cls, shape: Mapping[str, Any]) -> "Work":
        layers, hidden, inner = shape["num_hidden_layers"], shape["hidden_size"], shape["intermediate_size"]
        width = shape.get("head_dim") or hidden // shape["num_attention_heads"]
        queries = width * shape["num_attention_heads"]
        keys = width * shape["num_key_value_heads"]
        other_sides = [queries, keys, keys, queries, inner, inner, inner]
        return cls(
            layer_weights=layers * hidden * sum(other_sides),
            head_weights=hidden * shape["vocab_size"],
            lora_weights=layers * sum(hidden + side for side in other_sides),
            pair_flops=layers * 4 * queries,
            cached_numbers=layers * 2 * keys,
        )

    def step_bytes(self, cached_tokens: float) -> float:
        """A sampling step reads each weight once, in the bfloat16 that it is published in, and a float32 cache."""
        return 2 * (self.layer_weights + self.head_weights) + 4 * self.cached_numbers * cached_tokens

    def token_flops(self, context: float) -> float:
        return 2 * (self.layer_weights + self.head_weights) + self.pair_flops * context

    def update_flops(self, tokens: int, pairs: int, trained_tokens: int, rank: int) -> float:
        """A frozen weight multiplies twice. LoRA's and attention's products take two more on the way back."""
        frozen = 4 * (self.layer_weights * tokens + self.head_weights * trained_tokens)
        return frozen + 6 * self.lora_weights * rank * tokens + 3 * self.pair_flops * pairs
