"""`rolltap eval` with several samples and two checkpoints, on an engine whose answers depend on its adapter."""

import json
from collections import defaultdict

import pytest
from typer.testing import CliRunner

import scripted
from rolltap.cli import app
from rolltap.core.errors import RolltapError
from rolltap.orchestrator.config import load_config
from rolltap.orchestrator.evaluation import evaluate
from rolltap.traces.store.reader import TraceReader

ENGINE = """
import sys
sys.path.insert(0, {support!r})
from tokenizers import Tokenizer
from scripted import ScriptedEngine

class Engine(ScriptedEngine):
    async def load_adapter(self, path, version):
        self.default = path.name

async def open_engine(engine, model, files):
    return Engine(Tokenizer.from_str(files.tokenizer), default="plain")
"""
REWARD = """
def reward(attempt):
    return {"tuned": attempt.answer == "tuned", "plain": attempt.answer == "plain", "any": 1}[attempt.instruction]
"""
TASKS = {"gained": "tuned", "also": "tuned", "forgotten": "plain", "easy": "any", "broken": "raises"}


def test_two_checkpoints_meet_the_same_tasks_and_seeds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"id": name, "instruction": text, "split": "heldout", "need": text} for name, text in TASKS.items()]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "engine.py").write_text(ENGINE.format(support=scripted.__file__.removesuffix("scripted.py")))
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned/adapter_config.json").write_text("{}")
    options = ["engine.kind=engine.py:open_engine", "tasks.source=tasks.jsonl", "tasks.reward=reward.py:reward"]
    options += ["agent.answer_only=true", "rollout.temperature=0.7", "model.adapter=tuned"]
    command = ["eval", "smoke", "--samples", "3", *options, "--against", "base", "--by", "need"]
    said = CliRunner().invoke(app, command, catch_exceptions=False).stdout

    assert "3 episodes of each task, at temperature 0.7, as in training" in said
    assert "heldout tasks: 75.0% success in 12 episodes, with 3 more unscored" in said
    assert "pass@3    +25.0%" in said and "over 4 of 5 tasks" in said and "won: gained, also\n  lost: forgotten" in said
    by_need = said[said.index("need ") :].splitlines()[1:4]
    assert [line.split() for line in by_need] == [
        ["plain", "1", "100.0%", "0.0%", "-100.0%", "0", "1"],
        ["any", "1", "100.0%", "100.0%", "+0.0%", "0", "0"],
        ["tuned", "2", "0.0%", "100.0%", "+100.0%", "2", "0"],
    ]
    stored = CliRunner().invoke(app, ["eval", "runs/smoke-eval", "--by", "need"], catch_exceptions=False).stdout
    assert "before: runs/smoke-eval@against" in stored and "\n".join(by_need) in stored
    report = json.loads((tmp_path / "runs/smoke-eval/report.json").read_text())
    assert (report["samples"], report["temperature"], report["eval"]["n"], report["eval"]["unscored"]) == (
        3,
        0.7,
        12,
        3,
    )
    assert [report[side]["estimates"]["pass@2"]["value"] for side in ("eval", "against")] == [0.75, 0.5]
    assert [report["comparison"][key] for key in ("won", "lost", "tied")] == [["gained", "also"], ["forgotten"], 1]

    sampled = defaultdict(set)
    for trace in TraceReader(tmp_path / "runs/smoke-eval/traces"):
        [call] = trace.calls
        sampled[call.reply.content].add((trace.episode.task_id, call.sampling.seed, call.sampling.temperature))
    assert sampled["tuned"] == sampled["plain"] and len(sampled["tuned"]) == 15
    assert {temperature for _, _, temperature in sampled["tuned"]} == {0.7}


@pytest.mark.parametrize(
    ("overrides", "against", "said"),
    [
        ([], "base", "both sides would be the base model"),
        ([], "gone", "--against: adapter: gone does not exist"),
        (["engine.kind=litellm"], "base", "a hosted model cannot load one"),
    ],
)
def test_a_comparison_that_cannot_be_made_is_refused_before_any_episode(tmp_path, overrides, against, said):
    with pytest.raises(RolltapError, match=said):
        evaluate(load_config("smoke", [f"runs={tmp_path}", *overrides]), against=against)
    assert not any(tmp_path.iterdir())
