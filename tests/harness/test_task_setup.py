"""A row's set-up script."""

import pytest

from rolltap.harness.agents.base import AgentSettings
from rolltap.harness.agents.shell import ShellAgent
from rolltap.harness.gateway_client import GatewayClient
from rolltap.harness.rollout import Rollouts
from rolltap.harness.scoring import prepare_task, scoring
from rolltap.harness.tasks.load import all_tasks, load_tasks
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.traces.rewards import reward
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Sampling
from rolltap.verifiers.base import Submission
from scripted import running

ROW = {
    "instruction": "Copy data to out.",
    "files": {"seed": "7\n"},
    "setup": "cat seed seed > data\r\nrm seed",
    "protected": "data",
    "test_command": "cmp data out",
}


def task_of(row):
    [task] = all_tasks(TaskSettings(), [row]).values()
    return task


@pytest.fixture
def run(codec_for, sandbox, tmp_path):
    async def run(row, reply):
        async with running(codec_for("smollm2"), tmp_path / "traces") as rig:
            rig.engine.script = [reply]
            agent = ShellAgent(AgentSettings(max_turns=1))
            rollouts = Rollouts(GatewayClient(rig.http, rig.url, ""), agent, sandbox, 1)
            [trace] = TraceReader(rig.folder).read(await rollouts.run([task_of(row)], 1, Sampling(), {}))
            return trace

    return run


async def test_what_the_script_makes_is_not_the_agents_change(run):
    trace = await run(ROW, "cp data out")
    assert (reward(trace), trace.findings) == (1, ())
    assert [change.path for change in trace.attempt.changes] == ["out"]


async def test_a_script_that_fails_leaves_the_episode_unscored(run):
    trace = await run(ROW | {"setup": "cat absent\ntouch data"}, "cp data out")
    assert (trace.episode.status, reward(trace), trace.calls) == ("error", None, ())
    assert "tasks[0]: its setup script exited with 1: cat: absent: No such file" in trace.episode.detail


async def test_a_resumed_episode_keeps_its_workspace_and_gets_the_same_start(sandbox):
    async with prepare_task(task_of(ROW), sandbox) as first:
        (first.workspace / "data").write_text("edited")
        async with prepare_task(task_of(ROW), sandbox, resumed=first.workspace) as resumed:
            assert (resumed.workspace / "data").read_text() == "edited"
            assert {path.name: path.read_text() for path in resumed.start.iterdir()} == {"data": "7\n7\n"}


async def test_beside_asserts_setup_is_python_and_setup_script_is_bash(sandbox):
    row = {"instruction": "Write f.", "asserts": "assert f() == math.pi", "setup": "import math"}
    task = task_of(row | {"setup_script": "echo 'def f(): return 3.141592653589793' > solution.py"})
    async with scoring(sandbox) as scorer:
        assert [score.value for score in (await scorer.score_submission(task, Submission())).scores] == [1]


def test_rows_that_differ_only_in_their_script_are_different_tasks():
    splits = load_tasks(TaskSettings(), [ROW | {"setup": f"seq {n} > data"} for n in range(10)])
    assert [len(tasks) for tasks in splits.values()] == [7, 1, 2]
