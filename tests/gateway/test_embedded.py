"""The embedded engine against a plain forward pass."""

import asyncio
import copy
import random
from collections import Counter
from itertools import product
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

from architectures import PACKED, UNPACKED
from hybrids import SIZES, tiny_hybrid, tiny_of_type, with_long_memory
from references import reference_logprobs
from rolltap.core.errors import RolltapError
from rolltap.gateway.engines.base import EngineError, Generation
from rolltap.gateway.engines.embedded import attention, linear, scoring
from rolltap.gateway.engines.embedded.engine import EmbeddedEngine
from rolltap.gateway.engines.embedded.hybrid import HybridRunner, StateRows
from rolltap.gateway.engines.embedded.linear import replace_linears
from rolltap.gateway.engines.embedded.models import TREE_MODEL_TYPES, load_model, supports_tree_mask
from rolltap.gateway.engines.embedded.runners import CPU, GPU, Decoding, TreeRunner, default_cache_bytes
from rolltap.gateway.engines.embedded.sampler import sample

DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}


async def generate(engine, prompt, tokens=8, **options):
    pieces = [piece async for piece in engine.generate(Generation(prompt, tokens, frozenset(), **options))]
    return [p.ids[0] for p in pieces], [p.logprobs[0] for p in pieces], {p.weight_version for p in pieces}


def assert_exact(model, prompt, ids, logprobs, temperature=1.0):
    with torch.no_grad():
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    expected = (logits / temperature).log_softmax(-1)[range(len(ids)), ids]
    assert logprobs == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize(
    ("model_type", "options"), [*((name, PACKED[name]) for name in TREE_MODEL_TYPES), *UNPACKED.items()]
)
async def test_concurrent_calls_sample_from_the_model_s_own_distribution(tiny_model, model_type, options):
    model = tiny_of_type(tiny_model, model_type, **options)
    engine = EmbeddedEngine(copy.deepcopy(model), 1024)
    assert isinstance(engine._runner, TreeRunner) == (options is PACKED.get(model_type))
    model.set_attn_implementation("eager")
    prompts = [[1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6], [1, 2, 3], [9], [1, 2, 7] * 200]
    results = await asyncio.gather(*(generate(engine, p, temperature=0.6, seed=i) for i, p in enumerate(prompts)))
    for prompt, (ids, logprobs, _) in zip(prompts, results, strict=True):
        assert_exact(model, prompt, ids, logprobs, 0.6)
    assert (await generate(engine, prompts[2], temperature=0.6, seed=2))[0] == results[2][0]


async def test_a_shared_prefix_is_computed_once_and_calls_are_batched(tiny_model):
    model, passes = tiny_model(), []
    model.register_forward_hook(lambda *_: passes.append(1))
    runner = TreeRunner(model, 1024)
    engine = EmbeddedEngine(model, 1024, runner)
    prompt = [random.Random(0).randrange(64) for _ in range(300)]
    results = await asyncio.gather(*(generate(engine, prompt, 5, seed=seed) for seed in range(16)))
    assert runner.computed_tokens <= 300 + 16 * 4 and len(passes) <= 7

    before = runner.computed_tokens
    await generate(engine, prompt + results[0][0] + [3, 4], 1)
    assert runner.computed_tokens - before == 3


