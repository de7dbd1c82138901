"""For each architecture: the packed gradient against the unpacked one, and the sampler's gap to the trainer.

python benchmarks/training/architectures.py [MODEL ...]

The models are random and small, with a window of 16 tokens and a nonzero adapter. Each mixture routes a token to 4 of
32 experts. A MODEL is one of their types, or else a checkpoint's name. The embedded engine samples 8 replies of 64
tokens to one prompt of 48. The last column counts the tokens whose importance ratio is outside PPO's clip range.
"""

import asyncio
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from figures import row, table
from rolltap.gateway.engines.base import Generation
from rolltap.gateway.engines.embedded.engine import EmbeddedEngine
from rolltap.gateway.engines.embedded.models import load_model, supports_tree_mask
from rolltap.orchestrator.config import load_config
from rolltap.traces.types import Sample
from rolltap.trainer.advantages import TrainingSample
from rolltap.trainer.algorithms import PPO_CLIP
from rolltap.trainer.backends.trl_trainer import load_policy
from rolltap.trainer.packing.forward_backward import run_padded, run_tree
from rolltap.trainer.packing.targets import Masks, Targets, rows_of
from shapes import random_model, save_model

PROMPT = random.Random(0).choices(range(3, 512), k=48)
REPLIES = 8
REPLY_TOKENS = 64
MICRO_BATCH_TOKENS = 256

SIZES = {
    "num_hidden_layers": 4,
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.08,
    "pad_token_id": 0,
}
WINDOWS = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"] * 2}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
ROUTING = {"num_experts_per_tok": 4, "moe_intermediate_size": 64}
GEMMA4 = {"global_head_dim": 64, "num_kv_shared_layers": 2, "final_logit_softcapping": 30.0}
PER_LAYER_INPUTS = {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 16}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 1, "chunk_size": 32}
OPTIONS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 16},
    "qwen3_5_text": DELTA,
    "gemma2": WINDOWS,
    "gemma3_text": WINDOWS,
    "gemma4_text": WINDOWS | GEMMA4 | PER_LAYER_INPUTS,
    "gpt_oss": WINDOWS | {"num_local_experts": 32, "num_experts_per_tok": 4},
    "qwen3_moe": ROUTING | {"num_experts": 32, "norm_topk_prob": True},
    "qwen3_5_moe_text": DELTA | ROUTING | {"num_experts": 32, "shared_expert_intermediate_size": 64},
    "mixtral": {"num_local_experts": 32, "num_experts_per_tok": 4},
    "glm4_moe": ROUTING | {"n_routed_experts": 32},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "nemotron_h": MAMBA | {"layers_block_type": ["mamba", "mlp", "attention", "mlp"]},
}


async def sample_group(model: Any, adapter: Path) -> list[TrainingSample]:
    engine = EmbeddedEngine(model, context_window=len(PROMPT) + REPLY_TOKENS)
    await engine.load_adapter(adapter, version=1)

    async def sampled(seed: int) -> TrainingSample:
        ids = list(PROMPT)
        logprobs = [0.0] * len(PROMPT)
        async for tokens in engine.generate(Generation(PROMPT, REPLY_TOKENS, frozenset(), seed=seed)):
            ids += tokens.ids
            logprobs += tokens.logprobs
        mask = (0,) * len(PROMPT) + (1,) * REPLY_TOKENS
        return TrainingSample(Sample(str(seed), tuple(ids), mask, tuple(logprobs)), advantage=(-1.0) ** seed)

    return await asyncio.gather(*map(sampled, range(REPLIES)))


def taken_gradient(policy: Any) -> torch.Tensor:
    gradient = torch.cat([weight.grad.flatten() for weight in policy.parameters() if weight.requires_grad])
    policy.zero_grad()
    return gradient


def plain_gradient(policy: Any, samples: list[TrainingSample]) -> torch.Tensor:
    """Run each sample alone through transformers' own forward pass."""
    for weighted in samples:
        ids_T = torch.tensor(weighted.sample.input_ids)
        logits_LV = policy(ids_T[None]).logits[0, len(PROMPT) - 1 : -1].float()
        loss = torch.nn.functional.cross_entropy(logits_LV, ids_T[len(PROMPT) :], reduction="sum")
        torch.autograd.backward(weighted.advantage * loss)
    return taken_gradient(policy)


def measure(name: str, dtype: str, adapter: Path) -> list[str]:
    policy = load_policy(load_config("smoke", [f"model.name={name}", "model.device=cpu", f"model.dtype={dtype}"]))
    for weight_name, weight in policy.named_parameters():
        if "lora_B" in weight_name:
            torch.nn.init.normal_(weight, std=0.003)
    policy.save_pretrained(adapter, save_embedding_layers=False)
    samples = asyncio.run(sample_group(load_model(name, "cpu", dtype), adapter))
    log_ratios = []

    def loss(targets: Targets, logprob_L: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        log_ratios.append(logprob_L.detach() - targets.sampler_logprobs_L)
        return -(targets.advantage_L @ logprob_L)

    def no_grammars() -> Any:
        raise AssertionError("no reply has a grammar")

    is_packed = supports_tree_mask(policy.config)
    run = run_tree if is_packed else run_padded
    masks = Masks(no_grammars)
    run(policy, rows_of(samples, masks), masks, MICRO_BATCH_TOKENS, 1.0, loss)
    gradient = taken_gradient(policy)
    expected = plain_gradient(policy, samples)
    error = (gradient - expected).norm() / expected.norm()
    log_ratio_N = torch.cat(log_ratios)
    is_clipped_N = (log_ratio_N.exp() < 1 - PPO_CLIP.clip_low) | (log_ratio_N.exp() > 1 + PPO_CLIP.clip_high)
    figures = [f"{value:.1e}" for value in (error, log_ratio_N.abs().mean(), log_ratio_N.abs().max())]
    return ["yes" if is_packed else "no", *figures, f"{is_clipped_N.float().mean():.1%}"]


def main() -> None:
    table("model", "dtype", "packed", "gradient's relative error", "mean gap", "largest gap", "outside the clip")
    for name in sys.argv[1:] or OPTIONS:
        with tempfile.TemporaryDirectory() as folder:
            if name in OPTIONS:
                shape = {"model_type": name} | SIZES | OPTIONS[name]
                save_model(random_model(shape, "cpu"), Path(folder))
            for dtype in ("float32", "bfloat16"):
                row(name, dtype, *measure(folder if name in OPTIONS else name, dtype, Path(folder, "adapter")))


if __name__ == "__main__":
    main()
