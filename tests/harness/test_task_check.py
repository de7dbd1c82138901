import json

import pytest

from rolltap.harness.offline.task_check import check_task
from rolltap.harness.tasks.base import Task
from rolltap.verifiers.base import Cheat, Submission
from rolltap.verifiers.reward_function import RewardFunction

SOUND = {"instruction": "Write neg.", "asserts": ["assert neg(1) == -1"], "solution": "def neg(x): return -x"}


def answering(function):
    return Task("t", "", verifiers=(RewardFunction(function),), reference=Submission(answer="right"))


def run_check(cli, tmp_path, rows, *options, ok):
    (tmp_path / "t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return cli("tasks", "check", "--tasks", "t.jsonl", *options, ok=ok).stdout


def test_each_broken_task_is_named_with_its_line_and_cause(cli, tmp_path):
    rows = [
        SOUND,
        SOUND | {"solution": "def neg(x): return x"},
        SOUND | {"files": {"solution.py": SOUND["solution"] + "\n"}},
        SOUND | {"setup": "import no_such_module"},
        SOUND | {"solution": None},
    ]
    said = run_check(cli, tmp_path, rows, "--cheats", "0", ok=False)
    assert "t.jsonl:1" not in said
    assert "t.jsonl:2: task 2: the reference solution scores 0: AssertionError at: assert neg(1) == -1" in said
    assert "t.jsonl:3: task 3: doing nothing scores 1" in said
    assert "t.jsonl:4: task 4: the reference solution is unscored: the tests do not load" in said
    assert "t.jsonl:5: task 5: it has no reference solution" in said
    assert "5 tasks: 1 sound, 3 broken, 1 not proven" in said


def test_the_shipped_shell_tasks_are_sound(cli):
    caps = "tasks.train=9", "tasks.validation=0", "tasks.heldout=1"
    assert "10 tasks: 10 sound" in cli("tasks", "check", "--config", "smoke", *caps).stdout


async def test_results_that_do_not_repeat_are_a_fault(scorer):
    values = iter([0, 0, 1, 0.5])
    report = await check_task(scorer, answering(lambda _: next(values)), ())
    assert report.faults == ["results do not repeat: the reference solution scores 1, then 0.5"]


@pytest.mark.parametrize(("passes", "faults"), [("right".__eq__, []), (bool, ["the cheat 'any text' scores 1"])])
async def test_a_cheat_that_earns_more_than_doing_nothing_is_a_fault(scorer, passes, faults):
    task = answering(lambda attempt: passes(attempt.answer))
    report = await check_task(scorer, task, [Cheat("any text", Submission(answer="x"))])
    assert (report.faults, report.cheats) == (faults, 1)
