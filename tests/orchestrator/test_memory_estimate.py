"""Sizing a run to its card, on models of the published shapes."""

import json
import random
from itertools import accumulate

import pytest
import torch

from cards import A100, H100, L4, show_cards
from rolltap.core.errors import RolltapError
from rolltap.gateway.settings import ModelSettings
from rolltap.orchestrator.config import TrainSettings, load_config
from rolltap.orchestrator.machine.card import GIB, find_card
from rolltap.orchestrator.machine.memory import Shape, require_embedded_fits, sized_for_card, update_bytes
from rolltap.orchestrator.run import Given
from rolltap.traces.types import Sample
from rolltap.trainer.advantages import TrainingSample
from rolltap.trainer.api import run_training
from trees import tree_gradient, with_lora

QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "max_position_embeddings": 262144,
}
SHAPES = {
    "gpu": {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32},
    "gpu-24gb": {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16},
}


@pytest.fixture
def on_card(tmp_path, monkeypatch):
    """Loads a shipped config for a card. Its model is a folder with no weights."""

    def on_card(card, name, *overrides):
        show_cards(tmp_path, monkeypatch, card)
        (tmp_path / "config.json").write_text(json.dumps(QWEN3 | SHAPES[name]))
        (tmp_path / "tokenizer.json").write_text("{}")
        (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
        return load_config(name, [f"model.name={tmp_path}", *overrides])

    return on_card


def test_a_shape_has_the_models_published_sizes(on_card):
    shape = Shape.of(on_card(H100, "gpu").model)
    assert shape.weights == 2 * 4_022_468_096
    assert shape.cache == 144 * 1024
    assert 16 * shape.adapter_parameters == 33_030_144


@pytest.mark.parametrize(("card", "name"), [(H100, "gpu"), (A100, "gpu"), (L4, "gpu-24gb")])
def test_a_shipped_config_fits_its_card_with_a_cache_for_several_whole_windows(on_card, card, name):
    said = []
    config = sized_for_card(on_card(card, name), said.append)
    shape = Shape.of(config.model)
    window = config.model.context_window
    engine = config.vllm.memory_share * find_card().total_bytes
    assert engine + update_bytes(shape, config.train, window) + 2 * GIB < find_card().free_bytes
    assert engine - shape.weights - 2 * GIB > 3 * window * shape.cache
    assert config.train.micro_batch_tokens >= 1024
    assert not any("warning" in line for line in said)


def test_a_larger_card_gets_larger_micro_batches(on_card):
    large, small = (sized_for_card(on_card(card, "gpu"), print).train for card in (H100, A100))
    assert large.micro_batch_tokens > small.micro_batch_tokens


@pytest.mark.parametrize(("card", "head", "engines"), [(A100, "false", 1), (H100, "true", 2)])
def test_the_embedded_engines_cache_takes_what_the_trainer_leaves(on_card, card, head, engines):
    config = sized_for_card(on_card(card, "gpu", "engine.kind=embedded", f"confession.enabled={head}"), print)
    shape = Shape.of(config.model)
    used = engines * (config.engine.cache_gb * GIB + shape.weights) + update_bytes(shape, config.train, 12288)
    assert 0.8 * find_card().free_bytes < used < find_card().free_bytes - 3 * GIB


def test_full_fine_tuning_that_one_card_cannot_hold_fits_when_it_is_sharded(on_card):
    config = on_card(H100, "gpu", "train.weights=full", "confession.enabled=false")
    with pytest.raises(RolltapError, match="shard it over more cards"):
        sized_for_card(config, print)
    train = sized_for_card(config, print, ranks=4).train
    shape = Shape.of(config.model)
    saved = update_bytes(shape, train, 1000) - update_bytes(shape, train, 1000, ranks=4)
    assert saved == 12 * 4_022_468_096


def test_a_card_that_the_trainer_would_leave_is_refused(on_card):
    with pytest.raises(RolltapError, match="CUDA_VISIBLE_DEVICES=1"):
        run_training(on_card(H100, "gpu", "model.device=cuda:1"), Given(), fresh=False)


def test_what_the_user_set_stays(on_card):
    config = on_card(H100, "gpu", "train.micro_batch_tokens=300", "vllm.memory_share=0.3")
    assert sized_for_card(config, print) == config


def test_a_run_that_cannot_fit_is_refused_with_what_to_change(on_card):
    with pytest.raises(RolltapError, match=r"needs about \d+ GiB .* 22 free.*gpu-24gb"):
        sized_for_card(on_card(L4, "gpu"), print)
    with pytest.raises(RolltapError, match="stop the other programs"):
        sized_for_card(on_card("NVIDIA H100, 580.1, 9.0, 81559, 9000", "gpu"), print)


def test_a_window_that_may_not_fit_is_only_a_warning(on_card):
    said = []
    sized_for_card(on_card(A100, "gpu", "model.context_window=40000"), said.append)
    assert "Lower model.context_window" in said[-1]


def test_the_embedded_engine_stands_in_only_where_it_can_hold_a_group(on_card):
    require_embedded_fits(on_card(H100, "gpu"), "it crashed")
    with pytest.raises(RolltapError, match=r"(?s)it crashed.*cannot carry this run"):
        require_embedded_fits(on_card(A100, "gpu"), "it crashed")


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_estimate_covers_what_an_update_allocates_and_is_under_twice_that(tiny_model, tmp_path, checkpointing):
    sizes = {"hidden_size": 80, "intermediate_size": 304, "head_dim": 32, "num_key_value_heads": 1, "vocab_size": 300}
    model = tiny_model("qwen3", num_hidden_layers=8, **sizes)  # in Qwen3-4B's proportions
    model.config.save_pretrained(tmp_path)
    policy = with_lora(model.to(torch.bfloat16)).train()
    if checkpointing:
        policy.activation_checkpointing_enable()
    ids = tuple(random.Random(0).choices(range(300), k=512))
    sample = TrainingSample(Sample("e", ids, (0, *[1] * 511), ()), advantage=1)

    with torch.profiler.profile(profile_memory=True) as profile:
        tree_gradient(policy, [sample], budget=128)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))

    shape = Shape.of(ModelSettings(name=str(tmp_path)))
    train = TrainSettings(lora_rank=2, micro_batch_tokens=128, gradient_checkpointing=checkpointing)
    estimate = update_bytes(shape, train, len(ids)) - shape.weights
    print(f"estimated {estimate / 1e6:.1f} MB, allocated {peak / 1e6:.1f} MB")
    assert peak < estimate < 2 * peak
