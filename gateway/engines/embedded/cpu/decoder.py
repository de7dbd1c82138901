"""A Llama-shaped model's weights in the kernels' layout, and its forward pass in one call.

Sampling for a few calls is bound by reading the weights. Most are published in bfloat16, so those that have not changed
are kept in it and widened as they are read. Nothing is rounded, and the arithmetic is float32.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_bool, c_float, c_long, c_void_p
from typing import Any

import numpy as np
import torch

from rolltap.gateway.engines.embedded.cpu.attention import AttentionArguments, Tiles, can_attend
from rolltap.gateway.engines.embedded.cpu.library import ALIGNMENT, address, kernels, panel_columns

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


class _Linear(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("panels", "bias")),
        *((name, c_long) for name in ("inputs", "outputs")),
        ("is_bfloat16", c_bool),
    )


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, _Linear) for name in ("query", "key", "value", "output", "gate", "up", "down")),
        *((name, c_void_p) for name in ("attention_norm", "mlp_norm", "query_norm", "key_norm", "keys_values")),
    )


class _Decoder(ctypes.Structure):
    _fields_ = (
        ("layers", ctypes.POINTER(_Layer)),
        ("layer_count", c_long),
        ("final_norm", c_void_p),
        ("head", _Linear),
        ("epsilon", c_float),
    )


class _Pass(ctypes.Structure):
    _fields_ = (
        ("tokens", c_long),
        *((name, c_void_p) for name in ("hidden", "positions", "slots", "cos", "sin")),
        ("attention", AttentionArguments),
        *((name, c_void_p) for name in ("normed", "keys", "values", "gated", "up")),
        ("kept_count", c_long),
        *((name, c_void_p) for name in ("kept", "logits")),
    )


def can_fuse(model: Any) -> bool:
    config = model.config
    if config.model_type not in MODEL_TYPES or config.hidden_act != "silu":
        return False
    if getattr(config, "sliding_window", None) or getattr(config, "quantization_config", None):
        return False
    if any(size % ALIGNMENT for size in (config.hidden_size, config.intermediate_size, config.vocab_size)):
        return False
    attention = model.get_decoder().layers[0].self_attn
    return can_attend(model.get_input_embeddings().weight, attention.num_key_value_groups, attention.head_dim)


class FusedDecoder:
    """It takes the model's linear weights away, so that they are not in memory twice, until `give_back`."""

    def __init__(self, model: Any, caches: Sequence[torch.Tensor]) -> None:
        """Any adapter must be merged. `caches` has each layer's room for keys and values, as [2, slot, ...]."""
        library = kernels()
        assert library
        self._library = library
        self._config = model.config
        self._body = model.get_decoder()
        self._attention = self._body.layers[0].self_attn
        self._slots = caches[0].shape[1]
        self._cos_1PD, self._sin_1PD = self._body.rotary_emb(caches[0], torch.arange(self._slots)[None])
        self._taken: list[tuple[torch.Tensor, torch.Tensor]] = []  # each weight, and its panels
        head_VH = model.get_output_embeddings().weight
        self._head_panels = _packed(head_VH, panel_columns(library))  # a copy, since the embedding may share it
        try:
            layers = [self._layer(layer, cache) for layer, cache in zip(self._body.layers, caches, strict=True)]
        except BaseException:
            self.give_back()
            raise
        self._decoder = _Decoder(
            layers=(_Layer * len(layers))(*layers),
            layer_count=len(layers),
            final_norm=address(self._body.norm.weight),
            head=_linear(self._head_panels, bias=None),
            epsilon=self._config.rms_norm_eps,
        )

    @property
    def group(self) -> int:
        return int(self._attention.num_key_value_groups)

    def give_back(self) -> None:
        """Restore the model's weights. This decoder must not be used again."""
        while self._taken:
            weight, panels = self._taken[-1]
            weight.data = _unpacked(panels)
            self._taken.pop()

    def logits(
        self, token_Q: torch.Tensor, position_Q: torch.Tensor, slot_Q: torch.Tensor, tiles: Tiles, kept_R: torch.Tensor
    ) -> torch.Tensor:
        """Run the tokens, cache their keys and values in their slots, and return the logits of the kept ones."""
        config = self._config
        tokens = len(token_Q)
        width = self._attention.head_dim
        hidden_QH = self._body.embed_tokens(token_Q)
        normed_QH = torch.empty_like(hidden_QH)
        query_QAD, output_QAD = torch.empty(2, tokens, config.num_attention_heads, width)
        key_QHD, value_QHD = torch.empty(2, tokens, config.num_key_value_heads, width)
        gated_QI, up_QI = torch.empty(2, tokens, config.intermediate_size)
        logits_RV = torch.empty(len(kept_R), self._decoder.head.outputs)
        forward_pass = _Pass(
            tokens=tokens,
            hidden=address(hidden_QH),
            positions=address(position_Q),
            slots=address(slot_Q),
            cos=address(self._cos_1PD),
            sin=address(self._sin_1PD),
            attention=tiles.arguments(query_QAD, output_QAD, slots=self._slots, scale=self._attention.scaling),
            normed=address(normed_QH),
            keys=address(key_QHD),
            values=address(value_QHD),
            gated=address(gated_QI),
            up=address(up_QI),
            kept_count=len(kept_R),
            kept=address(kept_R),
            logits=address(logits_RV),
        )
        self._library.forward(ctypes.byref(self._decoder), ctypes.byref(forward_pass), torch.get_num_threads())
        return logits_RV

    def _layer(self, layer: Any, cache: torch.Tensor) -> _Layer:
        attention = layer.self_attn
        norms_heads = hasattr(attention, "q_norm")
        return _Layer(
            query=self._take(attention.q_proj),
            key=self._take(attention.k_proj),
            value=self._take(attention.v_proj),
            output=self._take(attention.o_proj),
            gate=self._take(layer.mlp.gate_proj),
            up=self._take(layer.mlp.up_proj),
            down=self._take(layer.mlp.down_proj),
            attention_norm=address(layer.input_layernorm.weight),
            mlp_norm=address(layer.post_attention_layernorm.weight),
            query_norm=address(attention.q_norm.weight) if norms_heads else None,
            key_norm=address(attention.k_norm.weight) if norms_heads else None,
            keys_values=address(cache),
        )

    def _take(self, module: Any) -> _Linear:
        weight = module.weight
        panels = _packed(weight, panel_columns(self._library))
        self._taken.append((weight, panels))
        weight.data = weight.new_full((), torch.nan).expand_as(weight)
        return _linear(panels, module.bias)


