"""The head as a second LoRA adapter over the frozen policy, and the two as one adapter for serving."""

from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file

from rolltap.core.errors import RolltapError
from rolltap.trainer.lora_targets import servable_layers

HEAD = "confession"
HEAD_FILE = "head.safetensors"

Factors = dict[str, tuple[torch.Tensor, torch.Tensor]]
"""For each layer that an adapter changes: A, and B with its scale."""


def require_plain(policy: Any) -> None:
    own = policy.peft_config[policy.active_adapter]
    if own.peft_type != "LORA" or own.use_dora or own.modules_to_save or own.target_parameters or own.bias != "none":
        raise RolltapError(
            "a confession head needs a plain LoRA policy: no DoRA, biases, whole modules or routed experts"
        )


def with_head(policy: Any, rank: int, layers: int | None, engine_kind: str = "embedded") -> tuple[Any, Factors]:
    """Add a head to the last `layers` layers, and freeze the rest. Returns that model, and the policy's factors."""
    own = policy.active_adapter
    depth = policy.config.num_hidden_layers
    factors = _factors(policy, own)
    lora = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=servable_layers(policy, engine_kind),
        layers_to_transform=list(range(max(0, depth - layers), depth)) if layers else None,
        task_type="CAUSAL_LM",
    )
    if policy.dtype == torch.float32:  # faster, but fewer bits would round a small adapter away
        return peft.get_peft_model(policy.merge_and_unload(), lora, HEAD), factors
    policy.add_adapter(HEAD, lora)
    policy.base_model.set_adapter([own, HEAD])
    for name, weight in policy.named_parameters():
        weight.requires_grad_(f".{HEAD}." in name)
    return policy, factors


def _factors(model: Any, adapter: str) -> Factors:
    layers: dict[str, Any] = {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}
    factors = {}
    for name, layer in layers.items():
        if adapter in layer.r:
            down_RI = layer.lora_A[adapter].weight.detach()
            up_OR = layer.lora_B[adapter].weight.detach() * layer.scaling[adapter]
            factors[name] = down_RI, up_OR
    return factors


def save_combined(model: Any, policy: Factors, folder: Path) -> None:
    """Save the policy and the head as one adapter, since an engine takes one for each call.

    Two updates B·A add up exactly when their ranks are laid side by side.
    """
    head = _factors(model, HEAD)
    layers = {name: [own[name] for own in (policy, head) if name in own] for name in policy | head}
    rank = max(sum(len(down_RI) for down_RI, _ in pairs) for pairs in layers.values())
    tensors = {}
    for name, pairs in layers.items():
        down_RI = torch.cat([down for down, _ in pairs])
        up_OR = torch.cat([up for _, up in pairs], dim=1)
        spare = rank - len(down_RI)
        tensors[f"{name}.lora_A.weight"] = torch.nn.functional.pad(down_RI, (0, 0, 0, spare)).cpu()
        tensors[f"{name}.lora_B.weight"] = torch.nn.functional.pad(up_OR, (0, spare)).cpu()
    targets = sorted({name.rpartition(".")[2] for name in layers})
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, task_type="CAUSAL_LM")
    config.base_model_name_or_path = model.name_or_path
    config.save_pretrained(str(folder))
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def save_head(model: Any, folder: Path) -> None:
    """Save the head's own weights, to resume from. The combined adapter cannot be taken apart."""
    own = {name: weight.detach().cpu() for name, weight in model.named_parameters() if weight.requires_grad}
    save_file(own, folder / HEAD_FILE)


def load_head(model: Any, folder: Path) -> None:
    for name, weight in load_file(folder / HEAD_FILE).items():
        model.get_parameter(name).detach().copy_(weight)
