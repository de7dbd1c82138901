"""Tiny random Qwen3.5 models."""

import torch

SIZES = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "initializer_range": 0.15,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}


def with_long_memory(model):
    """As initialised, most heads forget within a token, and a wrong state would hardly show."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data = torch.linspace(-7, 0, len(weight)).to(weight)
    return model


def tiny_of_type(tiny_model, model_type, **options):
    """`tiny_model`, with both kinds of layer if it is a Qwen3.5."""
    if model_type == "qwen3_5_moe_text":
        options = EXPERTS | options
    if model_type.startswith("qwen3_5"):
        return with_long_memory(tiny_model(model_type, **SIZES | options))
    return tiny_model(model_type, **options)


def tiny_hybrid(tiny_model, **options):
    return tiny_of_type(tiny_model, "qwen3_5_text", **options)