def _linear(panels: torch.Tensor, bias: torch.Tensor | None) -> _Linear:
    return _Linear(
        panels=address(panels),
        bias=address(bias),
        inputs=panels.shape[1],
        outputs=panels.numel() // panels.shape[1],
        is_bfloat16=panels.dtype == torch.bfloat16,
    )


def _packed(weight_OI: torch.Tensor, columns: int) -> torch.Tensor:
    """Lay a weight out as [panel, input, column]. In bfloat16, each column is paired with one of the other half."""
    weight_OI = weight_OI.detach()
    inputs = weight_OI.shape[1]
    bits_OI = weight_OI.numpy().view(np.uint32)
    fits_bfloat16 = not np.bitwise_or.reduce(bits_OI, axis=None) & 0xFFFF  # which is a float32's upper half
    if not fits_bfloat16:
        return weight_OI.reshape(-1, columns, inputs).transpose(1, 2).contiguous()
    # Each pair is joined in one word first, since words transpose several times faster than their halves.
    halves_P2CI = bits_OI.reshape(-1, 2, columns // 2, inputs)
    pairs_PCI = halves_P2CI[:, 0] >> 16
    pairs_PCI |= halves_P2CI[:, 1]
    pairs_PIC = torch.from_numpy(pairs_PCI.view(np.int32)).transpose(1, 2).contiguous()
    return pairs_PIC[..., None].view(torch.bfloat16)


def _unpacked(panels: torch.Tensor) -> torch.Tensor:
    by_output = panels.permute(0, 3, 2, 1) if panels.dtype == torch.bfloat16 else panels.transpose(1, 2)
    return by_output.flatten(0, -2).float().contiguous()
