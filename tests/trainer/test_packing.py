"""The prefix tree's passes, and their gradient against each sample's own forward pass."""

import random
from itertools import product

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from architectures import PACKED, UNPACKED
from hybrids import tiny_hybrid, tiny_of_type
from rolltap.gateway.engines.embedded import scoring
from rolltap.gateway.engines.embedded.attention import causal_suffix
from rolltap.gateway.engines.embedded.models import TREE_MODEL_TYPES
from rolltap.trainer.packing import attention, forward_backward
from rolltap.trainer.packing.prefix_tree import PrefixTree, padded_batches
from trees import plain_gradient, prefixes, random_tree, tree_gradient, with_lora

SEQUENCES = st.lists(st.lists(st.integers(0, 2), max_size=9), max_size=12)


@given(SEQUENCES, st.integers(2, 20))
def test_each_distinct_token_is_in_one_pass_that_fits_and_finds_its_ancestors(sequences, budget):
    tree, seen, stack = PrefixTree(sequences), [], []
    for part in tree.passes(budget):
        assert part.level <= len(stack)
        del stack[part.level :]
        own = [tuple(sequences[tree.order[s.rows[0]]][: t + 1]) for s in part.segments for t in range(s.start, s.end)]
        held = [prefix for earlier in stack for prefix in earlier]
        assert all(prefix[:-1] in [(), *held, *own[:at]] for at, prefix in enumerate(own))
        assert 0 < len(own) <= max(budget - len(held), budget // 2)
        seen += own
        stack += [own] if part.held else []
    assert sorted(seen) == sorted(prefixes(sequences))


@given(SEQUENCES, st.integers(1, 4))
def test_shares_hold_each_sequence_once(sequences, count):
    parts = PrefixTree(sequences).shard(count)
    assert len(parts) == count
    assert sorted(index for part in parts for index in part) == list(range(len(sequences)))


def test_shares_are_even_although_each_pays_for_the_prompt():
    sequences = [[0] * 100 + [member] * 10 for member in range(1, 9)]
    assert PrefixTree(sequences).shard(4) == [[0, 1], [2, 3], [4, 5], [6, 7]]


@given(st.lists(st.integers(1, 9), max_size=12), st.integers(2, 20))
def test_padded_batches_hold_each_sample_once_within_the_budget(lengths, budget):
    batches = list(padded_batches(lengths, budget))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert all(len(batch) == 1 or len(batch) * max(lengths[i] for i in batch) <= budget for batch in batches)


@pytest.mark.parametrize(("hybrid", "seed"), [*product([False], range(12)), *product([True], range(6))])
def test_the_gradient_of_a_random_tree_is_that_of_its_samples_alone(tiny_model, monkeypatch, hybrid, seed):
    model = tiny_hybrid(tiny_model) if hybrid else tiny_model()
    rng, policy, tokens = random.Random(seed), with_lora(model).train(), []
    monkeypatch.setattr(forward_backward, "LOGIT_ROWS", rng.choice([5, 256]))
    monkeypatch.setattr(attention, "BLOCK_ROWS", rng.choice([1, 12, 256]))
    if seed % 4 == 1:
        monkeypatch.setattr(attention, "DENSE_BIAS_DEVICES", ())  # the way that a GPU takes
    samples = random_tree(rng, 9, 14)
    expected = plain_gradient(policy, samples)
    if seed % 2:
        policy.activation_checkpointing_enable()
    policy.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].numel()))

    budget = [8, 30, 1000][seed % 3]
    torch.testing.assert_close(tree_gradient(policy, samples, budget), expected, atol=2e-5, rtol=1e-3)
    assert max(tokens) <= budget
    assert sum(tokens) == len(prefixes(weighted.sample.input_ids[:-1] for weighted in samples))


