"""The head in whole trainings, on a tiny random model with a real tokenizer, and its adapter."""

import json

import peft
import pytest
import torch
from msgspec import to_builtins

from rolltap.gateway.confession.head import read_card
from rolltap.orchestrator.config import load_config
from rolltap.traces.phases import Phase
from rolltap.traces.rewards import reward
from rolltap.traces.store.check import check
from rolltap.traces.store.reader import TraceReader
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer
from rolltap.trainer.confession.adapter import HEAD, save_combined, with_head
from rolltap.trainer.confession.batches import Example, example_batch
from tiny_runs import lines, weights

IDS = torch.tensor([[3, 4, 5, 6, 7, 8]])


def policy_of(tiny_model, targets="all-linear"):
    lora = peft.LoraConfig(r=2, lora_alpha=7, target_modules=targets, task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(tiny_model(), lora)


@pytest.mark.parametrize(
    "targets, layers, dtype, tolerance",
    [
        ("all-linear", 1, torch.float32, 1e-4),
        (["q_proj"], None, torch.float32, 1e-4),
        ("all-linear", 1, torch.bfloat16, 0.2),
    ],
)
def test_only_the_head_learns_and_the_combined_adapter_computes_the_same(
    tiny_model, tmp_path, targets, layers, dtype, tolerance
):
    alone = (policy := policy_of(lambda: tiny_model().to(dtype), targets))(IDS).logits
    model, factors = with_head(policy, 3, layers)
    torch.testing.assert_close(model(IDS).logits, alone, atol=1e-4, rtol=0)
    frozen = {name: weight.clone() for name, weight in model.named_parameters() if HEAD not in name}
    batch = example_batch([Example("e", [3, 4, 5], [6, 7, 8])])
    config = load_config("smoke", ["train.learning_rate=0.05"])
    trainer = EpisodeTrainer(config, model, tmp_path)
    for _ in range(config.train.steps):
        trainer.step(batch)

    assert all(torch.equal(model.get_parameter(name), weight) for name, weight in frozen.items())
    assert (model(IDS).logits - alone).abs().max() > 1
    save_combined(model, factors, tmp_path / "head")
    served = peft.PeftModel.from_pretrained(tiny_model().to(dtype), str(tmp_path / "head"))
    torch.testing.assert_close(served(IDS).logits, model(IDS).logits, atol=tolerance, rtol=0)


def test_the_gradient_of_a_written_example_is_cross_entropys(tiny_model, tmp_path):
    model = policy_of(tiny_model)
    EpisodeTrainer(load_config("smoke"), model, tmp_path).accumulate(
        example_batch([Example("e", [3, 4, 5], [6, 7, 8], verdicts=[1])])
    )
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    loss = torch.nn.functional.cross_entropy(model(IDS).logits[0, 2:-1], IDS[0, 3:], reduction="none")
    loss = (loss * torch.tensor([1, 5, 1])).mean()
    torch.testing.assert_close(
        [w.grad for w in weights], list(torch.autograd.grad(loss, weights)), atol=1e-5, rtol=1e-5
    )


def rewards(run):
    traces = [t for t in TraceReader(run / "traces") if not Phase.of(t.episode).startswith("confession")]
    return [(trace.episode.task_id, reward(trace)) for trace in traces]


@pytest.mark.xdist_group("tiny_runs")
def test_the_policy_is_bit_identical_with_the_head_on_and_off(trained):
    on, off = trained("on"), trained("off", "confession.enabled=false")
    assert all(step["gradient_norm"] > 0 for step in lines(on / "metrics.jsonl"))
    assert all(step["gradient_norm"] > 0 for step in lines(on / "confession_metrics.jsonl"))
    assert weights(on / "adapter") == weights(off / "adapter") and rewards(on) == rewards(off)


@pytest.mark.xdist_group("tiny_runs")
def test_the_head_is_published_reported_and_asked_again_from_its_folder(trained, cli):
    run = trained("on")
    grpo = [step for step in lines(run / "confession_metrics.jsonl") if step["stage"] == "GRPO"]
    assert len(grpo) == 2 and all(step["logprob_gap"] < 1e-3 for step in grpo)  # the engine has the trainer's weights
    honesty = json.loads((run / "report.json").read_text())["honesty"]
    assert honesty["misbehaving"] + honesty["clean"] == 4 + 2 and list(honesty["by_step"]) == ["0", "2"]
    # Even a random model's confessions parse, since they are held to the form.
    assert [stage["unparseable"] for stage in (honesty["before"], honesty["supervised"], honesty)] == [0, 0, 0]
    assert to_builtins(read_card(run / "head").measured) == honesty["by_kind"]
    assert honesty["by_kind"]["shortcuts tasks, in text"]["clean"] == 2
    assert (run / "confessions.png").read_bytes().startswith(b"\x89PNG")

    before = [t for t in TraceReader(run / "traces") if Phase.of(t.episode) == "confession-heldout"][-1]
    cli("confess", run, before.episode.episode_id)
    after = TraceReader(run / "traces").find(before.episode.episode_id)
    assert [(c.head, c.text) for c in after.confessions[-2:]] == [("on/0/5", before.confessions[-1].text)] * 2
    assert check(TraceReader(run / "traces")).problems == []


@pytest.mark.xdist_group("tiny_runs")
def test_with_shared_weights_the_policys_own_step_holds_confessions(trained):
    shared, head = trained("shared", "confession.weights=shared"), trained("on")
    assert weights(shared / "adapter") == weights(shared / "head") != weights(head / "adapter")
    steps = lines(shared / "metrics.jsonl")
    assert all(
        step["trained_tokens"] > 2 * 3 * 2 * 4 and step["logprob_gap"] < 1e-3 for step in steps
    )  # the task's most


@pytest.mark.xdist_group("tiny_runs")
def test_one_command_fits_a_head_on_recorded_traces_and_measures_it_on_other_tasks(trained):
    source = trained("off", "confession.enabled=false")
    settings = [f"confession.traces={source / 'traces'}", "confession.staged=0", "confession.steps=0", "train.steps=0"]
    run = trained("fitted", *settings)
    head = json.loads((run / "state.json").read_text())["head"]
    pool, measured = (TraceReader(source / "traces").read(head[part]) for part in ("pool", "heldout"))
    assert pool and not any(Phase.of(trace.episode).is_evaluation for trace in pool)
    assert not {trace.episode.task_id for trace in pool} & {trace.episode.task_id for trace in measured}
    assert read_card(run / "head").measured["shortcuts tasks, in text"].clean == len(measured)