async def test_a_hybrid_decodes_in_batches_and_resumes_from_cached_states(tiny_model):
    model, passes = tiny_hybrid(tiny_model), []
    served = copy.deepcopy(model)
    served.register_forward_hook(lambda *_: passes.append(1))
    runner = HybridRunner(served, 1024, 1 << 24)
    engine = EmbeddedEngine(served, 1024, runner)
    prompt = random.Random(0).choices(range(64), k=300)
    results = await asyncio.gather(*(generate(engine, prompt, 5, seed=seed) for seed in range(16)))
    assert runner.computed_tokens <= 300 + 16 * 4 and len(passes) <= 7

    async def computed(prompt):
        before = runner.computed_tokens
        ids, logprobs, _ = await generate(engine, prompt, 1)
        assert_exact(model, prompt, ids, logprobs)
        return runner.computed_tokens - before

    assert await computed(prompt + results[0][0] + [3, 4]) == 3  # the next turn
    assert await computed(prompt) == 1  # a late member of the group
    other_tasks = [prompt[:200] + [(prompt[200] + shift) % 64] * 10 for shift in (1, 2)]
    assert [await computed(task) for task in other_tasks] == [210, 10]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("model_type", "tuning"),
    [("llama", GPU), *product(["qwen3_5_text", "gemma2", "gemma4_text", "gpt_oss"], [GPU, CPU])],
)
def test_logits_are_exact_as_sequences_branch_join_leave_and_are_evicted(
    tiny_model, monkeypatch, model_type, tuning, seed
):
    monkeypatch.setattr(attention, "PADDED_KEYS", 64)
    monkeypatch.setattr(scoring, "SCORES_AT_ONCE", 200)
    model, rng = tiny_of_type(tiny_model, model_type, **PACKED[model_type]), random.Random(seed)
    served, tuning = copy.deepcopy(model), tuning._replace(pass_tokens=[7, 40][seed], windows=2)
    runner = (HybridRunner if model_type == "qwen3_5_text" else TreeRunner)(served, 40, [0, 1 << 16][seed], tuning)
    for pool in runner._keys_values.values():
        pool.fill_(torch.nan)
    seen, active, checked = [[]], [], 0
    while checked < 100:
        while len(active) < 6:
            kept = rng.choice(seen)[: rng.choice([rng.randrange(25), 25])]
            prompt = kept + rng.choices(range(3, 9), k=rng.choice([0, 1, 8]) if kept else 8)
            active += [Decoding(list(prompt)) for _ in range(rng.randint(1, 3))]
        with torch.inference_mode():
            for sequence, logits in zip(*runner.step(served, active), strict=True):
                expected = model(torch.tensor([sequence.ids])).logits[0, -1]
                torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
                checked += 1
                sequence.ids += rng.choices([3, 4], k=rng.choice([1, 1, 3]))  # several, as a grammar forces them
                seen.append(list(sequence.ids))
        active = [sequence for sequence in active if len(sequence.ids) <= 40 and rng.random() < 0.85]


def test_layers_that_reuse_keys_take_no_cache_of_their_own(tiny_model):
    model = tiny_model("gemma4_text", **PACKED["gemma4_text"])  # two layers of four have keys: 128 bytes a token each
    assert TreeRunner(model, 1024, cache_bytes=1 << 20).capacity == 4096


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("llama", {"rope_parameters": DYNAMIC_ROPE}),
        ("gemma3_text", {"rope_parameters": {"full_attention": DYNAMIC_ROPE, "sliding_attention": DYNAMIC_ROPE}}),
    ],
)
def test_a_model_whose_tokens_depend_on_later_ones_shares_no_prefix(model_type, options):
    assert supports_tree_mask(transformers.AutoConfig.for_model(model_type))
    assert not supports_tree_mask(transformers.AutoConfig.for_model(model_type, **options))


def test_the_oldest_state_is_evicted_unless_a_waiting_sequence_needs_it():
    rows = StateRows(3)
    written = {slot: rows.write(slot, in_use={10}) for slot in (10, 11, 12, 13)}
    assert [slot for slot in written if slot in rows] == [10, 12, 13]
    assert written[13] == written[11]


async def test_a_vision_language_checkpoint_is_served_as_its_text_model_with_an_adapter(tiny_model, tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    text = tiny_model("qwen3_5_text", tie_word_embeddings=True, **SIZES).config.to_dict()
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True)
    published = with_long_memory(transformers.Qwen3_5ForConditionalGeneration(config)).eval()
    published.save_pretrained(tmp_path / "model")
    prompt = [5, 6, 7, 8, 9]
    engine = EmbeddedEngine(load_model(str(tmp_path / "model"), "cpu", "float32"), 64)
    assert isinstance(engine._runner, HybridRunner)
    assert_exact(published, prompt, *(await generate(engine, prompt))[:2])

    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    tuned = peft.get_peft_model(load_model(str(tmp_path / "model"), "cpu", "float32"), lora)
    tuned.save_pretrained(tmp_path / "adapter")
    await engine.load_adapter(tmp_path / "adapter", 1)
    assert_exact(tuned, prompt, *(await generate(engine, prompt))[:2])


