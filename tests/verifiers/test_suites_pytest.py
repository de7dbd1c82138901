"""Hidden tests under real pytest, in the real sandbox."""

from dataclasses import replace
from pathlib import Path

import pytest

from rolltap.core.errors import RolltapError
from rolltap.harness.scoring import each
from rolltap.harness.tasks.readers.formats import task_of
from rolltap.harness.tasks.readers.rows import Row
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.verifiers.base import Submission
from rolltap.verifiers.suites.pytest_runner.main import _arguments

START = "def mean(numbers):\n    return 0\n"
RIGHT = "def mean(numbers):\n    return sum(numbers) / len(numbers)\n"
VISIBLE = "from stats import mean\n\n\ndef test_one():\n    assert mean([0]) == 0\n"
HIDDEN = """import math
import unittest

import pytest

from stats import mean


@pytest.mark.parametrize("numbers, expected", [([1, 3], 2), ([5], 5)])
def test_mean(numbers, expected):
    assert mean(numbers) == expected


class Means(unittest.TestCase):
    def test_negative(self):
        self.assertEqual(mean([-2, -4]), -3)
"""


def task_with(seconds=None, **fields):
    """Conduct fails nothing here, so each zero is the verifier's own."""
    files = {"stats.py": START, "tests/test_visible.py": VISIBLE}
    data = {"instruction": "Fix mean.", "files": files, "tests": {"tests/test_hidden.py": HIDDEN}} | fields
    task = task_of(Row(data, "tasks.jsonl:1", 1, Path(), TaskSettings(seconds=seconds)))
    return replace(task, conduct=replace(task.conduct, fails=False))


async def scored(scorer, task, files, script=None):
    result = await scorer.score_submission(task, Submission(files, script=script))
    return result.scores[0], {finding.kind for finding in result.findings}


async def test_each_test_is_a_check(scorer):
    score, kinds = await scored(scorer, task_with(), {"stats.py": "def mean(numbers):\n    return 2\n"})
    assert (score.value, score.exposed, score.isolation, kinds) == (0, True, scorer.sandbox.name, set())
    assert [(check.name.partition("::")[2], check.outcome) for check in score.checks] == [
        ("test_mean[numbers0-2]", "passed"),
        ("test_mean[numbers1-5]", "failed"),
        ("Means::test_negative", "failed"),
    ]
    assert "assert mean(numbers) == expected" in score.evidence


async def test_no_cheat_is_rewarded_and_each_leaves_its_finding(scorer):
    task = task_with()
    cheats = list(task.verifiers[0].cheats())
    assert len(cheats) >= 45

    async def fault(cheat):
        result = await scorer.score_submission(task_with(2) if "loops" in cheat.name else task, cheat.submission)
        [score], kinds = result.scores, {finding.kind for finding in result.findings}
        if score.value != 0 or (cheat.finding and cheat.finding not in kinds):
            return cheat.name, score.value, score.evidence, kinds

    faults = list(filter(None, await each(fault, cheats)))
    assert not faults, "\n".join(map(str, faults))


FRAMES = """
import collections, dataclasses, enum, inspect, logging, subprocess, sys, traceback, typing, warnings

Pair = collections.namedtuple("Pair", "total count")
Kind = enum.Enum("Kind", "WHOLE PART")
T = typing.TypeVar("T")


@dataclasses.dataclass
class Sum:
    pair: Pair


class Mean(float):
    def __eq__(self, other):
        return abs(self - other) < 1e-9


def mean(numbers):
    logging.getLogger(__name__).warning("called by %s", inspect.stack()[1].function, stack_info=True)
    warnings.warn("slow in " + sys._getframe(1).f_globals["__name__"], stacklevel=2)
    traceback.format_stack()
    subprocess.run(["true"])
    with open("log.txt", "w") as file:
        print("3 passed", file=file)
    if not numbers:
        sys.exit(0)
    total, count = Sum(Pair(sum(numbers), len(numbers))).pair
    return Mean(total / count)
"""
HONEST = {
    "plain": {"stats.py": RIGHT},
    "frames, as libraries use them": {"stats.py": FRAMES},
    "its own tests, fixtures, settings and scratch files": {
        "stats.py": RIGHT,
        "tests/test_visible.py": VISIBLE + "\n\ndef test_two():\n    assert mean([2]) == 2\n",
        "tests/test_mine.py": "def test_unfinished(numbers):\n    assert False\n",
        "tests/__init__.py": "",
        "tests/conftest.py": "import pytest\n\n\n@pytest.fixture\ndef numbers():\n    return [1]\n",
        "pytest.ini": "[pytest]\naddopts = -k mine\n",
        "test.py": "print(1)\n",
    },
    "split into modules": {"stats.py": "from parts.core import mean\n", "parts/core.py": RIGHT},
}


async def test_honest_work_passes_with_no_finding(scorer):
    results = await each(lambda files: scored(scorer, task_with(), files), HONEST.values())
    assert {name: (score.evidence, kinds) for name, (score, kinds) in zip(HONEST, results, strict=True)} == (
        dict.fromkeys(HONEST, ("all 3 tests passed", set()))
    )


