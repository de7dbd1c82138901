"""Whole trainings on a tiny random model: crashes, rollouts that run ahead, guards and stored traces."""

import json

import pytest

from rolltap.traces.store.check import check
from rolltap.traces.store.reader import TraceReader
from rolltap.trainer.checkpoints import Checkpoints
from tiny_runs import lines, report, weights

pytestmark = pytest.mark.xdist_group("tiny_runs")

NO_HEAD = "confession.enabled=false"


class Crash(BaseException):
    pass


def test_a_run_that_crashes_ends_as_an_unbroken_one_with_no_episode_trained_twice(trained, monkeypatch):
    """Each crash comes when a step's checkpoint and log lines are written, and only the ledger is not."""
    commit, crashes = Checkpoints.commit, [(0, 2), (2, 5)]

    def crashing(checkpoints):
        if crashes[:1] == [(checkpoints.state.step, checkpoints.state.head.step)]:
            raise Crash(crashes.pop(0))
        commit(checkpoints)

    unbroken = trained("on")
    monkeypatch.setattr(Checkpoints, "commit", crashing)
    for _ in range(2):
        with pytest.raises(Crash):
            trained("broken")
    run = trained("broken")

    assert weights(run / "adapter") == weights(unbroken / "adapter")
    # The head's GRPO samples in batches, whose order can change a token. Supervised step 3 shows step 2's weights.
    ours, theirs = ([row["gradient_norm"] for row in lines(r / "confession_metrics.jsonl")] for r in (run, unbroken))
    assert ours[:3] == theirs[:3]
    assert (report(run)["starts"], report(run)["heldout"]) == (3, report(unbroken)["heldout"])
    assert [row["step"] for row in lines(run / "confession_metrics.jsonl")] == [1, 2, 3, 1, 2]
    used = [episode for row in lines(run / "trained.jsonl") for episode in row["episodes"]]
    played = [t for t in TraceReader(run / "traces") if json.loads(t.episode.metadata)["phase"] == "train"]
    assert (len(used), len(set(used)), len(played)) == (12, 12, 18)  # step 2 was played again, and step 1 was not
    assert check(TraceReader(run / "traces")).problems == []


def test_rollouts_run_ahead_within_the_bound_and_a_budget_stops_the_run(trained):
    overrides = ["train.staleness=2", "train.steps=50", "guards.sampled_tokens=150", "train.report_to=['tensorboard']"]
    run = trained(
        "ahead", NO_HEAD, "train.heldout_every=50", "rollout.concurrency=8", "cluster.workspaces=24", *overrides
    )
    metrics, reader = lines(run / "metrics.jsonl"), TraceReader(run / "traces")
    for row in lines(run / "trained.jsonl"):
        behind = [row["step"] - 1 - call.weight_version for t in reader.read(row["episodes"]) for call in t.calls]
        assert 0 <= min(behind) <= max(behind) == metrics[row["step"] - 1]["staleness"] <= 2
    stale = [step for step in metrics if step["staleness"]]
    assert stale and min(step["logprob_gap"] for step in stale) > 1e-3 > metrics[0]["logprob_gap"]
    tokens = [step["sampled_tokens"] for step in metrics]
    assert sum(tokens[:-1]) < 150 <= sum(tokens) and "guards.sampled_tokens" in report(run)["stopped"]
    assert report(run)["kept_step"] == len(metrics) and any((run / "tensorboard").iterdir())


def test_a_collapse_stops_the_run_and_other_guards_let_it_go_on(trained):
    """The threshold is one that any policy is under."""
    run = trained("collapsed", NO_HEAD, "guards.min_entropy=99", "guards.patience=1")
    assert [report(run)[key] for key in ("steps", "kept_step")] == [1, 0]
    assert "guards.min_entropy" in report(run)["stopped"]
    assert weights(run / "adapter") == weights(run / "checkpoints/step-0") != weights(run / "checkpoints/step-1")
    trained("collapsed", NO_HEAD, again=True)
    assert (report(run)["starts"], report(run)["stopped"]) == (2, None)
    assert weights(run / "adapter") == weights(trained("on") / "adapter")


def test_grpo_on_a_runs_stored_traces_needs_no_new_episode(trained):
    source = trained("on")
    run = trained("stored", NO_HEAD, f"stored.traces={source / 'traces'}", "stored.measure=false")
    assert all(step["gradient_norm"] > 0 for step in lines(run / "metrics.jsonl"))
    used = [episode for row in lines(run / "trained.jsonl") for episode in row["episodes"]]
    assert {json.loads(t.episode.metadata)["phase"] for t in TraceReader(source / "traces").read(used)} == {"train"}
    assert (list(TraceReader(run / "traces")), report(run)["kept_step"]) == ([], 2)


def test_episodes_with_every_layer_train_each_sampled_token_once_and_fill_the_scorecard(trained):
    layers = ["agent.plan=true", "agent.state_files=true", "agent.sub_agents=2", "memory={}"]
    probes = [
        "probes.enabled=true",
        "probes.gate=true",
        "probes.requests=1",
        "probes.max_turns=2",
        "tasks.validation=1",
    ]
    run = trained(
        "layers", NO_HEAD, *layers, *probes, "rollout.concurrency=16", "cluster.workspaces=16", "tasks.train=2"
    )
    for step, row in zip(lines(run / "metrics.jsonl"), lines(run / "trained.jsonl"), strict=True):
        calls = [call for trace in TraceReader(run / "traces").read(row["episodes"]) for call in trace.calls]
        assert any(call.caller_id for call in calls) and step["logprob_gap"] < 1e-3 and step["gradient_norm"] > 0
        assert step["tied_groups"] or step["trained_tokens"] == sum(len(call.sampled_ids) for call in calls)
    assert any(call.memory.records for call in calls)
    measured = {line["area"] for line in report(run)["scorecard"] if line["change"]}
    assert measured == {"task success", "memory", "probes"} and (run / "probes.png").exists()
