"""Our commands and our reading of logs, beside the `swebench` package's. Version 5 has parsers, but no commands."""

import importlib
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest

from rolltap.harness.tasks.readers.formats import task_of
from rolltap.harness.tasks.readers.rows import Row
from rolltap.harness.tasks.readers.swebench_commands import command_in, command_of
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.verifiers.base import Attempt, VerifierContext
from rolltap.verifiers.suites.command_suite import CommandSuite
from rolltap.verifiers.suites.pytest_suite import PytestSuite
from rolltap.verifiers.suites.reports import LOGS
from rolltap.verifiers.suites.results import checks_of
from rolltap.verifiers.suites.suite import Suite

FOLDERS = {version: Path(__file__).parents[2] / "build" / f"swebench-{version}" for version in ("4.1.0", "5.0.2")}
pytestmark = pytest.mark.skipif(
    not all(folder.exists() for folder in FOLDERS.values()),
    reason="`make build/swebench-4.1.0 build/swebench-5.0.2` fetches the package",
)

ON_PYTEST = (
    *("astropy/astropy", "matplotlib/matplotlib", "mwaskom/seaborn", "pallets/flask", "psf/requests"),
    *("pydata/xarray", "pylint-dev/pylint", "pytest-dev/pytest", "scikit-learn/scikit-learn", "sphinx-doc/sphinx"),
)
VERIFIED = (*ON_PYTEST, "django/django", "sympy/sympy")
CHANGED = ("tests/b/test_z.py", "tests/test_a.py", "tests/b/data.json", "tests/b/list.txt", "tests/roots/index.rst")
TEST_PATCH = "".join(
    f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-a\n+export A=b\n" for path in CHANGED
)


@cache
def package(version):
    """Import the parts that decide a score. The package's own `__init__` would import Modal and Docker."""
    modules = {name: MagicMock() for name in ("datasets", "dotenv", "unidiff")}
    for name in ("swebench", "swebench.harness"):
        modules[name] = ModuleType(name)
        modules[name].__path__ = [str(FOLDERS[version].joinpath(*name.split(".")))]
    importlib.import_module("requests")  # first, since what is imported below is forgotten
    with patch.dict(sys.modules, modules):
        return SimpleNamespace(
            parsers=importlib.import_module("swebench.harness.log_parsers.python").MAP_REPO_TO_PARSER_PY,
            grading=importlib.import_module("swebench.harness.grading"),
            scripts=sys.modules.get("swebench.harness.test_spec.python"),
        )


def verifier_of(row):
    fields = {"instance_id": "a__b-1", "problem_statement": "Fix it.", "FAIL_TO_PASS": ["tests/test_a.py::test"]}
    fields["PASS_TO_PASS"] = ["tests/b/test_z.py::test"]
    return task_of(Row(fields | row, "rows.jsonl:1", 1, Path("/nowhere"), TaskSettings())).verifiers[0].tests


@pytest.mark.parametrize("repo", VERIFIED)
def test_the_command_is_the_packages_in_every_version(repo):
    scripts = package("4.1.0").scripts
    versions = scripts.MAP_REPO_VERSION_TO_SPECS[repo]
    assert len(versions) >= 4
    for version, specs in versions.items():
        row = {"repo": repo, "version": version, "base_commit": "abc", "test_patch": TEST_PATCH}
        lines = scripts.make_eval_script_list_py(row, specs, "testbed", "/testbed", "abc", TEST_PATCH)
        line = lines[lines.index(f": '{scripts.START_TEST_OUTPUT}'") + 1]
        exports = {line for line in lines if line.startswith("export ")}

        ours = command_of(repo, version, TEST_PATCH)
        assert ours.line == line
        assert set(ours.script.split("\n")) == {line, *exports}
        assert command_in("\n".join(lines)) == ours  # as a row of version 5 carries it

        tests = verifier_of(row)
        assert tests.suite.installed == (" -e " in specs["install"])
        if isinstance(tests, CommandSuite):
            assert tests.command == ours.script
        else:  # the hardened pytest, on the files that hold listed tests, in the published order
            assert line.startswith("pytest ") and not exports
            assert [*tests.targets, "tests/roots/index.rst"] == shlex.split(line)[-3:]


