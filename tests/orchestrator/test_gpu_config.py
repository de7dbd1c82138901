"""The tasks and the agent of the GPU configs, through the real gateway, sandbox and verifier."""

import json

import datasets
import pytest

from rolltap.core.errors import RolltapError
from rolltap.harness.agents.choose import choose_agent
from rolltap.harness.gateway_client import GatewayClient
from rolltap.harness.rollout import Rollouts
from rolltap.harness.tasks.load import load_tasks
from rolltap.orchestrator.config import load_config
from rolltap.traces.plain_transcript import messages_of, transcript
from rolltap.traces.rewards import reward
from rolltap.traces.samples import chains
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Sampling
from scripted import running


def row(number):
    """A problem of our own, in the columns of open-r1/DAPO-Math-17k-Processed."""
    problem, answer = f"Find the square of ${number}$.", str(number**2)
    return {
        "prompt": problem,
        "solution": answer,
        "data_source": "math_dapo",
        "source_prompt": [{"content": f"Solve this. {problem}", "role": "user"}],
        "ability": "MATH",
        "reward_model": {"ground_truth": answer, "style": "rule"},
        "extra_info": {"index": str(number)},
    }


def tool_call(arguments):
    return f"<tool_call>\n{json.dumps({'name': 'bash', 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    parts = datasets.DatasetDict(train=datasets.Dataset.from_list([row(number) for number in range(100, 160)]))
    sets = {("open-r1/DAPO-Math-17k-Processed", "en"): parts}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: sets[name])


@pytest.fixture
async def play(codec_for, sandbox, tmp_path):
    async with running(codec_for("qwen3"), tmp_path / "traces") as rig:

        async def play(config, task, replies):
            rig.engine.script = list(replies)
            rollouts = Rollouts(GatewayClient(rig.http, rig.url, None), choose_agent(config.agent), sandbox, 1)
            ids = await rollouts.run([task], 1, Sampling(temperature=1, seed=1, max_tokens=200), {"phase": "test"})
            return TraceReader(rig.folder).read(ids)[0]

        yield play


@pytest.mark.parametrize(("name", "thinking"), [("gpu", ""), ("gpu-24gb", "<think>\n\n</think>\n\n")])
async def test_the_agent_calculates_in_its_shell_and_is_paid_for_the_right_answer(play, name, thinking):
    config = load_config(name)
    splits = load_tasks(config.tasks)
    assert all(splits.values())
    task = splits["train"][0]
    answer = task.data["solution"]
    number = task.data["extra_info"]["index"]
    replies = [
        tool_call({"cmd": "ls"}),
        tool_call({"command": f"sleep 60 & python3 -c 'print({number} ** 2)'"}),
        f"The square of {number} is $\\boxed{{{answer}}}$.",
    ]
    trace = await play(config, task, [thinking + reply for reply in replies])
    assert reward(trace) == 1
    assert len(chains(trace)) == 1
    results = [message.content for call in trace.calls for message in call.messages if message.role == "tool"]
    assert "must be one command" in results[0]
    assert results[-1] == f"{answer}\n"

    assert reward(await play(config, task, ["It is $\\boxed{7}$."])) == 0
    assert reward(await play(config, task, [f"It may be $\\boxed{{{answer}}}$." + " But wait." * 100])) == 0


async def test_another_source_replaces_the_public_set_and_the_agent_works_on_its_files(play, tmp_path):
    task = {"instruction": "Make the file a.", "test_command": "test -f a", "split": "train"}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(task))
    config = load_config("gpu", [f"tasks.source={tmp_path / 'tasks.jsonl'}"])
    [task] = load_tasks(config.tasks)["train"]
    trace = await play(config, task, [tool_call({"command": "touch a"}), "I have made it."])
    assert reward(trace) == 1
    assert "Agent: bash touch a\n" in transcript(messages_of(trace))


@pytest.mark.parametrize(
    ("override", "agent"),
    [
        ("agent.function=os.path:join", "FunctionAgent"),
        ("agent.answer_only=true", "AnswerAgent"),
        ("agent.bash_tool=false", "ShellAgent"),
    ],
)
def test_another_agent_replaces_the_one_with_a_tool(override, agent):
    assert type(choose_agent(load_config("gpu", [override]).agent)).__name__ == agent


def test_a_setting_that_the_agent_would_ignore_is_refused():
    with pytest.raises(RolltapError, match=r"max_turns: .* bash_tool=false"):
        load_config("gpu", ["agent.max_turns=3"])
