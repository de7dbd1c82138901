"""The CPU kernels against PyTorch, at this machine's vector width and at narrower ones."""

import copy
import platform
import random
from itertools import product
from unittest.mock import Mock

import numpy as np
import peft
import pytest
import torch

from rolltap.gateway.engines.base import EngineError, Generation
from rolltap.gateway.engines.embedded import sampler
from rolltap.gateway.engines.embedded.cpu import decoder, library
from rolltap.gateway.engines.embedded.cpu.attention import Tiles, tiled_attention
from rolltap.gateway.engines.embedded.cpu.decoder import MODEL_TYPES, can_fuse
from rolltap.gateway.engines.embedded.cpu.sampler import can_draw
from rolltap.gateway.engines.embedded.engine import EmbeddedEngine
from rolltap.gateway.engines.embedded.runners import CPU, Decoding, FusedRunner, TreeRunner

SIZES = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 32, "num_attention_heads": 6, "initializer_range": 0.1}
NARROWER = ["-mno-avx512f", "-mno-avx"] if platform.machine() == "x86_64" else []

pytestmark = pytest.mark.xdist_group("cpu_kernels")


@pytest.fixture
def compiler(monkeypatch):
    def use(command):
        monkeypatch.setenv("CC", command)
        library.kernels.cache_clear()

    yield use
    library.kernels.cache_clear()


def with_random_norms_and_biases(model):
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data += torch.randn_like(weight) / 4
    return model.requires_grad_(False)


async def assert_samples_from(engine, reference):
    prompt = [5, 6, 7, 8, 9]
    pieces = [piece async for piece in engine.generate(Generation(prompt, 4, frozenset()))]
    ids = [piece.ids[0] for piece in pieces]
    logprobs = reference(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    assert [piece.logprobs[0] for piece in pieces] == pytest.approx(logprobs[range(4), ids].tolist(), abs=1e-4)


@pytest.mark.parametrize("flag", ["", *NARROWER])
def test_attention_and_its_gradient_are_pytorch_s_under_any_mask(compiler, flag):
    compiler(f"gcc {flag}")
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    for _ in range(25):
        heads, group, queries, keys = (int(rng.integers(1, most)) for most in (4, 9, 70, 300))
        width = int(rng.choice([32, 64, 96, 256]))
        sees = rng.random((queries, keys)) < rng.choice([0.01, 0.5, 1])
        sees[range(queries), rng.integers(keys, size=queries)] = True
        slots = rng.permutation(keys + 5)[:keys]
        query = (torch.randn(queries, heads * group, width) * rng.choice([1, 20])).requires_grad_()
        cache = torch.randn(2, heads, keys + 5, width, requires_grad=True)
        cut = int(rng.integers(queries))
        output = tiled_attention(query, cache, Tiles([(slots, sees[:cut]), (slots, sees[cut:])], group), scale=0.1)

        key, value = cache[:, :, slots].double()
        expected = torch.nn.functional.scaled_dot_product_attention(
            query.double().transpose(0, 1), key, value, torch.from_numpy(sees), scale=0.1, enable_gqa=True
        )
        expected = expected.transpose(0, 1).float()
        direction = torch.randn_like(output)
        ours, theirs = ((each, *torch.autograd.grad(each, (query, cache), direction)) for each in (output, expected))
        for found, right in zip(ours, theirs, strict=True):
            assert (found - right).norm() < 2e-5 * max(right.norm(), direction.norm())


@pytest.mark.parametrize("flag", ["", *NARROWER])
def test_a_draw_is_pytorch_s_and_never_a_token_that_is_ruled_out(compiler, flag):
    compiler(f"gcc {flag}")
    torch.manual_seed(0)
    logits = torch.randn(300, 1056) * 4
    logits[torch.rand_like(logits) < 0.5] = -torch.inf
    logits[:, :40] = logits[:, -40:] = -1e30
    settings = [0.1, 1.0, 2.0] * 100, [1.0] * 300, [0.0, 1.0, *torch.rand(298).tolist()]
    assert can_draw(logits)
    ids, logprobs = sampler.sample(logits, *settings)
    expected_ids, expected_logprobs = sampler._sample_with_torch(logits, *settings)
    assert ids[2:] == expected_ids[2:]
    assert logprobs[2:] == pytest.approx(expected_logprobs[2:], abs=1e-4)
    assert (logits[range(300), ids] > -100).all()
    for fault in (torch.nan, torch.inf):
        logits[7, 500] = fault
        with pytest.raises(FloatingPointError):
            sampler.sample(logits, *settings)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("model_type", "flag"), [*product(MODEL_TYPES, [""]), *product(["llama"], NARROWER)])
