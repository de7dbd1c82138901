"""examples/tool_agent, shortened, on the real model and the real data."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from processes import run
from rolltap.traces.samples import chains
from rolltap.traces.store.reader import TraceReader

pytestmark = pytest.mark.model

EXAMPLE = Path(__file__).parents[2] / "examples" / "tool_agent"


def test_the_agent_calls_its_service_in_one_exact_chain_and_is_trained(public_data, tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "example")
    assert "rolltap" not in (folder / "agent.py").read_text()
    (folder / "tool_agent.toml").write_text(
        'name = "tool_agent"\nmodel.name = "HuggingFaceTB/SmolLM2-135M-Instruct"\n'
        "tasks = {validation = 0, heldout = 2}\n"
        "rollout = {tasks_per_step = 4, group_size = 6, max_tokens = 48}\ntrain.steps = 1\n"
    )
    run(sys.executable, folder / "train.py", "--data", public_data, cwd=tmp_path)
    output = tmp_path / "runs" / "tool_agent"
    for trace in TraceReader(output):
        [(search, answer)] = chains(trace)
        assert [call.name for call in search.reply.tool_calls] == ["find_desk"]
        assert json.loads(answer.messages[-1].content)["desk"] in range(10, 20)
    step = json.loads((output / "metrics.jsonl").read_text())
    assert step["gradient_norm"] > 0 and step["logprob_gap"] < 1e-3
    assert set(json.loads((output / "report.json").read_text())["metrics"]) == {"right_topic", "right_form"}