@pytest.mark.parametrize("model_type", TREE_MODEL_TYPES)
def test_each_architecture_s_packed_gradient_is_that_of_eager_transformers(tiny_model, monkeypatch, model_type):
    monkeypatch.setattr(attention, "BLOCK_ROWS", 12)
    monkeypatch.setattr(scoring, "SCORES_AT_ONCE", 200)
    model = tiny_of_type(tiny_model, model_type, **PACKED[model_type])
    model.set_attn_implementation("eager")
    policy = with_lora(model).train()
    samples = random_tree(random.Random(model_type), 7, 14)
    expected = plain_gradient(policy, samples)
    assert (tree_gradient(policy, samples, 1000) - expected).norm() < 1e-4 * expected.norm()
    policy.activation_checkpointing_enable()
    assert (tree_gradient(policy, samples, 16) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("window", [1, 2, 13, 25])
def test_a_window_of_any_width_is_exact_across_passes(tiny_model, window):
    policy = with_lora(tiny_model("mistral", sliding_window=window))
    samples = random_tree(random.Random(window), 9, 14)
    expected = plain_gradient(policy, samples)
    torch.testing.assert_close(tree_gradient(policy, samples, 12), expected, atol=2e-5, rtol=1e-3)


def test_sinks_keep_no_scores_for_the_backward_pass():
    query_HGQD = torch.randn(2, 2, 100, 4, requires_grad=True)
    key_HKD = torch.randn(2, 100, 4)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()), lambda _: None):
        scoring.Scoring(scale=1.0, softcap=None, sinks_A=torch.zeros(4)).attend(query_HGQD, key_HKD, key_HKD, None)
    assert max(sizes) == query_HGQD.numel()


@pytest.mark.parametrize("model_type", UNPACKED)
def test_an_unpacked_model_has_its_own_gradient_and_few_logits_at_a_time(tiny_model, monkeypatch, model_type):
    monkeypatch.setattr(forward_backward, "LOGIT_ROWS", 5)
    policy = with_lora(tiny_model(model_type, **UNPACKED[model_type])).train()
    samples = random_tree(random.Random(0), 5, 14)
    expected = plain_gradient(policy, samples)
    rows = []
    policy.get_output_embeddings().register_forward_pre_hook(
        lambda _, inputs: rows.append(inputs[0].shape[:-1].numel())
    )
    policy.activation_checkpointing_enable()
    gradient = tree_gradient(policy, samples, 64, run=forward_backward.run_padded)
    assert (gradient - expected).norm() < 1e-4 * expected.norm()
    assert max(rows) == 5


@pytest.mark.parametrize(("hybrid", "atol"), [(False, 2e-5), (True, 3e-4)])
def test_a_prompt_longer_than_the_kernels_tiles_is_shared(tiny_model, hybrid, atol):
    """The hybrid's unpacked gradient itself moves by 1e-4 when transformers takes chunks of another size."""
    model = tiny_hybrid(tiny_model) if hybrid else tiny_model()
    policy, samples = with_lora(model), random_tree(random.Random(0), 3, 40, prompt=1100)
    expected = plain_gradient(policy, samples)
    torch.testing.assert_close(tree_gradient(policy, samples, 600), expected, atol=atol, rtol=1e-3)


def test_a_causal_bias_takes_no_memory_for_its_pairs():
    bias = causal_suffix(4096, 32000)
    assert (bias.seq_len_q, bias.seq_len_kv) == (4096, 32000)
    assert bias.untyped_storage().nbytes() < 100


def test_the_backward_pass_stops_at_the_first_layer_that_learns(tiny_model):
    lora = peft.LoraConfig(r=2, target_modules=["k_proj"], layers_to_transform=[1], init_lora_weights=False)
    policy, samples, tracked = peft.get_peft_model(tiny_model(), lora), random_tree(random.Random(0), 5, 14), []
    expected = plain_gradient(policy, samples)
    policy.get_decoder().layers[0].register_forward_hook(lambda _, __, output: tracked.append(output.requires_grad))
    torch.testing.assert_close(tree_gradient(policy, samples, 8), expected, atol=2e-5, rtol=1e-3)
    assert set(tracked) == {False}


def test_logits_are_computed_only_where_there_is_loss(tiny_model, monkeypatch):
    monkeypatch.setattr(forward_backward, "LOGIT_ROWS", 5)
    policy, samples, rows = with_lora(tiny_model()), random_tree(random.Random(0), 9, 14), []
    policy.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    tree_gradient(policy, samples, 1000)
    sources = {w.sample.input_ids[:t] for w in samples for t, flag in enumerate(w.sample.loss_mask) if flag}
    assert (sum(rows), max(rows)) == (len(sources), 5)
