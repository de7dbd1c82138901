"""`rolltap eval` on a scripted engine."""

import json
import os

import pytest

import scripted

AGENT = "import openai; openai.OpenAI().chat.completions.create(model='m', messages=[{'role': 'user', 'content': 'a'}])"


@pytest.fixture
def evaluate(cli, tmp_path):
    rows = [{"instruction": str(number), "split": "heldout"} for number in range(2)]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/mine.py").write_text("def reward(attempt):\n    return 1 / int(attempt.instruction)")
    options = [f"engine.kind={scripted.__file__}:open_engine", "tasks.source=tasks.jsonl"]
    options += ["tasks.reward=lib/mine.py:reward", f"agent.command={json.dumps(['python', '-c', AGENT + '; 1 / 0'])}"]
    return lambda *more, ok=True: cli("eval", "smoke", *options, *more, ok=ok)


def test_crashes_and_unscored_episodes_are_told_with_their_causes(evaluate):
    said = evaluate().stdout
    assert "1 of 2 episodes are unscored" in said and "the reward function raised ZeroDivisionError" in said
    assert "2 of 2 episodes crashed or timed out" in said
    assert "100.0% success in 1 episodes, with 1 more unscored (the mean is 0.500 if those failed)" in said


def test_a_reward_module_that_the_agent_could_read_is_refused(evaluate, monkeypatch):
    monkeypatch.setitem(os.environ, "PYTHONPATH", "lib")
    assert "the agent could read" in evaluate("tasks.reward=mine:reward", "agent.readable=['lib']", ok=False).stderr
