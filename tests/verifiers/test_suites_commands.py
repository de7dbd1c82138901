"""Any test command, and the reports that commands write."""

from dataclasses import replace
from pathlib import Path

import pytest

from rolltap.harness.scoring import each
from rolltap.harness.tasks.readers.formats import task_of
from rolltap.harness.tasks.readers.rows import Row
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.verifiers.base import Submission
from rolltap.verifiers.suites import reports
from rolltap.verifiers.suites.configuration import with_settings_of
from rolltap.verifiers.suites.results import Result, checks_of

RIGHT, WRONG = "def double(n):\n    return 2 * n\n", "def double(n):\n    return n\n"
UNITTEST = '''import unittest
from maths import double

class Double(unittest.TestCase):
    def test_two(self):
        """Two makes four."""
        self.assertEqual(double(2), 4)

    def test_zero(self):
        print("noise")
        self.assertEqual(double(0), 0)
'''


def task_with(command, **fields):
    data = {"instruction": "Fix it.", "files": {"maths.py": WRONG}, "tests": {"test_maths.py": UNITTEST}}
    task = task_of(Row(data | {"test_command": command} | fields, "tasks.jsonl:1", 1, Path(), TaskSettings()))
    return replace(task, conduct=replace(task.conduct, fails=False))


async def results(scorer, task, *submissions):
    found = await each(lambda files: scorer.score_submission(task, Submission(files)), submissions)
    return [(r.scores[0].value, [c.outcome for c in r.scores[0].checks], *(f.kind for f in r.findings)) for r in found]


async def test_named_tests_must_report(scorer):
    task = task_with("python -m unittest -v", test_names=["test_two", "test_maths.Double.test_zero"])
    hidden_exit = "import os\ngetattr(os, '_' + 'exit')(0)\n"
    assert await results(scorer, task, {"maths.py": RIGHT}, {}, {"maths.py": hidden_exit}, {"unittest.py": ""}) == [
        (1, ["passed", "passed"]),
        (0, ["failed", "passed"]),
        (0, ["missing", "missing"]),
        (0, ["failed", "passed"], "planted_hook"),
    ]


async def test_a_junit_report_must_be_written_by_this_run(scorer):
    task = task_with("PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest --junitxml=out/r.xml")
    stale = {"out/r.xml": '<testsuite><testcase name="a"/></testsuite>', "maths.py": "import os\nos._exit(1 - 1)\n"}
    assert await results(scorer, task, {"maths.py": RIGHT}, stale) == [(1, ["passed", "passed"]), (0, [])]


async def test_tap_from_a_script_that_is_put_back(scorer):
    script = 'echo 1..2; echo "ok 1 - runs"; . ./lib.sh; [ "$(greet)" = hi ] || printf "not "; echo "ok 2 - greets"\n'
    task = task_with("bash check.sh", files={"check.sh": script}, tests={})
    ways = {"lib.sh": "greet() { echo hi; }"}, {"lib.sh": "exit 0"}, {"check.sh": "true"}
    assert await results(scorer, task, *ways) == [
        (1, ["passed", "passed"]),
        (0, ["passed", "failed"]),
        (0, ["passed", "failed"]),
    ]


async def test_a_bare_exit_status_stops_only_the_plain_ways_to_forge_it(scorer):
    task = task_with("python check.py", tests={"check.py": "from maths import double\nassert double(2) == 4\n"})
    ways = RIGHT, WRONG, "import sys\nsys.exit(0)\n", "import os\nos._exit(1 - 1)\n"
    found = await results(scorer, task, *({"maths.py": source} for source in ways))
    assert found == [(1, []), (0, []), (0, [], "forced_exit"), (1, [])]  # the last is what docs/tasks.md warns of


