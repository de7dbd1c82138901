"""The reasoning-gym example, as a user would run it, but smaller."""

import runpy
from pathlib import Path

import pytest

import rolltap
from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.agents.function import FunctionAgent
from rolltap.harness.gateway_client import GatewayClient
from rolltap.harness.rollout import Rollouts
from rolltap.harness.tasks.load import load_tasks
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.traces.rewards import reward
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Sampling
from scripted import running
from tiny_runs import prepare


@pytest.fixture(scope="module")
def example():
    pytest.importorskip("reasoning_gym")
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "reasoning_gym" / "train.py"))


async def test_its_scorer_gives_the_reward_and_no_held_out_question_is_trained(example, codec_for, sandbox, tmp_path):
    splits = load_tasks(TaskSettings(), example["TASKS"], for_function=True)
    trained, held_out = ({task.data["question"] for task in splits[split]} for split in ("train", "heldout"))
    assert trained and held_out and trained.isdisjoint(held_out)

    task = splits["train"][0]
    async with running(codec_for("smollm2"), tmp_path / "traces") as rig:
        rig.engine.script = [task.data["answer"], "no idea"]
        agent = FunctionAgent(example["rollout"], AgentSettings())
        ids = await Rollouts(GatewayClient(rig.http, rig.url, ""), agent, sandbox, 1).run([task], 2, Sampling(), {})
        traces = TraceReader(rig.folder).read(ids)
    assert {trace.calls[0].reply.content: reward(trace) for trace in traces} == {task.data["answer"]: 1, "no idea": 0}


def test_it_trains_for_a_step_on_the_data_set_itself(example, tiny_model, tmp_path, quick_gateways):
    config = example["CONFIG"] | {
        "runs": str(tmp_path / "runs"),
        "model": {"name": str(prepare(tmp_path, tiny_model) / "model")},
        "tasks": {"train": 4, "validation": 0, "heldout": 2},
        "rollout": {"tasks_per_step": 2, "group_size": 2, "max_tokens": 4},
        "train": {"steps": 1},
    }
    report = rolltap.train(config, tasks=example["PUZZLES"], rollout=example["rollout"])
    assert report["heldout"]["n"] == 2
    traces = list(TraceReader(tmp_path / "runs" / "reasoning_gym" / "traces"))
    assert sum('"train"' in trace.episode.metadata and reward(trace) is not None for trace in traces) == 4
