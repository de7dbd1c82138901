"""One short text through a BERT encoder, which every recall waits for.

Its time goes on reading the weights from RAM, so they are kept at half precision. The sums are in float32.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import gelu, scaled_dot_product_attention

Layer = Callable[[torch.Tensor], torch.Tensor]
Quick = Callable[[Sequence[int]], list[torch.Tensor]]


def quick(model: Any) -> Quick | None:
    """It gives every layer's states, as a batch of one. None for another architecture, or a CPU without the kernels."""
    config = model.config
    plain = config.model_type == "bert" and config.hidden_act == "gelu" and not config.is_decoder
    absolute = getattr(config, "position_embedding_type", "absolute") == "absolute"
    if not (plain and absolute and torch.backends.quantized.engine in ("x86", "fbgemm")):
        return None
    layers, tables = [_layer(own, config.num_attention_heads) for own in model.encoder.layer], model.embeddings
    places = (tables.position_embeddings.weight + tables.token_type_embeddings.weight[0]).detach()

    def states(ids: Sequence[int]) -> list[torch.Tensor]:
        found = [tables.LayerNorm(tables.word_embeddings(torch.tensor(ids)) + places[: len(ids)])]
        for layer in layers:
            found.append(layer(found[-1]))
        return [own[None] for own in found]

    return states


def _layer(own: Any, heads: int) -> Layer:
    attention, first_norm, second_norm = own.attention.self, own.attention.output.LayerNorm, own.output.LayerNorm
    project, mix = _linear(attention.query, attention.key, attention.value), _linear(own.attention.output.dense)
    widen, narrow = _linear(own.intermediate.dense), _linear(own.output.dense)

    def layer(x: torch.Tensor) -> torch.Tensor:
        query, key, value = project(x).view(1, len(x), 3, heads, -1).permute(2, 0, 3, 1, 4)
        x = first_norm(x + mix(scaled_dot_product_attention(query, key, value)[0].transpose(0, 1).flatten(1)))
        output: torch.Tensor = second_norm(x + narrow(gelu(widen(x))))
        return output

    return layer


def _linear(*parts: torch.nn.Linear) -> Layer:
    weight, bias = (torch.cat([getattr(part, name).detach() for part in parts]) for name in ("weight", "bias"))
    packed, multiply = torch.ops.quantized.linear_prepack_fp16(weight, bias), torch.ops.quantized.linear_dynamic_fp16
    return lambda x: multiply(x, packed)
