"""configs/swebench.toml, which cannot run here."""

import json
import math

from rolltap.harness.tasks.load import load_tasks
from rolltap.orchestrator.config import load_config


def test_it_loads_and_makes_one_pass_over_rows_of_the_form_that_it_describes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    row = {"repo": "a/b", "base_commit": "abc", "FAIL_TO_PASS": ["t.py::test"], "image": "a/b:latest"}
    splits = ["train"] * 293 + ["validation"] * 23 + ["heldout"] * 5
    rows = [row | {"instance_id": f"a__b-{n}", "problem_statement": str(n), "split": s} for n, s in enumerate(splits)]
    (tmp_path / "swebench.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = load_config("swebench")
    config.require_trainable()
    tasks = load_tasks(config.tasks)
    assert [len(tasks[split]) for split in ("train", "validation", "heldout")] == [293, 23, 5]
    assert config.train.steps == math.ceil(len(tasks["train"]) / config.rollout.tasks_per_step)
    assert config.agent.command[0] == "codex"