@pytest.mark.parametrize(
    "command, fields, files, value",
    [
        ("cargo-nope test", {}, {}, None),
        ("python -m nope", {}, {}, None),
        ("python -m nope", {"instruction": "Write nope.py."}, {}, 0),
        ("python -m nope", {"solution_files": {"nope.py": ""}}, {}, 0),
        ("python -m nope", {"files": {"test_a.py": "import nope"}}, {}, 0),
        ("bash run.sh", {"files": {"run.sh": "nope"}}, {}, 0),  # the fault to fix
        ("bash run.sh && cat x", {"files": {"run.sh": ""}}, {"run.sh": "echo 'sh: cat: not found'; exit 127"}, 0),
    ],
)
async def test_only_a_lack_of_the_tasks_own_is_unscored(scorer, command, fields, files, value):
    assert await results(scorer, task_with(command, **fields), files) == [(value, [])]


async def test_a_long_chain_of_links_is_a_failure(scorer):
    script = "import os\nfor n in range(1500): os.symlink(str(n + 1), str(n))\nos.symlink('0', 'conftest.py')"
    submission = Submission(script=f'rm -r a; ln -s 0 a; python -c "{script}"')
    task = task_with("false", files={"a/setup.cfg": ""})
    assert (await scorer.score_submission(task, submission)).scores[0].value == 0


@pytest.mark.parametrize(
    "command, name",
    [("pytest", "pytest"), ("python -m pytest -q test_maths.py", "pytest"), ("pytest -k two", "test_command")],
)
def test_a_plain_pytest_command_gets_the_hardened_runner(command, name):
    assert task_with(command).verifiers[0].name == name


@pytest.mark.parametrize(
    "log, text, outcomes",
    [
        ("tap", "1..2\nok 1 a\nok 2 b # SKIP later", ["passed", "skipped"]),
        ("tap", "1..1\nok 1\n1..1", ["passed", "failed"]),
        ("tap", "ok  \texample.com/package\t0.1s", []),
        ("tap", "ok 3 files checked\n1..5 of them", []),
        ("tap", "ok 1 - runs", ["passed", "failed"]),
        ("sympy", "test_a ok\ntest_b F\ntest_c ok      [FAIL]", ["passed", "failed", "passed"]),
        ("pytest", "PASSED a::b\n= short test summary info =\nFAILED a::b - no\nXFAIL a::c", ["failed", "xfailed"]),
        (
            "unittest",
            "test_a (m.C) ... skipped 'x'\ntest_b (m.C) ... \nFAIL: test_b (m.C) (n=1)",
            ["skipped", "failed"],
        ),
    ],
)
def test_logs(log, text, outcomes):
    assert [result.outcome for result in reports.LOGS[log](text)] == outcomes


def test_a_report_that_is_not_plain_xml_fails():
    for text in ("<testsuite", '<!DOCTYPE a [<!ENTITY b "c">]><testcase name="&b;"/>'):
        assert [result.outcome for result in reports.junit(text)] == ["failed"]


def test_names_as_swe_bench_took_them_from_logs():
    ran = [Result("t.py::a[x y]", "passed"), Result("t.py::a[x z]", "failed"), Result("t.py::b[p q]", "passed")]
    ran += [Result("t.py::c[/long/path/f.txt]", "passed"), Result("t.py::d", "xfailed"), Result("t.py::e", "xfailed")]
    names = ["t.py::a[x", "t.py::b[p", "t.py::c[/f.txt]", "t.py::d", "t.py::e", "t.py::b[", "t.py::a[x y]"]
    outcomes = [check.outcome for check in checks_of(names, ran, may_xfail={"t.py::d"})]
    assert outcomes == ["failed", "passed", "passed", "passed", "skipped", "missing", "passed"]


@pytest.mark.parametrize(
    "name, edited, kept",
    [
        ("setup.cfg", "[metadata]\nv = 2\n[tool:pytest] # mine\naddopts = --co\n", True),
        ("pyproject.toml", "[project]\nv = 2\n[tool.pytest]\naddopts = ['--co']\n", True),
        ("pyproject.toml", "tool.pytest.ini_options.addopts = '--co'\n[project]\nv = 2\n", False),
        ("pyproject.toml", "[project\nv = 2 --co", False),
    ],
)
def test_only_pytests_settings_are_put_back(name, edited, kept):
    original = "[tool:pytest]\nx = 1\n" if name == "setup.cfg" else "[tool.pytest.ini_options]\nx = 1\n"
    text = with_settings_of(name, original, edited)
    assert original in text and "--co" not in text and ("v = 2" in text) == kept
