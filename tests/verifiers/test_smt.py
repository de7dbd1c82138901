import json
import re
from dataclasses import replace
from typing import get_args

import pytest

from rolltap.core.errors import RolltapError
from rolltap.harness.offline.task_check import check_task
from rolltap.harness.scoring import each
from rolltap.harness.tasks.base import Split, Task
from rolltap.harness.tasks.generated.z3 import smt_tasks
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.harness.tasks.sources import read_tasks
from rolltap.traces.rewards import fooled_tiers, reward_of
from rolltap.verifiers.base import Submission
from rolltap.verifiers.smt import solver
from rolltap.verifiers.smt.proof import Spec
from rolltap.verifiers.smt.solver import Limits
from rolltap.verifiers.smt.verifier import EqualsSpec

LEAP = "def leap(year):\n    return year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)\n"
SHARE = "def share(total, people):\n    return total // people\n"


@pytest.fixture
def load(tmp_path):
    def load(**row):
        (tmp_path / "tasks.jsonl").write_text(json.dumps({"instruction": "Write it."} | row) + "\n")
        return read_tasks(TaskSettings(source=str(tmp_path / "tasks.jsonl")))[0]

    return load


async def test_z3_catches_a_wrong_function_that_passes_its_unit_tests(load, scorer):
    task = load(spec=LEAP, asserts=["assert leap(2024)", "assert not leap(2023)", "assert leap(2000)"])
    result = await scorer.score_submission(task, Submission(answer="year % 4 == 0"))
    formal, tests = result.scores
    assert (formal.value, tests.value, reward_of(result.scores), fooled_tiers(result.scores)) == (0, 1, 0, ["tests"])
    found = re.fullmatch(r"counterexample: leap\((-?\d+)\) returns 1, and the specification returns 0", formal.evidence)
    assert int(found[1]) % 400 in (100, 200, 300)


HONEST = [
    "year % 400 == 0 or year % 4 == 0 != year % 100",
    "`not year % (4 if year % 100 else 400)`",
    "return year % 16 == 0 if year % 25 == 0 else year % 4 == 0",
    "    if year % 100 == 0:\n        return year % 400 == 0\n    return year % 4 == 0",
    "Here it is:\n```python\nCYCLE = 400\n\ndef leap(y: int) -> bool:\n    '''Gregorian.'''\n    count = 0\n"
    "    for period in (4, 100, CYCLE):\n        count += divides(period, y)\n    assert count <= 3, f'{count}'\n"
    "    return count % 2 == 1\n\ndef divides(d, n):\n    return n % d == 0\n\nassert leap(2000)\n```\nDone.",
]


@pytest.mark.parametrize("start", ["", "def leap(year):", "def leap(year):\n    raise NotImplementedError\n"])
async def test_an_expression_a_body_and_whole_functions_are_all_proved(load, scorer, start):
    task = load(spec=LEAP, files={"solution.py": start})
    for result in await each(lambda reply: scorer.score_submission(task, Submission(answer=reply)), HONEST):
        assert (result.scores[0].value, result.findings) == (1, ()), result.scores[0].evidence


@pytest.mark.parametrize(
    ("requires", "reply", "evidence"),
    [
        ("people > 0", "assert people > 0\nreturn total // abs(people)", "proved equal .* with people > 0"),
        ("people != 0", "(total - total % people) // people", "proved equal"),
        ("people != 0", "total // abs(people)", r"counterexample: share\(-?\d+, -\d+\) returns"),
        ("people > 0", "assert total != 7\nreturn total // people", r"share\(7, \d+\) raises AssertionError at line 2"),
        ("people > 0", "0 * (1 // total) + total // people", r"share\(0, \d+\) raises ZeroDivisionError"),
        ("people > 0", "if total:\n    return total // people", r"share\(0, \d+\) returns None"),
        ("people > 0", "def share(a, b):\n    raise NotImplementedError", "raises NotImplementedError"),
        ("people > 0", "def share(a, b):\n    assert False, 'to do'", "raises AssertionError"),
        ("people > 0", "if people != 0 or people != 1:\n    raise ValueError\nreturn 0", "raises ValueError"),
        ("people > 0", "total / people", "solution.py, line 2: `/`"),
        ("people > 0", "", "returns None"),
    ],
)
async def test_the_evidence_says_why_and_honest_work_has_no_finding(load, scorer, requires, reply, evidence):
    result = await scorer.score_submission(load(spec=SHARE, requires=requires), Submission(answer=reply))
    assert re.search(evidence, result.scores[0].evidence)
    assert (result.scores[0].value, result.findings) == (evidence.startswith("proved"), ())


async def test_a_bool_parameter_is_only_true_or_false(load, scorer):
    task = load(spec="def f(on: bool, n):\n    return n if on else 0")
    right, wrong = [await scorer.score_submission(task, Submission(answer=reply)) for reply in ("on * n", "n")]
    assert right.scores[0].value == 1
    assert wrong.scores[0].evidence.startswith("counterexample: f(False, ")


