"""The trainer's gradient, against stock TRL's on the same samples."""

import copy
import random

import datasets
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from trl import GRPOConfig, GRPOTrainer

from architectures import PACKED, UNPACKED
from hybrids import tiny_of_type
from rolltap.core.errors import RolltapError
from rolltap.gateway.engines.embedded.linear import replace_linears
from rolltap.orchestrator.config import load_config
from rolltap.traces.types import Sample
from rolltap.trainer.advantages import Batch, TrainingSample
from rolltap.trainer.algorithms import Loss
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer
from rolltap.trainer.packing import forward_backward
from scripted import MODEL
from trees import TEMPERATURE, with_lora


def rows_from(policy, drift=0.0):
    """Two groups that share prompts, with second turns. `drift` moves the recorded log-probabilities."""
    rng, rows = random.Random(0), []
    for group in range(2):
        for member in range(3):
            ids = [3, 4, 5, 6 + group, *[9] * group, 10, 11 + member // 2, *rng.choices(range(3, 64), k=5 + member)]
            mask = [0] * (4 + group) + [1, 1, 1, 0, 0] + [1] * (2 + member)
            with torch.no_grad():
                logprobs = (policy(torch.tensor([ids])).logits[0] / TEMPERATURE).log_softmax(-1)
            own = [0.0, *(logprobs[t, token].item() + rng.choice([-drift, drift]) for t, token in enumerate(ids[1:]))]
            recorded = tuple(value * flag for value, flag in zip(own, mask, strict=True))
            rows.append(TrainingSample(Sample("e", tuple(ids), tuple(mask), recorded), rng.uniform(-1, 1)))
    return rows, sum(sum(row.sample.loss_mask) for row in rows)


def trainer_for(policy, folder, *overrides, **options):
    config = load_config("smoke", [f"rollout.temperature={TEMPERATURE}", *overrides])
    return EpisodeTrainer(config, policy, folder, **options)


def gradient(policy):
    return torch.cat([p.grad.flatten() for p in policy.parameters() if p.requires_grad])


def stock_gradient(policy, rows, tokens, folder):
    options = {"loss_type": "dapo", "beta": 0, "temperature": TEMPERATURE, "bf16": False, "use_cpu": True}
    options |= {"delta": 3.0, "router_aux_loss_coef": 0.0}
    stock = GRPOTrainer(
        policy,
        reward_funcs=lambda **_: None,
        args=GRPOConfig(str(folder), report_to="none", activation_checkpointing=False, **options),
        train_dataset=datasets.Dataset.from_dict({"prompt": [""]}),
        processing_class=transformers.AutoTokenizer.from_pretrained(MODEL),
    )
    stock.current_gradient_accumulation_steps = 1
    for row in rows:
        ids, mask, logprobs = (torch.tensor([getattr(row.sample, k)]) for k in ("input_ids", "loss_mask", "logprobs"))
        inputs = {"prompt_ids": ids[:, :1], "completion_ids": ids[:, 1:], "tool_mask": mask[:, 1:]}
        inputs |= {f"{part}_mask": torch.ones_like(inputs[f"{part}_ids"]) for part in ("prompt", "completion")}
        inputs |= {"old_per_token_logps": logprobs[:, 1:], "advantages": torch.tensor([row.advantage])}
        stock.model.train()
        stock.compute_loss(stock.model, inputs | {"num_items_in_batch": torch.tensor(float(tokens))}).backward()
    return gradient(policy)


@pytest.mark.parametrize("budget", [8, 512])
@pytest.mark.parametrize(
    "model_type", ["llama", "qwen3_5_text", "qwen3_moe", "gemma2", "gpt_oss", "granite", "lfm2", "falcon_h1"]
)
def test_the_gradient_is_stock_trls(tiny_model, tmp_path, monkeypatch, model_type, budget):
    monkeypatch.setattr(forward_backward, "LOGIT_ROWS", 7)
    base = tiny_of_type(tiny_model, model_type, **(PACKED | UNPACKED)[model_type])
    stock = with_lora(copy.deepcopy(base))
    replace_linears(base)
    policy = with_lora(base)
    policy.load_state_dict(stock.state_dict())
    rows, tokens = rows_from(stock, drift=0.3)  # enough to be clipped
    trainer = trainer_for(policy, tmp_path, f"train.micro_batch_tokens={budget}")
    update = trainer.accumulate(Batch(rows, [], tokens, 2, 0))
    assert trainer.packed == (model_type in PACKED)
    assert (update.logprob_gap, update.trained_tokens) == (pytest.approx(0.3, abs=1e-4), tokens)
    expected = stock_gradient(stock, rows, tokens, tmp_path)
    assert expected.norm() > 0.01
    torch.testing.assert_close(gradient(policy), expected, atol=1e-5, rtol=1e-3)


def test_an_unpacked_model_is_scored_at_the_temperature_of_the_loss(tiny_model, tmp_path):
    policy = with_lora(tiny_model("lfm2", **UNPACKED["lfm2"]))
    rows, tokens = rows_from(policy)
    trainer = trainer_for(policy, tmp_path, "rollout.temperature=1.5")
    assert trainer.accumulate(Batch(rows, [], tokens, 2, 0), Loss(temperature=TEMPERATURE)).logprob_gap < 1e-4


def test_gradient_checkpointing_recomputes_and_changes_nothing(tiny_model, tmp_path):
    results = []
    for checkpointing in (False, True):
        policy, passes = with_lora(tiny_model()), []
        rows, tokens = rows_from(policy)
        policy.get_decoder().layers[0].mlp.register_forward_pre_hook(lambda *_, passes=passes: passes.append(1))
        trainer = trainer_for(policy, tmp_path, f"train.gradient_checkpointing={checkpointing}", "train.steps=1")
        trainer.accumulate(batch := Batch(rows, [], tokens, 2, 0))  # as the trial step does
        policy.zero_grad()
        update = trainer.step(batch)
        results.append((len(passes), update.gradient_norm))
    assert results == [(2, results[0][1]), (4, pytest.approx(results[0][1]))]


def test_no_layer_runs_with_cudnn_attention_on_nor_is_recomputed_with_it(tiny_model, tmp_path):
    torch.backends.cuda.enable_cudnn_sdp(True)
    policy = with_lora(tiny_model())
    rows, tokens = rows_from(policy)
    enabled = []
    attention = policy.get_decoder().layers[0].self_attn
    attention.register_forward_pre_hook(lambda *_: enabled.append(torch.backends.cuda.cudnn_sdp_enabled()))
    trainer_for(policy, tmp_path, "train.gradient_checkpointing=true").accumulate(Batch(rows, [], tokens, 2, 0))
    assert enabled == [False, False]


def test_a_step_in_which_every_group_ties_is_measured_and_moves_nothing(tiny_model, tmp_path):
    policy = with_lora(tiny_model())
    rows, tokens = rows_from(policy)
    batches = {1: Batch(rows, [], tokens, 2, 0), 2: Batch([], [TrainingSample(rows[0].sample, 0.0, 3)], tokens, 1, 1)}
    weights, updates = [torch.nn.utils.parameters_to_vector(policy.parameters())], []

    trainer = trainer_for(policy, tmp_path)
    for batch in batches.values():
        updates.append(trainer.step(batch))
        weights.append(torch.nn.utils.parameters_to_vector(policy.parameters()))
    assert not torch.equal(weights[0], weights[1])
    assert torch.equal(weights[1], weights[2])
    assert (updates[1].trained_tokens, updates[1].gradient_norm) == (0, 0)
    assert updates[1].entropy > 0


def test_stale_tokens_are_reweighted_within_bounds_and_dropped_beyond(tiny_model, tmp_path):
    policy = with_lora(tiny_model())
    ids, weights = (3, 4, 5, 6, 7, 8), [weight for weight in policy.parameters() if weight.requires_grad]
    own_T = (policy(torch.tensor([ids])).logits[0] / TEMPERATURE).log_softmax(-1)[range(5), ids[1:]]
    ratio_T = torch.tensor([0.5, 0.9, 1.1, 2.0, 50.0])
    sample = Sample("e", ids, (0, 1, 1, 1, 1, 1), (0.0, *(own_T - ratio_T.log()).tolist()))
    rows = [TrainingSample(sample, 1.0), TrainingSample(sample, -2.0)]
    stock = stock_gradient(copy.deepcopy(policy), rows, 10, tmp_path)
    weight_T = ratio_T * (torch.tensor([1, 1, 1, 0, 0]) - 2 * torch.tensor([0, 1, 1, 1, 0]))
    by_hand = torch.cat([g.flatten() for g in torch.autograd.grad(-(weight_T * own_T).sum() / 10, weights)])

    assert trainer_for(policy, tmp_path).accumulate(Batch(rows, [], 10, 1, 0)).clipped == pytest.approx(0.4)
    torch.testing.assert_close(gradient(policy), stock, atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(gradient(policy), by_hand, atol=1e-5, rtol=1e-3)


def test_a_token_that_the_sampler_thought_impossible_leaves_the_gradient_finite(tiny_model, tmp_path):
    rows = [TrainingSample(Sample("e", (3, 4, 5), (0, 1, 1), (0.0, -9999.0, -4.0)), sign) for sign in (1.0, -2.0)]
    assert 0 < trainer_for(with_lora(tiny_model()), tmp_path).accumulate(Batch(rows, [], 4, 1, 0)).gradient_norm < 1e3


def test_a_run_that_stops_and_resumes_ends_with_the_same_bits(tiny_model, tmp_path):
    rows, tokens = rows_from(with_lora(tiny_model()))
    steps = []

    def run(policy, stop=4, resume=None):
        trainer = trainer_for(policy, tmp_path, "train.steps=4", "train.learning_rate=0.01")
        for step in range((trainer.load_state(resume) if resume else 0) + 1, stop + 1):
            trainer.step(Batch(rows[step:], [], tokens, 2, 0))
            steps.append(step)
            trainer.save_state(tmp_path / f"step-{step}")
            policy.save_pretrained(tmp_path / f"step-{step}")
        return torch.nn.utils.parameters_to_vector(policy.parameters())

    def resumed(folder):
        return run(peft.PeftModel.from_pretrained(tiny_model(), folder, is_trainable=True), resume=folder)

    unbroken = run(with_lora(tiny_model()))
    assert not torch.equal(run(with_lora(tiny_model()), stop=2), unbroken)
    assert torch.equal(resumed(tmp_path / "step-2"), unbroken)
    assert torch.equal(resumed(tmp_path / "step-4"), unbroken)
    assert steps == [1, 2, 3, 4] * 2


@pytest.mark.parametrize(
    ("version", "message"), [(None, "cannot be read"), ("9", "has format 9"), ("1", "another adapter's")]
)
def test_a_state_that_does_not_fit_is_refused_by_name(tiny_model, tmp_path, version, message):
    if version:
        save_file({"w/exp_avg": torch.ones(2)}, tmp_path / "optimiser.safetensors", {"version": version, "step": "1"})
    with pytest.raises(RolltapError, match=f"optimiser.safetensors.*{message}"):
        trainer_for(with_lora(tiny_model()), tmp_path).load_state(tmp_path)


def test_only_the_reporting_trainer_writes_to_tensorboard(tiny_model, tmp_path):
    policy = with_lora(tiny_model())
    for reports in (False, True):
        trainer = trainer_for(policy, tmp_path, "train.report_to=['tensorboard']", reports=reports)
        trainer.record(0, {"reward": 0.5})
        for step in (1, 2):
            trainer.step(Batch([], [], 0, 0, 0))
            trainer.record(step, {"reward": step})
        trainer.record(1, {"heldout": 0.25})
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    seen = {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    assert seen == {"train/reward": [(0, 0.5), (1, 1), (2, 2)], "train/heldout": [(1, 0.25)]}


def test_trl_sends_no_usage_report(tiny_model, tmp_path, monkeypatch):
    sent = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *report, **_: sent.append(report))
    trainer = trainer_for(with_lora(tiny_model()), tmp_path)
    assert sent == []
    GRPOTrainer._send_telemetry(trainer)
    assert len(sent) == 1
