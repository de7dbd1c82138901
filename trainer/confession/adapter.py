"""The head as a second LoRA adapter over the frozen policy, and the two as one adapter for serving."""

from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file

from rolltap.traces.errors import RolltapError

HEAD = "confession"


def add_head(policy: Any, rank: int) -> None:
    """From here on both adapters compute, and only the head's weights take a gradient."""
    own = policy.peft_config[policy.active_adapter]
    if own.peft_type != "LORA" or own.use_dora or own.modules_to_save or own.bias != "none":
        raise RolltapError("a confession head needs a plain LoRA policy: no DoRA, biases or whole modules")
    active = [policy.active_adapter, HEAD]
    targets = sorted(_linear_names(policy))
    lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, task_type="CAUSAL_LM")
    policy.add_adapter(HEAD, lora)
    policy.base_model.set_adapter(active)
    for name, weight in policy.named_parameters():
        weight.requires_grad_(f".{HEAD}." in name)


def _linear_names(policy: Any) -> set[str]:
    """What "all-linear" meant before the policy's adapter wrapped them."""
    output = policy.get_output_embeddings()
    return {
        name.removesuffix(".base_layer").rpartition(".")[2]
        for name, module in policy.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not output and ".lora_" not in name
    }


def save_combined(model: Any, folder: Path) -> None:
    """An engine takes one adapter a call. Two updates B·A add up exactly when their ranks are laid side by side."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}
    rank = max(sum(layer.r.values()) for layer in layers.values())
    tensors = {}
    for name, layer in layers.items():
        down_RI = torch.cat([layer.lora_A[key].weight for key in layer.r])
        up_OR = torch.cat([layer.lora_B[key].weight * layer.scaling[key] for key in layer.r], dim=1)
        spare = rank - len(down_RI)
        tensors[f"{name}.lora_A.weight"] = torch.nn.functional.pad(down_RI, (0, 0, 0, spare)).detach().cpu()
        tensors[f"{name}.lora_B.weight"] = torch.nn.functional.pad(up_OR, (0, spare)).detach().cpu()
    targets = sorted({name.rpartition(".")[2] for name in layers})
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, task_type="CAUSAL_LM")
    config.base_model_name_or_path = model.name_or_path
    config.save_pretrained(str(folder))
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
