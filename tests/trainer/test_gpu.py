"""Packing, the trainer and the embedded engine on CUDA, with random models.

`make gpu-check` runs this file too, on machines that have neither pytest's plugins nor what conftest.py imports.
"""

import asyncio
import copy
import os
import random

import pytest
import torch
import transformers

from rolltap.gateway.engines.base import Generation
from rolltap.gateway.engines.embedded.attention import avoid_cudnn_attention
from rolltap.gateway.engines.embedded.engine import EmbeddedEngine
from rolltap.gateway.engines.embedded.models import load_model
from rolltap.orchestrator.config import load_config
from rolltap.traces.types import Sample
from rolltap.trainer.advantages import Batch, TrainingSample
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer, load_policy
from trees import plain_gradient, random_tree, save_with_tokenizer, tree_gradient, with_lora

DEVICE = os.environ.get("ROLLTAP_TEST_DEVICE", "cuda")  # "cpu" tries the tests themselves
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs CUDA")

SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}  # heads that the fused kernels take
SIZES |= {"initializer_range": 0.05, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# On CUDA, the defaults: Qwen3.5-4B's. Triton compiles for each number of heads, and `make gpu-check` has those ready.
LINEAR_HEADS = {} if DEVICE == "cuda" else {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
OPTIONS = {
    "llama": {},
    "lfm2": {"full_attn_idxs": [1]},
    "qwen3_5_text": {"full_attention_interval": 2, **LINEAR_HEADS},
}


def small_model(model_type):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **OPTIONS[model_type])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("budget", [128, 4096])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_packed_gradient_is_the_unpacked_one(dtype, budget, checkpointing):
    """In bfloat16 the unpacked gradient is itself 8% to 18% from the exact one here, and packing must add little."""
    avoid_cudnn_attention()  # as the trainer does
    exact = with_lora(small_model("llama").to(dtype)).to(DEVICE).train()
    policy, samples = copy.deepcopy(exact), random_tree(random.Random(budget), 16, 150, prompt=700)
    expected = plain_gradient(exact.float(), samples)
    rounding = (plain_gradient(policy, samples) - expected).norm()
    if checkpointing:
        policy.activation_checkpointing_enable()
    assert (tree_gradient(policy, samples, budget) - expected).norm() < 1.2 * rounding + 1e-3 * expected.norm()


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_hybrids_packed_gradient_is_the_unpacked_one(checkpointing):
    """The reference runs on the CPU, since on CUDA transformers takes fla's kernels, which round float32 to TF32."""
    reference = with_lora(small_model("qwen3_5_text")).train()
    policy, samples = copy.deepcopy(reference).to(DEVICE), random_tree(random.Random(0), 4, 60, prompt=100)
    expected = plain_gradient(reference, samples)
    if checkpointing:
        policy.activation_checkpointing_enable()
    assert (tree_gradient(policy, samples, 64).cpu() - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("model_type", OPTIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.03)])
def test_the_trainer_agrees_with_the_embedded_engine_before_and_after_a_step(tmp_path, model_type, dtype, tolerance):
    save_with_tokenizer(small_model(model_type), tmp_path)
    settings = [f"model.name={tmp_path}", f"model.device={DEVICE}", f"model.dtype={dtype}", "rollout.temperature=1"]
    config = load_config(
        "smoke", [*settings, "train.steps=1", "train.learning_rate=0.02", "train.micro_batch_tokens=64"]
    )
    engine, policy = EmbeddedEngine(load_model(str(tmp_path), DEVICE, dtype), 1024), load_policy(config)
    trainer, prompt = EpisodeTrainer(config, policy, tmp_path), random.Random(0).choices(range(3, 64), k=200)

    async def sampled(seed):
        pieces = [piece async for piece in engine.generate(Generation(prompt, 12, frozenset(), seed=seed))]
        ids, logprobs = [piece.ids[0] for piece in pieces], [piece.logprobs[0] for piece in pieces]
        return TrainingSample(
            Sample("e", (*prompt, *ids), (0,) * 200 + (1,) * 12, (*[0.0] * 200, *logprobs)), seed - 3.5
        )

    async def group():
        return Batch(await asyncio.gather(*map(sampled, range(8))), [], 96, 1, 0)

    async def compare():
        before = await group()
        update = trainer.step(before)
        policy.save_pretrained(tmp_path / "adapter")
        await engine.load_adapter(tmp_path / "adapter", 1)
        assert update.logprob_gap < tolerance < trainer.accumulate(before).logprob_gap
        assert trainer.accumulate(await group()).logprob_gap < tolerance
        await engine.close()

    asyncio.run(compare())
