"""LoRA as the trainer computes it, beside PEFT's own."""

import copy
import platform
import random

import pytest
import torch
from peft.tuners import lora

from rolltap.gateway.engines.embedded.linear import replace_linears
from rolltap.trainer.backends import fast_lora
from rolltap.trainer.confession.adapter import with_head
from trees import plain_gradient, random_tree, tree_gradient, with_lora


@pytest.fixture(autouse=True)
def as_on_cuda(monkeypatch):
    monkeypatch.setattr(fast_lora, "FAST_LORA_DEVICES", ("cpu",))


@pytest.mark.parametrize("head", [False, True])
def test_the_gradient_is_as_near_to_the_exact_one_as_pefts(tiny_model, head):
    policy = with_lora(tiny_model().to(torch.bfloat16))
    if head:
        policy, _ = with_head(policy, rank=2, layers=1)
    samples = random_tree(random.Random(0), 6, 20)
    exact = plain_gradient(copy.deepcopy(policy).float(), samples)
    policy.train().activation_checkpointing_enable()
    pefts = tree_gradient(policy, samples, budget=32)

    fast_lora.use_fast_lora(policy)
    ours = tree_gradient(policy, samples, budget=32)
    assert ours.dtype == torch.float32
    assert not torch.equal(ours, pefts)
    assert (ours - exact).norm() < 1.3 * (pefts - exact).norm() < 0.3 * exact.norm()


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}])
def test_other_kinds_of_lora_are_left_to_peft(options):
    config = lora.LoraConfig(r=2, init_lora_weights=False, **options)
    layer = lora.Linear(torch.nn.Linear(8, 8), "default", config, r=2)
    x = torch.randn(1, 3, 8)
    expected = layer(x)
    layer.__class__ = fast_lora.FastLora
    assert torch.equal(layer(x), expected)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("head", [False, True])
def test_on_a_cpu_in_float32_the_gradient_is_pefts(tiny_model, monkeypatch, head, checkpointing):
    """Its heads are wide enough for the attention kernels too."""
    monkeypatch.setattr(fast_lora, "CPU_LORA_WIDTH", 0)
    model = tiny_model("qwen2", head_dim=32, initializer_range=0.1)
    replace_linears(model)
    policy = with_lora(model)
    if head:
        policy, _ = with_head(policy, rank=2, layers=1)
    samples = random_tree(random.Random(0), 8, 60)
    exact = plain_gradient(copy.deepcopy(policy), samples)
    if checkpointing:
        policy.train().activation_checkpointing_enable()

    fast_lora.use_fast_lora(policy)
    if not any(isinstance(module, fast_lora.CpuLora) for module in policy.modules()):
        assert platform.machine() != "x86_64"
    assert (tree_gradient(policy, samples, budget=64) - exact).norm() < 1e-5 * exact.norm()
