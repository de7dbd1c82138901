"""A faster forward pass of a BERT encoder for one short text, which every call with memory waits for.

The time goes on reading the weights from RAM, so they are kept at half precision. The sums are in float32.

With all-MiniLM-L6-v2 on one x86 thread, a 14-token query takes 5.6 ms of CPU time, and 14.5 ms with transformers' own
forward pass (medians of 60). That about halves a recall. Batches go through transformers, at 5.3 ms a text for 32.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import gelu, scaled_dot_product_attention

Layer = Callable[[torch.Tensor], torch.Tensor]
Forward = Callable[[Sequence[int]], list[torch.Tensor]]


def fast_forward(model: Any) -> Forward | None:
    """Build a function from token ids to every layer's hidden states, as a batch of one.

    Returns None for another architecture, or for a CPU without the kernels.
    """
    config = model.config
    plain = config.model_type == "bert" and config.hidden_act == "gelu" and not config.is_decoder
    absolute = getattr(config, "position_embedding_type", "absolute") == "absolute"
    if not (plain and absolute and torch.backends.quantized.engine in ("x86", "fbgemm")):
        return None
    layers = [_layer(layer, config.num_attention_heads) for layer in model.encoder.layer]
    embeddings = model.embeddings
    positions = (embeddings.position_embeddings.weight + embeddings.token_type_embeddings.weight[0]).detach()

    def forward(ids: Sequence[int]) -> list[torch.Tensor]:
        words = embeddings.word_embeddings(torch.tensor(ids))
        states = [embeddings.LayerNorm(words + positions[: len(ids)])]
        for layer in layers:
            states.append(layer(states[-1]))
        return [state[None] for state in states]

    return forward


def _layer(original: Any, heads: int) -> Layer:
    attention = original.attention
    qkv_projection = _linear(attention.self.query, attention.self.key, attention.self.value)
    output_projection = _linear(attention.output.dense)
    attention_norm = attention.output.LayerNorm
    up_projection = _linear(original.intermediate.dense)
    down_projection = _linear(original.output.dense)
    output_norm = original.output.LayerNorm

    def layer(x: torch.Tensor) -> torch.Tensor:
        query, key, value = qkv_projection(x).view(1, len(x), 3, heads, -1).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, key, value)[0].transpose(0, 1).flatten(1)
        x = attention_norm(x + output_projection(attended))
        output: torch.Tensor = output_norm(x + down_projection(gelu(up_projection(x))))
        return output

    return layer


def _linear(*parts: torch.nn.Linear) -> Layer:
    """Fuse linear layers that share an input into one, with float16 weights."""
    weight = torch.cat([part.weight.detach() for part in parts])
    bias = torch.cat([part.bias.detach() for part in parts])
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16
    return lambda x: multiply(x, packed)