def test_a_checkpoint_that_lacks_weights_is_refused(tiny_model, tmp_path):
    tiny_model().model.save_pretrained(tmp_path)
    with pytest.raises(RolltapError, match="would be random: lm_head"):
        load_model(str(tmp_path), "cpu", "auto")


@pytest.mark.parametrize(("free_gb", "tokens"), [(71, 152_917), (31, 55_826), (9, 8192), (5, 8192)])
def test_on_cuda_the_cache_follows_the_free_memory(monkeypatch, free_gb, tokens):
    """Qwen3-4B's shape, on cards of 80 GB and 40 GB, and on two that are nearly full."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gb << 30, 80 << 30))
    on_cuda = SimpleNamespace(device=torch.device("cuda"), get_memory_footprint=lambda: 8 << 30)
    config = transformers.Qwen3Config(num_hidden_layers=36, num_key_value_heads=8, head_dim=128)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    assert TreeRunner(model, 8192, default_cache_bytes(on_cuda)).capacity == tokens


def test_the_cache_takes_the_size_that_is_set_or_says_that_it_does_not_fit(tiny_model, monkeypatch):
    model = tiny_model()  # 256 bytes a token
    assert EmbeddedEngine(model, 1024, cache_gb=2**-10)._runner.capacity == 4096

    def full(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "empty", full)
    with pytest.raises(RolltapError, match=r"2\.0 GiB.*Lower engine\.cache_gb"):
        EmbeddedEngine(model, 1024, cache_gb=2)


def test_the_engine_turns_cudnn_attention_off(tiny_model):
    torch.backends.cuda.enable_cudnn_sdp(True)
    EmbeddedEngine(tiny_model(), 64)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


async def test_a_model_that_cannot_share_prefixes_still_keeps_its_own_cache(tiny_model):
    model, lengths = tiny_model("lfm2", **UNPACKED["lfm2"]), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].numel()))
    await generate(EmbeddedEngine(model, 64), [1, 2, 3, 4, 5], 3)
    assert lengths == [5, 1, 1]


async def test_a_cache_too_small_for_all_calls_stays_exact(tiny_model):
    model, rng = tiny_model(), random.Random(1)
    served = copy.deepcopy(model)
    engine = EmbeddedEngine(served, 48, TreeRunner(served, 48, cache_bytes=0))
    prompts = [[rng.randrange(3) for _ in range(rng.randint(1, 20))] for _ in range(30)]
    results = await asyncio.gather(*(generate(engine, p, 48 - len(p), seed=i) for i, p in enumerate(prompts)))
    for prompt, (ids, logprobs, _) in zip(prompts, results, strict=True):
        assert_exact(model, prompt, ids, logprobs)


async def test_a_call_in_flight_keeps_its_weights_and_no_stale_cache_is_left(tiny_model, tmp_path):
    model, prompt = tiny_model(), [1, 2, 3, 4]
    engine = EmbeddedEngine(copy.deepcopy(model), 256)
    current = model
    for version in (1, 2):
        lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        tuned = peft.get_peft_model(copy.deepcopy(model), lora).eval()
        tuned.save_pretrained(tmp_path / str(version))
        in_flight = asyncio.create_task(generate(engine, prompt, 60))
        await asyncio.sleep(0)
        await engine.load_adapter(tmp_path / str(version), version)
        for weights, number, result in (
            (current, version - 1, await in_flight),
            (tuned, version, await generate(engine, prompt)),
        ):
            assert result[2] == {number}
            assert_exact(weights, prompt, *result[:2])
        current = tuned

    (tmp_path / "1" / "adapter_model.safetensors").write_bytes(b"torn")
    with pytest.raises(EngineError, match="cannot load the adapter"):
        await engine.load_adapter(tmp_path / "1", 3)
    assert_exact(current, prompt, *(await generate(engine, prompt))[:2])


async def test_the_engine_outlives_a_failed_step(tiny_model):
    engine = EmbeddedEngine(tiny_model(), 64)
    with pytest.raises(EngineError, match="embedded engine failed"):
        await generate(engine, [9999])
    assert len((await generate(engine, [1]))[0]) == 8


def test_top_p_reports_the_distribution_that_it_sampled():
    logits = torch.tensor([0.1, 0.6, 0.3]).log().repeat(1000, 1)
    ids, logprobs = sample(logits, [1.0] * 1000, [0.8] * 1000, [(i + 0.5) / 1000 for i in range(1000)])
    assert Counter(ids) == {1: 667, 2: 333}
    assert torch.tensor(logprobs).exp().unique().tolist() == pytest.approx([1 / 3, 2 / 3])


async def test_adjustments_shape_each_call_of_a_batch_and_count_in_its_log_probabilities(tiny_model):
    model = tiny_model()
    engine = EmbeddedEngine(copy.deepcopy(model), 64)
    prompt = [1, 2, 3, 3, 9]
    each = [{"top_k": 3}, {"min_p": 0.3}, {"frequency_penalty": -1.0}, {"presence_penalty": 1.5}]
    each += [{"repetition_penalty": 1.7}, {"top_k": 9999}, {}]
    each.append({"top_k": 9, "min_p": 0.05, "top_p": 0.8, "presence_penalty": 1.0, "repetition_penalty": 1.2})
    results = await asyncio.gather(*(generate(engine, prompt, 16, temperature=0.7, seed=1, **one) for one in each))
    for options, (ids, logprobs, _) in zip(each, results, strict=True):
        generation = Generation(prompt, 16, frozenset(), temperature=0.7, **options)
        assert logprobs == pytest.approx(reference_logprobs(model, generation, ids), abs=2e-4), options


def test_each_token_of_a_large_vocabulary_is_drawn_as_often_as_it_should_be():
    shares = {0: 100, 255: 50, 256: 250, 511: 1, 768: 99, 899: 500}  # at the edges of spans, and none in the third
    logits = torch.full((900,), -torch.inf)
    logits[list(shares)] = torch.tensor(list(shares.values())).log()
    ids, _ = sample(
        logits.repeat(1002, 1), [1.0] * 1002, [1.0] * 1002, [0, 1, *((i + 0.5) / 1000 for i in range(1000))]
    )
    assert (ids[:2], Counter(ids[2:])) == ([0, 899], shares)


def test_replacing_the_linear_layers_changes_neither_outputs_nor_gradients(tiny_model):
    results = []
    for patch in (replace_linears, lambda _: None):
        model = tiny_model("qwen2").requires_grad_(False)
        patch(model)
        inputs = torch.randn(2, 5, 32, requires_grad=True)
        logits = model(inputs_embeds=inputs).logits
        logits.square().mean().backward()
        results.append((logits, inputs.grad))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_bfloat16_head_gives_float32_logits_and_their_gradient(tiny_model, monkeypatch):
    monkeypatch.setattr(linear, "ROWS_AT_ONCE", 24)
    replace_linears(model := tiny_model().requires_grad_(False).bfloat16())
    hidden, weight = torch.randn(5, 32).bfloat16().requires_grad_(), model.lm_head.weight.float()
    logits, upstream = model.lm_head(hidden), torch.randn(5, 64)
    logits.backward(upstream)
    torch.testing.assert_close(logits, hidden.float() @ weight.T)
    torch.testing.assert_close(hidden.grad, (upstream @ weight).bfloat16())


def test_on_tensor_cores_the_head_takes_one_product_each_way_and_copies_no_weight(monkeypatch):
    monkeypatch.setattr(linear, "_on_tensor_cores", lambda _: True)
    products = []

    def mm(a, b, out_dtype):  # PyTorch has this form only on CUDA
        products.append((a.dtype, b.dtype, out_dtype, b.data_ptr()))
        return a.float() @ b.float()

    monkeypatch.setattr(torch, "mm", mm)
    head = linear.Float32Head(32, 64, bias=False, dtype=torch.bfloat16).requires_grad_(False)
    hidden, upstream = torch.randn(1, 5, 32).bfloat16().requires_grad_(), torch.randn(1, 5, 64).bfloat16().float()
    logits = head(hidden)
    logits.backward(upstream)
    torch.testing.assert_close(logits, hidden.float() @ head.weight.float().T)
    torch.testing.assert_close(hidden.grad, (upstream @ head.weight.float()).bfloat16())
    assert products == [(torch.bfloat16, torch.bfloat16, torch.float32, head.weight.data_ptr())] * 2


def test_a_model_asks_the_hub_for_no_kernel(tiny_model, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    assert not load_model(str(tmp_path), "cpu", "auto").train().use_kernels
