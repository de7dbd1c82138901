"""Which layers a new adapter changes: every linear one that the engine can serve an adapter for.

A mixture's routers and experts stay frozen. PEFT adapts fused experts by building all their weights anew in each
forward pass, which doubles their memory and, in bfloat16, rounds a small adapter away.
"""

from typing import Any

import torch

# SGLang refuses a whole adapter that names any other. Among those are Qwen3.5's in_proj_qkv, in_proj_z, in_proj_a and
# in_proj_b, which vLLM and the embedded engine take. The names are transformers', and the list is for SGLang 1.0.1.
SGLANG_LAYERS = frozenset(
    {"q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj"}
    | {"gate_proj", "up_proj", "gate_up_proj", "down_proj"}
    | {"in_proj", "out_proj"}  # Mamba and linear attention
    | {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"}  # latent attention
)
# In a mixture, PEFT takes these names to mean the router and the fused experts, even where a dense layer has them too.
EXPERT_LAYERS = frozenset({"gate", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"})


def lora_targets(model: Any, engine_kind: str) -> str | list[str]:
    """Return PEFT's `target_modules` for a new adapter on a model that has none."""
    is_plain = not _is_mixture(model) and not _has_mamba(model)
    return "all-linear" if is_plain and engine_kind != "sglang" else servable_layers(model, engine_kind)


def servable_layers(model: Any, engine_kind: str) -> list[str]:
    """Name the linear layers that this engine takes, but for the output layer. An adapter may already wrap them."""
    output = model.get_output_embeddings()
    names = {
        name.removesuffix(".base_layer").rpartition(".")[2]
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not output and ".lora_" not in name
        if "router" not in name.split(".")
    }
    if _is_mixture(model):
        names -= EXPERT_LAYERS
    if _has_mamba(model):
        names -= {"out_proj", "dt_proj"}  # Mamba's kernel reads their weights, and would pass an adapter by
    return sorted(names & SGLANG_LAYERS if engine_kind == "sglang" else names)


def _is_mixture(model: Any) -> bool:
    return any(".experts." in name and weight.ndim == 3 for name, weight in model.named_parameters())


def _has_mamba(model: Any) -> bool:
    return any(hasattr(module, "conv1d") and hasattr(module, "in_proj") for module in model.modules())