PYTEST_FILE = """import enum
import unittest

import pytest

MouseButton = enum.Enum("MouseButton", "LEFT RIGHT")

@pytest.mark.parametrize("text", ["plain", "two words", "a - b", "x[0]", "/long/path/file.txt", "é", "bad", "bad too"])
def test_text(text):
    print("some output")
    assert not text.startswith("bad"), "it - failed"

@pytest.mark.parametrize("button", MouseButton)
def test_button(button):
    assert button is MouseButton.LEFT

@pytest.fixture
def broken_before():
    raise OSError

@pytest.fixture
def broken_after():
    yield
    raise OSError

def test_setup(broken_before): pass
def test_teardown(broken_after): pass
def test_skip(): pytest.skip()

@pytest.mark.xfail
def test_xfail(): assert False

class TestCase(unittest.TestCase):
    def test_good(self): pass
    def test_bad(self): self.fail()
"""
UNITTEST_FILE = '''import sys
import unittest

class Case(unittest.TestCase):
    def test_good(self): pass
    def test_bad(self): self.fail()
    def test_error(self): raise OSError
    def test_noisy(self): print("a warning\\nof two lines", file=sys.stderr)
    def test_skip(self): self.skipTest("later")
    def test_good_docstring(self):
        """A docstring (with brackets) names it."""
    def test_bad_docstring(self):
        """So does this one."""
        self.fail()
'''
OLD_UNITTEST_LOG = """test_parts (m.Case)
Every part holds. ... test_next (m.Case) ... ok
test_last (m.Case) ... Testing against Django installed in '/testbed/django'
System check identified no issues (0 silenced).
ok

FAIL: test_parts (m.Case) (part=1)
Every part holds.
"""
OLD_PYTEST_LOG = "t.py::test_a PASSED\nt.py::TestB::()::test_b[1] FAILED\nt.py::test_c SKIPPED\n== 1 failed ==\n"
SYMPY_LOG = """sympy/core/tests/test_a.py[6]
test_good ok
test_bad F
test_error E
test_known f
test_slow Slow w
test_last ok                     [FAIL]
"""


def assert_agree(checks, log, repo, version):
    """Check that the tests that the package finds in a log are those that passed for us."""
    statuses = package(version).parsers[repo](log, None)
    theirs = {name: package(version).grading.test_passed(name, statuses) for name in statuses}
    if "test_a.py::test_teardown" in theirs:  # seaborn's parser, and one of version 5's, miss its ERROR line. We do not
        theirs["test_a.py::test_teardown"] = False
    assert set(theirs.values()) == {True, False}
    assert {name: checks[name] == "passed" for name in theirs} == theirs


def names_in(log, repo):
    return [name for version in FOLDERS for name in package(version).parsers[repo](log, None)]


def outcomes(names, log, kind):
    return {check.name: check.outcome for check in checks_of(names, list(LOGS[kind](log)), may_xfail=names)}


def output_of(folder, *arguments):
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "LANG": "C.UTF-8"}
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(
        command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout


async def test_pytests_results_are_the_packages(sandbox, tmp_path):
    (tmp_path / "test_a.py").write_text(PYTEST_FILE)
    logs = dict.fromkeys(ON_PYTEST, output_of(tmp_path, "pytest", "-rA"))
    logs["sphinx-doc/sphinx"] = logs["astropy/astropy"] = output_of(tmp_path, "pytest", "-rA", "--color=yes")
    names = tuple(name for repo, log in logs.items() for name in names_in(log, repo))

    suite = Suite(hidden={"test_a.py": PYTEST_FILE}, names=names, may_xfail=frozenset(names))
    attempt = Attempt("task", "Fix it.", {}, "", workspace=tmp_path, start=tmp_path)
    verdict = await PytestSuite(suite, ("test_a.py",)).verify(attempt, VerifierContext(sandbox))
    hardened = {check.name: check.outcome for check in verdict.score.checks}
    for repo, log in logs.items():
        for version in FOLDERS:
            assert_agree(hardened, log, repo, version)
            assert_agree(outcomes(names, log, "pytest"), log, repo, version)


@pytest.mark.parametrize("version", FOLDERS)
def test_the_other_logs_are_read_as_the_package_reads_them(version, tmp_path):
    (tmp_path / "test_a.py").write_text(UNITTEST_FILE)
    for repo, kind, log in [
        ("django/django", "unittest", output_of(tmp_path, "unittest", "-v")),
        ("sympy/sympy", "sympy", SYMPY_LOG),
        ("astropy/astropy", "pytest", OLD_PYTEST_LOG),
    ]:
        assert_agree(outcomes(names_in(log, repo), log, kind), log, repo, version)


@pytest.mark.parametrize("version", FOLDERS)
def test_a_failed_subtest_does_not_take_the_next_tests_result(version):
    statuses = package(version).parsers["django/django"](OLD_UNITTEST_LOG, None)
    names = ["Every part holds.", "test_parts (m.Case)", "test_last (m.Case)"]
    theirs = [package(version).grading.test_passed(name, statuses) for name in names]
    ours = [outcome == "passed" for outcome in outcomes(names, OLD_UNITTEST_LOG, "unittest").values()]
    assert ours == theirs == [False, False, True]
