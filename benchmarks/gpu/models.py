"""The random models of the update and of sampling: built once, each with an adapter, and loaded as a run loads them."""

import shutil
import sys
from collections.abc import Mapping
from typing import Any

import peft
import torch
from card import GIB
from runner import add_row, shared_folder

from rolltap.orchestrator.config import Config, load_config
from shapes import QWEN3_4B, QWEN3_5_4B, random_model, save_model

DISK_GIB = 17

# Weights of this size give logits that spread by about 1, as at the real width, so a wrong context shows.
_TOY = {"num_hidden_layers": 4, "vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
_TOY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.125}
_TOY_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_TOY_LINEAR |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
SHAPES = {
    "cuda": {"Qwen3-4B": QWEN3_4B, "Qwen3.5-4B": QWEN3_5_4B},
    "cpu": {"Qwen3-4B": QWEN3_4B | _TOY, "Qwen3.5-4B": QWEN3_5_4B | _TOY | _TOY_LINEAR},
}


def config_for(device: str, model: str, *overrides: str) -> Config:
    """Load the config that `make train` uses on a GPU, with a random model in the place of its own."""
    folder = shared_folder() / model
    if not (folder / "adapter").is_dir():
        sys.exit(f"the random model of {model}'s shape was not built")
    own = [f"model.name={folder / 'model'}", f"model.adapter={folder / 'adapter'}", f"model.device={device}"]
    return load_config("gpu", [*own, *overrides])


def forward_flops(shape: Mapping[str, Any], tokens: int, scored: int, pairs: int) -> tuple[int, int]:
    """Count a forward pass's work in linear layers, and in attention.

    `scored` tokens need logits, and `pairs` counts each query's keys. The adapter and the recurrence of linear
    attention are left out: they are about 2% of the rest.
    """
    layers = random_model(shape, "meta").get_decoder().layers
    weights = sum(module.weight.numel() for module in layers.modules() if isinstance(module, torch.nn.Linear))
    linear = 2 * (weights * tokens + shape["vocab_size"] * shape["hidden_size"] * scored)
    attending_layers = sum(hasattr(layer, "self_attn") for layer in layers)
    return linear, 4 * shape["num_attention_heads"] * shape["head_dim"] * attending_layers * pairs


def causal_pairs(length: int) -> int:
    return length * (length + 1) // 2


def main(device: str) -> None:
    folder = shared_folder()
    if device == "cuda" and shutil.disk_usage(folder).free < DISK_GIB * GIB:
        sys.exit(f"{folder.parent} has under {DISK_GIB} GiB free for the random models. Name another with --scratch")
    rank = load_config("gpu").train.lora_rank
    for name, shape in SHAPES[device].items():
        model = random_model(shape, device)
        save_model(model, folder / name / "model")
        add_row("Models", {"shape": name, "parameters": model.num_parameters(), "LoRA rank": rank})
        lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, lora)
        for key, weight in model.named_parameters():
            if "lora_B" in key:  # a new adapter's are zero, and then nothing shows whether it is applied
                torch.nn.init.normal_(weight, std=0.02)
        model.save_pretrained(folder / name / "adapter", save_embedding_layers=False)


if __name__ == "__main__":
    main(sys.argv[1])
