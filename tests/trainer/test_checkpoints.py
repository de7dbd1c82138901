"""What a run keeps on disk, and which run a folder goes to."""

import json

import pytest

from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.generated.shell import shell_tasks
from rolltap.orchestrator.config import load_config
from rolltap.orchestrator.folder import claim_folder
from rolltap.orchestrator.reward_stats import RewardStats
from rolltap.orchestrator.sections import GuardSettings
from rolltap.trainer.checkpoints import Checkpoints


def test_a_step_that_did_not_count_is_cleared_away(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.state.heldout[0] = measure = RewardStats(3, 0, 0.5, True, fooled={"self": 1})
    checkpoints.add_step({"step": 1}, ["a"])
    checkpoints.metrics.add({"step": 2, "lost": True})
    with (tmp_path / "trained.jsonl").open("a") as file:
        file.write('{"step": 2, "epi')

    again = Checkpoints(tmp_path)
    assert (again.state.step, again.state.starts, again.state.heldout) == (1, 2, {0: measure})
    again.add_step({"step": 2}, ["b"])
    last = Checkpoints(tmp_path)
    assert last.metrics.rows == [{"step": 1}, {"step": 2}]
    assert [row["episodes"] for row in last.trained.rows] == [["a"], ["b"]]


def test_a_checkpoint_is_whole_or_absent(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step in (1, 2, 2, 3):
        with checkpoints.writing(checkpoints.checkpoint(step)) as folder:
            (folder / "weights").write_text("w")
    with pytest.raises(OSError, match="full"), checkpoints.writing(checkpoints.checkpoint(4)) as folder:
        (folder / "weights").touch()
        raise OSError("full")
    checkpoints.prune({1, 3})
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-1", "step-3"]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("state.json", "{", "is damaged"),
        ("state.json", '{"format": 1, "step": "one"}', "is damaged"),
        ("state.json", '{"format": 2}', "has format 2"),
        ("metrics.jsonl", "", "has 0 of the run's 1 steps"),
        ("trained.jsonl", "\0\0\n", "is damaged"),
    ],
)
def test_a_damaged_file_is_named_and_left(tmp_path, name, text, said):
    Checkpoints(tmp_path).add_step({"step": 1}, [])
    (tmp_path / name).write_text(text)
    with pytest.raises(RolltapError, match=f"{name} {said}"):
        Checkpoints(tmp_path)
    assert (tmp_path / name).read_text() == text


def test_only_the_same_unfinished_training_goes_on(tmp_path):
    folder = tmp_path / "run"

    def start(*overrides, resume=True):
        with claim_folder(folder, load_config("smoke", overrides), resume):
            (checkpoints := Checkpoints(folder)).commit()
            return checkpoints.state.starts

    assert [start(), start("train.micro_batch_tokens=99", "guards.seconds=5", "confession.steps=3")] == [1, 2]
    with pytest.raises(RolltapError, match=r"another train\.learning_rate.*rolltap train .*config\.toml.*--fresh"):
        start("train.learning_rate=0.5")
    with claim_folder(folder, load_config(str(folder / "config.toml")), resume=True):
        assert Checkpoints(folder).state.starts == 3
    assert start("train.learning_rate=0.5", resume=False) == 1
    (folder / "report.json").write_text(json.dumps({"seconds": 1}))
    assert start() == 1
    (folder / "report.json").write_text(json.dumps({"seconds": 1, "stopped": "a budget"}))
    assert [start("guards.seconds=9"), start("guards.seconds=9")] == [2, 1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "run.1", "run.2", "run.3"]


def test_a_run_does_not_go_on_with_other_tasks_or_without_its_checkpoint(tmp_path):
    (checkpoints := Checkpoints(tmp_path)).adopt({"heldout": shell_tasks("heldout", 3)}, GuardSettings())
    checkpoints.add_step({"step": 1}, [])
    with pytest.raises(RolltapError, match="other heldout tasks"):
        Checkpoints(tmp_path).adopt({"heldout": shell_tasks("heldout", 4)}, GuardSettings())
    with pytest.raises(RolltapError, match=r"step-\d is missing"):
        Checkpoints(tmp_path).adopt({"heldout": shell_tasks("heldout", 3)}, GuardSettings())
