"""Load a model the same way for sampling and for training."""

from typing import Any

import torch
import transformers

from rolltap.core.errors import RolltapError
from rolltap.gateway.engines.embedded.linear import replace_linears

# Plain causal attention and a plain linear head, so that sequences can share a prefix under a tree mask. Qwen3.5 also
# has the layers of `delta_net`. Each is tested against the unshared computation.
TREE_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_5_text", "qwen3_5_moe_text", "smollm3")


def supports_tree_mask(config: Any) -> bool:
    rope = getattr(config, "rope_parameters", None) or {}
    return (
        config.model_type in TREE_MODEL_TYPES
        and not getattr(config, "sliding_window", None)
        and rope.get("rope_type") not in ("dynamic", "longrope")  # these depend on the longest sequence present
    )


def load_model(name: str, device: str, dtype: str) -> Any:
    """`auto` is CUDA in bfloat16 where there is a GPU, and the CPU in float32 elsewhere."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if dtype == "auto":
        dtype = "bfloat16" if device != "cpu" and torch.cuda.is_bf16_supported() else "float32"
    transformers.logging.disable_progress_bar()
    # On CUDA it would fetch kernels from the hub: that fails offline, and may give training other ones than sampling.
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=getattr(torch, dtype), use_kernels=False, output_loading_info=True
    )
    model, report = loaded
    missing = sorted(report["missing_keys"])
    if missing:
        raise RolltapError(
            f"{name} lacks weights that its config.json calls for, so they would be random: {', '.join(missing[:3])}. "
            "Name a whole language model. If only lm_head is missing, set tie_word_embeddings, in text_config too."
        )
    replace_linears(model.to(device))
    return model.requires_grad_(False).eval()