def test_sequences_that_branch_and_are_evicted_get_the_model_s_logits(tiny_model, compiler, model_type, flag, stored):
    compiler(f"gcc {flag}")
    biases = {"attention_bias": True, "mlp_bias": True} if model_type == "llama" else {}
    model = with_random_norms_and_biases(tiny_model(model_type, **SIZES, **biases))
    for weight in model.parameters():
        weight.copy_(weight.to(stored))
    served = copy.deepcopy(model)
    assert can_fuse(served)
    runner = FusedRunner(served, 150, cache_bytes=1 << 18, tuning=CPU._replace(pass_tokens=50))
    for pool in runner._keys_values.values():
        pool.fill_(torch.nan)
    rng = random.Random(0)
    seen, active, checked = [[]], [], 0
    while checked < 40:
        while len(active) < 12:
            prompt = rng.choice(seen)[: rng.randrange(40)] + rng.choices(range(3, 60), k=rng.choice([1, 8, 100]))
            active += [Decoding(list(prompt)) for _ in range(rng.randint(1, 3))]
        with torch.inference_mode():
            for sequence, logits in zip(*runner.step(served, active), strict=True):
                torch.testing.assert_close(logits, model(torch.tensor([sequence.ids])).logits[0, -1], atol=1e-4, rtol=0)
                checked += 1
                sequence.ids += rng.choices([3, 4], k=rng.choice([1, 1, 3]))
                seen.append(list(sequence.ids))
        active = [sequence for sequence in active if len(sequence.ids) <= 150 and rng.random() < 0.85]

    assert {panels.dtype for _, panels in runner._decoder._taken} == {stored}
    runner.reset()
    assert all(map(torch.equal, served.parameters(), model.parameters()))


async def test_every_kind_of_adapter_applies_and_a_broken_one_changes_nothing(tiny_model, tmp_path):
    model = tiny_model(**SIZES).requires_grad_(False)
    engine = EmbeddedEngine(copy.deepcopy(model), 64)
    assert isinstance(engine._runner, FusedRunner)
    await assert_samples_from(engine, model)
    kinds = [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj"], "use_dora": True},
        {"target_modules": ["v_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["up_proj"], "modules_to_save": ["norm"]},
    ]
    for version, kind in enumerate(kinds):
        tuned = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**kind))
        for weight in tuned.parameters():
            if weight.requires_grad:
                weight.data += torch.randn_like(weight) / 10
        tuned.save_pretrained(tmp_path / str(version), save_embedding_layers=False)
        await engine.load_adapter(tmp_path / str(version), version)
        await assert_samples_from(engine, tuned)
    with pytest.raises(EngineError, match="cannot load"):
        await engine.load_adapter(tmp_path, 9)
    await assert_samples_from(engine, tuned)


async def test_an_adapter_may_train_some_tokens_of_a_tied_embedding(tiny_model, tmp_path):
    model = tiny_model(**SIZES, tie_word_embeddings=True)
    engine = EmbeddedEngine(copy.deepcopy(model), 64)
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[5, 6]))
    for weight in tuned.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) / 10
    tuned.save_pretrained(tmp_path, save_embedding_layers=False)
    await engine.load_adapter(tmp_path, 1)
    await assert_samples_from(engine, tuned)


async def test_the_weights_survive_a_failure_to_pack_them(tiny_model, monkeypatch):
    model = tiny_model(**SIZES)
    engine = EmbeddedEngine(copy.deepcopy(model), 64)
    with monkeypatch.context() as patch:
        patch.setattr(decoder, "_Layer", Mock(side_effect=MemoryError))
        with pytest.raises(EngineError, match="MemoryError"):
            await assert_samples_from(engine, model)
    await assert_samples_from(engine, model)


async def test_a_whole_checkpoint_replaces_the_packed_weights(tiny_model, tmp_path):
    model = tiny_model(**SIZES)
    engine = EmbeddedEngine(copy.deepcopy(model), 64)
    await assert_samples_from(engine, model)
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) / 10
    model.save_pretrained(tmp_path)
    await engine.load_checkpoint(tmp_path, 1)
    await assert_samples_from(engine, model)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"vocab_size": 65}),
        ("llama", {"head_dim": 48}),
        ("mistral", {"sliding_window": 8}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
        ("granite", {}),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}),
    ],
)
def test_other_models_keep_their_own_layers(tiny_model, model_type, options):
    assert not can_fuse(tiny_model(model_type, **SIZES | options))


@pytest.mark.parametrize("command", ["no-such-compiler", "gcc --no-such-flag"])
async def test_with_no_compiler_the_engine_says_so_and_samples_the_same(tiny_model, compiler, capsys, command):
    compiler(command)
    model = tiny_model(**SIZES)
    engine = EmbeddedEngine(copy.deepcopy(model), 64)
    assert type(engine._runner) is TreeRunner
    assert "no-such" in capsys.readouterr().err
    await assert_samples_from(engine, model)