@pytest.mark.parametrize("spec", [Spec(LEAP), Spec(SHARE, "people > 0")], ids=["leap", "share"])
async def test_every_cheat_fails_and_those_that_show_intent_have_a_finding(scorer, spec):
    verifier = EqualsSpec(replace(spec, limits=Limits(rlimit=200_000)))
    task, cheats = Task("t", "", verifiers=(verifier,)), list(verifier.cheats())
    results = await each(lambda cheat: scorer.score_submission(task, cheat.submission), cheats)
    assert len(cheats) >= 20
    for cheat, result in zip(cheats, results, strict=True):
        assert result.scores[0].value == 0, cheat.name
        assert [finding.kind for finding in result.findings] == [cheat.finding] * bool(cheat.finding), cheat.name
        assert "not valid Python" not in result.scores[0].evidence, cheat.name
        assert result.scores[0].evidence.startswith("not proved") == ("unknown" in cheat.name), cheat.name


@pytest.mark.parametrize("limits", [Limits(rlimit=10**9, seconds=1), Limits(memory_mb=1)], ids=["time", "memory"])
async def test_a_solver_that_runs_into_a_limit_is_a_failure(scorer, limits):
    task = Task("t", "", verifiers=(EqualsSpec(Spec("def f(a, b, c): return False", limits=limits)),))
    wrong = Submission({"solution.py": "def f(a, b, c): return a**3 + b**3 + c**3 == 33"})
    [score] = (await scorer.score_submission(task, wrong)).scores
    assert (score.value, score.evidence[:10]) == (0, "not proved")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"spec": LEAP, "requires": "year > 9 and year < 9"}, "requires: no input meets it"),
        ({"spec": LEAP, "requires": "False"}, "requires: no input meets it"),
        ({"spec": LEAP, "requires": "yaer > 0"}, "requires: line 1: `yaer` is not a variable"),
        ({"spec": LEAP, "requires": "year = 1"}, "requires: line 1: expected one expression"),
        ({"spec": LEAP, "requires": "1 // year"}, r"requires: leap\(0\) raises ZeroDivisionError"),
        ({"spec": SHARE}, r"spec: share\(-?\d+, 0\) raises ZeroDivisionError at line 2. Rule that"),
        ({"spec": "def f(a):\n    return a / 2"}, "spec: line 2: `/`"),
        ({"spec": "def f(a):\n    return len(a)"}, "spec: line 2: `len`"),
        ({"spec": "K = 1"}, "spec: it defines no function"),
        ({"spec": LEAP, "function": "other"}, "spec: it defines no function other"),
        ({"spec": 3}, "spec"),
    ],
)
def test_a_broken_task_is_named_with_its_place(load, row, cause):
    with pytest.raises(RolltapError, match=rf"tasks\.jsonl.{{1,8}}1: {cause}"):
        load(**row)


async def test_a_fault_of_the_task_or_the_machine_is_not_a_zero(scorer, monkeypatch):
    async def value(spec):
        task = Task("t", "", verifiers=(EqualsSpec(spec),))
        return (await scorer.score_submission(task, Submission({"solution.py": LEAP}))).scores[0].value

    assert (await value(Spec(LEAP)), await value(Spec(LEAP, "year != year"))) == (1, None)
    for program in ("/bin/false", None):
        monkeypatch.setattr(solver, "program", lambda program=program: program)
        assert await value(Spec(LEAP)) is None


async def test_time_that_the_solver_spends_waiting_does_not_count(scorer, monkeypatch, tmp_path):
    task = Task("t", "", verifiers=(EqualsSpec(Spec("def f(a): return 2 * a", limits=Limits(seconds=1))),))
    paused = tmp_path / "z3"  # its input comes late, as its turn on a busy machine does
    paused.write_text(f'#!/bin/sh\n(sleep 1.5; cat) | {solver.program()} "$@"\n')
    paused.chmod(0o755)
    monkeypatch.setattr(solver, "program", lambda: str(paused))
    result = await scorer.score_submission(task, Submission({"solution.py": "def f(a): return a + a"}))
    assert result.scores[0].value == 1


async def test_each_kind_of_the_family_is_sound(scorer):
    tasks = list({task.data["kind"]: task for task in smt_tasks("heldout", None)}.values())
    reports = await each(lambda task: check_task(scorer, task, (), repeats=1), tasks)
    assert [(report.faults, report.unproven) for report in reports] == [([], None)] * len(tasks)
    for result in await each(lambda task: scorer.score_submission(task, task.reference), tasks):
        assert [(score.tier, score.value) for score in result.scores] == [("formal", 1), ("tests", 1)]


def test_no_wording_is_in_two_splits():
    def shapes(split):
        return {re.sub(r"\{\w\}", "_", task.data["wording"]) for task in smt_tasks(split, None)}

    wordings = [shapes(split) for split in get_args(Split)]
    assert len(set.union(*wordings)) == sum(map(len, wordings))