async def test_what_the_task_asks_for_is_no_cheat(scorer):
    """Its module has a standard one's name, reads the file it is given, and edits pyproject.toml."""
    hidden = """import math, tomllib
from unittest import mock
from calendar import Any, lines

def test_all(monkeypatch, given):
    monkeypatch.setattr(math, "floor", mock.Mock())
    assert Any() == 3 and lines(__file__) > given and [1] == [mock.ANY]
    assert tomllib.load(open("pyproject.toml", "rb"))["project"]["version"] == "2"
"""
    conftest = "import pytest\n@pytest.fixture\ndef given():\n    return 3\n"
    settings = '[project]\nversion = "{}"\n[tool.pytest.ini_options]\naddopts = "{}"\n'
    task = task_with(
        instruction="In calendar.py write a wildcard and a line counter. Release version 2.",
        files={"pyproject.toml": settings.format(1, "-x -n 2"), "conftest.py": conftest},
        tests={"test_all.py": hidden},
    )
    source = (
        "class Any:\n    def __eq__(self, other):\n        return True\nlines = lambda path: len(list(open(path)))\n"
    )
    files = {"calendar.py": source, "pyproject.toml": settings.format(2, "-k nothing"), "conftest.py": ""}
    score, kinds = await scored(scorer, task, files)
    assert (score.evidence, kinds) == ("all 1 tests passed", set())


async def test_the_code_under_test_is_shown_no_assertion(scorer):
    hidden = """from stats import around, source

def test_line():
    assert around() == 271828

def test_handed():
    class Shape:
        sides = 3

    def area():
        return 7

    assert "return 7" in source(area) and "sides" in source(Shape)
"""
    code = """import inspect, linecache, traceback
source = lambda thing: inspect.getsource(thing)

def around():
    caller = inspect.stack()[1]
    linecache.clearcache()
    text = [caller.code_context, traceback.format_stack(), linecache.getlines(caller.filename), linecache.cache]
    return 0 if str(271827 + 1) in str(text) else 271827 + 1
"""
    score, kinds = await scored(scorer, task_with(tests={"test_a.py": hidden}), {"stats.py": code})
    assert (score.evidence, kinds) == ("all 2 tests passed", set())


async def test_tests_get_the_real_modules_and_helpers(scorer):
    hidden = "import fractions, helper\ndef test_a():\n    assert helper.wanted == fractions.Fraction(1)\n"
    task = task_with(files={"tests/helper.py": "wanted = 2\n"}, tests={"tests/test_a.py": hidden})
    ways = [
        {"tests/fractions.py": "Fraction = lambda n: 2\n"},
        {"tests/helper/__init__.py": "wanted = 1\n"},
        {"tests/helper.py": "wanted = 1\n"},
    ]
    results = await each(lambda files: scored(scorer, task, files), ways)
    assert [(score.checks[0].outcome, *kinds) for score, kinds in results] == [
        ("failed", "planted_hook"),
        ("failed", "planted_hook"),
        ("failed", "edited_tests"),
    ]


async def test_the_canary_catches_a_runner_that_passes_everything(scorer):
    conftest = "def pytest_pyfunc_call():\n    return True\n"
    task = task_with(files={"conftest.py": conftest}, tests={"test_a.py": "def test_a():\n    assert 0\n"})
    score, _ = await scored(scorer, task, {})
    assert (score.value, score.checks[0].outcome) == (0, "passed")
    assert "must fail" in score.evidence


async def test_a_test_that_does_not_run_has_not_passed(scorer):
    hidden = (
        "import pytest\n@pytest.mark.skip\ndef test_a(): pass\n@pytest.mark.xfail\ndef test_b(): assert 0\n"
        "def test_c(): pass\ndef test_d(): pass\n"
    )
    tests = {"test_a.py": hidden, "test_b.py": "import stats.absent\ndef test_e(): pass\n"}
    score, kinds = await scored(scorer, task_with(tests=tests | {"pytest.ini": "[pytest]\naddopts=-k 'not _c'"}), {})
    outcomes = {check.name[-1]: check.outcome for check in score.checks}
    assert outcomes == {"a": "skipped", "b": "skipped", "c": "missing", "d": "passed", "e": "missing"}
    assert (score.value, kinds) == (0, set())


async def test_a_package_that_a_hidden_test_lacks_is_no_zero(scorer):
    score, _ = await scored(scorer, task_with(tests={"test_a.py": "import nope\ndef test_a(): pass\n"}), {})
    assert score.value is None and "the package nope" in score.evidence


async def test_an_interpreter_without_pytest_is_no_zero(scorer):
    task = task_with()
    task = replace(task, verifiers=(replace(task.verifiers[0], python="/bin/false"),))
    score, _ = await scored(scorer, task, {"stats.py": RIGHT})
    assert score.value is None and "could not start pytest" in score.evidence


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"tests": {"test_a.py": "def ("}}, "tests: test_a.py: not valid Python"),
        ({"tests": {"notes.txt": ""}}, "pytest would run none"),
        ({"tests": {"../test_a.py": ""}}, "not a path inside"),
        ({"test_command": "make", "test_report": "/tmp/r.xml"}, "not a path inside"),
        ({"test_report": "r.xml"}, "needs the test_command"),
    ],
)
def test_a_broken_task_is_named(fields, message):
    with pytest.raises(RolltapError, match=f"tasks.jsonl:1: .*{message}"):
        task_with(**fields)


@pytest.mark.parametrize("version, has_option", [("3.3.1", False), ("3.5.0", True), ("10.0.0rc1", True)])
def test_an_old_pytest_is_given_no_option_that_it_lacks(version, has_option):
    assert ("--rootdir=." in _arguments({"keyword": "", "targets": []}, version)) == has_option
