"""What changed between two evaluations, and `rolltap eval` on stored runs."""

import numpy as np
import pytest
from typer.testing import CliRunner

from planted_run import planted_run
from rolltap.cli import app
from rolltap.core.errors import RolltapError
from rolltap.harness.rollout import recorded_metadata
from rolltap.harness.tasks.base import Task
from rolltap.traces.comparison.changes import Tally, compare
from rolltap.traces.comparison.results import Result, task_fields


def results(side, rewards, digest=None, **fields):
    return [
        Result(f"{side}-{task_id}{number}", task_id, digest, reward, "", fields)
        for task_id, values in rewards.items()
        for number, reward in enumerate(values)
    ]


def evaluate(*arguments):
    return CliRunner().invoke(app, ["eval", *map(str, arguments)], catch_exceptions=False).stdout


def test_each_task_counts_once_and_shows_the_two_episodes_that_differ_most():
    before = results("old", {"a": [0, 1, 1, 1], "b": [-2], "c": [1], "gone": [1], "broken": [1]})
    after = results("new", {"a": [1, 0], "b": [5, None], "c": [1], "broken": [None]})
    changes = compare(before, after)
    assert [(task.outcome, task.before_episode, task.after_episode) for task in changes.tasks] == [
        ("lost", "old-a1", "new-a1"),
        ("won", "old-b0", "new-b0"),
        ("tied", "old-c0", "new-c0"),
    ]
    assert Tally.of(changes.tasks) == Tally(tasks=3, before=-0.25 / 3, after=6.5 / 3, won=1, lost=1)
    assert (changes.unpaired, changes.binary) == (2, False)


def test_an_id_that_names_other_content_in_the_other_run_is_not_paired():
    changes = compare(results("old", {"1": [1]}, digest="x"), results("new", {"1": [0]}, digest="y"))
    assert (changes.tasks, changes.unpaired) == ([], 1)


def test_a_field_that_only_one_side_recorded_still_sorts_the_tasks():
    after = results("new", {"a": [1]}, kind="sum") + results("new", {"b": [0]})
    assert list(compare(results("old", {"a": [0], "b": [1]}), after).by("kind")) == [None, "sum"]


@pytest.mark.parametrize(("lost", "first"), [(3, "half"), (5, "topic")])
def test_a_field_of_many_kinds_comes_first_only_for_a_clear_regression(lost, first):
    before, after = [], []
    for task in range(150):
        fields = {"topic": str(task // 5), "half": str(task % 2), "id": str(task)}
        before += results("old", {str(task): [task < lost]}, **fields)
        after += results("new", {str(task): [task >= 100]}, **fields)
    assert compare(before, after).grouping_fields()[0] == first


def test_episodes_record_the_short_columns_of_their_task():
    row = {"level": np.int64(3), "step": "first", "long": "x" * 81, "tests": ["a"], "half": "\ud800", "none": None}
    metadata = recorded_metadata(Task("t", "Do it.", data=row, metadata={"set": "sums", "task_digest": "d"}))
    assert task_fields(metadata | {"phase": "train", "step": 2}) == {"level": "3", "step": "first", "set": "sums"}


async def test_a_stored_run_shows_its_worst_kind_first_and_a_task_side_by_side(tmp_path):
    run = await planted_run(tmp_path / "run")
    lines = [" ".join(line.split()) for line in evaluate(run).splitlines()]
    assert "lost: lookup/0, lookup/1, lookup/2" in lines and "all 16 37.5% 62.5% +25.0% 7 3" in lines
    assert lines[lines.index("kind tasks before after change won lost") + 1] == "lookup 4 75.0% 0.0% -75.0% 0 3"
    assert "assistant: found it | assistant: no idea" in " ".join(evaluate(run, "--task", "lookup/0").split())

    other = await planted_run(tmp_path / "other")
    assert "tasks: 3 won, 7 lost" in evaluate(f"{run}@heldout:0", "--against", other)
    for arguments, error in (
        ([run, "--by", "colour"], "The recorded fields are: kind, name, wording"),
        ([run, "--task", "x"], "did not both score a task 'x'"),
        ([f"{run}@validation:3"], "It has: heldout:0, heldout:kept"),
        ([f"{run}@heldout:0"], "nothing earlier to compare with"),
        ([run, "--against", "base"], "base is not a run's folder"),
        ([run, "seed=1"], "which is only read"),
        (["smoke", "--task", "x"], "--task: it reads a run"),
        (["smoke", "--by", "kind"], "Name the other with --against"),
    ):
        with pytest.raises(RolltapError, match=error):
            evaluate(*arguments)
