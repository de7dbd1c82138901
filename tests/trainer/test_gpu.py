"""Packing, the trainer and the embedded engine on CUDA, with random models."""

import asyncio
import copy
import os
import random

import pytest
import torch

from rolltap.gateway.engines.base import Generation
from rolltap.gateway.engines.embedded.engine import EmbeddedEngine
from rolltap.gateway.engines.embedded.models import load_model
from rolltap.orchestrator.config import load_config
from rolltap.traces.types import Sample
from rolltap.trainer.advantages import Batch, TrainingSample
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer, load_policy
from trees import plain_gradient, random_tree, save_with_tokenizer, tree_gradient, with_lora

DEVICE = os.environ.get("ROLLTAP_TEST_DEVICE", "cuda")  # "cpu" tries the tests themselves
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs CUDA")

SIZES = {"hidden_size": 128, "head_dim": 64, "initializer_range": 0.05}  # heads that the fused kernels take


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("budget", [128, 4096])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_packed_gradient_is_the_unpacked_one(tiny_model, dtype, budget, checkpointing):
    """In bfloat16 the unpacked gradient is itself 8% to 18% from the exact one here, and packing must add little."""
    exact = with_lora(tiny_model(**SIZES).to(dtype)).to(DEVICE).train()
    policy, samples = copy.deepcopy(exact), random_tree(random.Random(budget), 16, 150, prompt=700)
    expected = plain_gradient(exact.float(), samples)
    rounding = (plain_gradient(policy, samples) - expected).norm()
    if checkpointing:
        policy.activation_checkpointing_enable()
    assert (tree_gradient(policy, samples, budget) - expected).norm() < 1.2 * rounding + 1e-3 * expected.norm()


@pytest.mark.parametrize(("model_type", "options"), [("llama", {}), ("lfm2", {"full_attn_idxs": [1]})])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.03)])
async def test_the_trainer_agrees_with_the_embedded_engine_before_and_after_a_step(
    tiny_model, tmp_path, model_type, options, dtype, tolerance
):
    save_with_tokenizer(tiny_model(model_type, **SIZES, **options), tmp_path)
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

    before = await group()
    update = trainer.step(before)
    policy.save_pretrained(tmp_path / "adapter")
    await engine.load_adapter(tmp_path / "adapter", 1)
    assert update.logprob_gap < tolerance < trainer.accumulate(before).logprob_gap
    assert trainer.accumulate(await group()).logprob_gap < tolerance
    await engine.close()
