"""Load a model the same way for sampling and for training."""

from typing import Any

import torch
import transformers
from transformers.utils.quantization_config import Mxfp4Config

from rolltap.core.errors import RolltapError
from rolltap.gateway.engines.embedded.linear import replace_linears

# Their layers tell transformers' attention interface all that they do, so sequences can share a prefix under a tree
# mask. Qwen3.5 also has the layers of `delta_net`. Each is tested against the unshared computation.
DELTA_MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text")
TREE_MODEL_TYPES = (
    *("llama", "smollm3", "phi3", "olmo2", "olmo3", "cohere2", "gpt_oss", "glm4", "glm4_moe"),
    *("mistral", "ministral", "ministral3", "mixtral"),
    *("qwen2", "qwen3", "qwen3_moe", *DELTA_MODEL_TYPES),
    *("gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text"),
    *("granite", "granitemoe", "granitemoehybrid"),
)
# transformers loads these with their image and audio encoders, even as causal language models.
MULTIMODAL_TYPES = ("gemma3", "gemma4", "gemma4_unified", "mistral3")


def supports_tree_mask(config: Any) -> bool:
    if config.model_type not in TREE_MODEL_TYPES:
        return False
    layer_types = set(getattr(config, "layer_types", None) or ())
    if config.model_type in DELTA_MODEL_TYPES:
        layer_types.discard("linear_attention")  # in Granite, that name means Mamba
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [rope, *(rope.get(layer_type) or {} for layer_type in layer_types)]
    depends_on_longest_sequence = any(each.get("rope_type") in ("dynamic", "longrope") for each in ropes)
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    has_only_attention = layer_types <= {"full_attention", "sliding_attention"}
    return has_only_attention and not depends_on_longest_sequence and not is_bidirectional


def choose_dtype(name: str, device: str) -> torch.dtype:
    if name == "auto":
        name = "bfloat16" if device != "cpu" and torch.cuda.is_bf16_supported() else "float32"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def load_model(name: str, device: str, dtype: str) -> Any:
    """`auto` is CUDA in bfloat16 where there is a GPU, and the CPU in float32 elsewhere."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    model = load_text_model(name, choose_dtype(dtype, device))
    replace_linears(model.to(device))
    return model.requires_grad_(False).eval()


def load_text_model(name: str, dtype: torch.dtype) -> Any:
    """Load a checkpoint's language model on the CPU. An adapter's weights are named after this model's layers."""
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name)
    is_multimodal = config.model_type in MULTIMODAL_TYPES
    auto: Any = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    options = {}
    quantization = getattr(config, "quantization_config", None) or {}
    if quantization.get("quant_method") == "mxfp4":  # as gpt-oss is published. Its kernels have no backward pass
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    # On CUDA it would fetch kernels from the hub: that fails offline, and may give training other ones than sampling.
    model, report = auto.from_pretrained(name, dtype=dtype, use_kernels=False, output_loading_info=True, **options)
    missing = sorted(report["missing_keys"])
    if missing:
        raise RolltapError(
            f"{name} lacks weights that its config.json calls for, so they would be random: {', '.join(missing[:3])}. "
            "Name a whole language model. If only lm_head is missing, set tie_word_embeddings, in text_config too."
        )
    return _text_model_of(model) if is_multimodal else model


def _text_model_of(multimodal: Any) -> Any:
    config = multimodal.config.get_text_config()
    config.name_or_path = multimodal.name_or_path
    with torch.device("meta"):
        model: Any = transformers.AutoModelForCausalLM.from_config(config)
    model.model = multimodal.get_decoder()
    model.lm_head = multimodal.get_output_embeddings()
    model.generation_config = multimodal.generation_config
    return model
