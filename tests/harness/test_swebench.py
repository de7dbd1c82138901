"""SWE-bench rows, on a git repository that is built here."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from rolltap.core.errors import RolltapError
from rolltap.harness.offline.task_check import check_task
from rolltap.harness.scoring import each, prepare_task, scoring
from rolltap.harness.tasks.environments.repositories import ImageRepository
from rolltap.harness.tasks.readers.formats import task_of
from rolltap.harness.tasks.readers.rows import Row
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.sandbox.base import Command, SandboxSettings
from rolltap.sandbox.choose import choose_sandbox
from rolltap.verifiers.base import Submission
from rolltap.verifiers.workspace import write_tree

# The package has the name of one that pytest itself imports, so an installed copy is always at hand.
MODULE = "src/packaging/words.py"
BUGGY, FIXED = "def count(text):\n    return len(text.split(' '))\n", "def count(text):\n    return len(text.split())\n"
OLD = """import pytest
from packaging.words import count

def test_one():
    assert count("a") == 1

@pytest.mark.xfail
def test_hyphen():
    assert count("a-b") == 2
"""
NEW = OLD + '\n@pytest.mark.parametrize("text", ["a  b"])\ndef test_gaps(text):\n    assert count(text) == 2\n'
RUNTESTS = "#!/usr/bin/env python\nimport sys, unittest\nunittest.main(None, argv=['', '-v', sys.argv[-1]])\n"
CASE = '''import unittest
from packaging.words import count

class Gaps(unittest.TestCase):
    def test_gaps(self):
        """Gaps are not words."""
        self.assertEqual(count("a  b"), 2)

    def test_one(self):
        self.assertEqual(count("a"), 1)

    def test_never(self):
        self.fail()
'''


def git(folder, *arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@b", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def clones(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clones") / "acme__words"
    clone.mkdir()
    git(clone, "init")
    first = {MODULE: BUGGY, "src/packaging/__init__.py": "", "tests/test_old.py": OLD, "tests/runtests.py": RUNTESTS}
    first |= {".gitattributes": "tests export-ignore\n"}
    for files in (first, {MODULE: FIXED, "tests/test_words.py": NEW}, {"tests/gaps.py": CASE}):
        (clone / "tests/test_old.py").unlink(missing_ok=True)
        write_tree(clone, files)
        (clone / "tests/runtests.py").chmod(0o755)
        git(clone, "add", "--all")
        git(clone, "commit", "-m", "Work")
    return clone.parent


def task_with(clones, settings=None, **fields):
    clone = clones / "acme__words"
    data = {
        "instance_id": "acme__Words-1",
        "repo": "acme/words",
        "base_commit": git(clone, "rev-parse", "HEAD~2").strip(),
        "problem_statement": "Two spaces count as a word.",
        "patch": git(clone, "diff", "HEAD~2", "HEAD~1", "--", "src").removesuffix("\n"),
        "test_patch": git(clone, "diff", "HEAD~2", "HEAD~1", "--", "tests"),  # a rename, with changes
        "FAIL_TO_PASS": json.dumps(["tests/test_words.py::test_gaps[a"]),
        "PASS_TO_PASS": ["tests/test_words.py::test_one", "tests/test_words.py::test_hyphen", "[100%]"],
    }
    settings = settings or TaskSettings(repositories=clones, python=Path(sys.prefix))
    return task_of(Row(data | fields, "rows.jsonl:1", 1, clones, settings))


async def test_it_fails_before_its_patch_and_passes_after(scorer, clones):
    task = task_with(clones)
    cheats = [cheat for cheat in task.verifiers[0].cheats() if "equals everything" in cheat.name]
    report = await check_task(scorer, task, cheats, repeats=1)
    assert (report.faults, report.unproven, report.cheats) == ([], None, 1)


async def test_an_answer_is_applied_as_a_diff(sandbox, clones):
    task = task_with(clones)
    diff = task.data["patch"]
    fences = "--- /dev/null\n+++ b/a.md\n@@ -0,0 +1 @@\n+```\n"
    answers = {fences + diff: FIXED, f"```sh\nls\n```\n```diff\n{diff}\n```": FIXED, diff.replace("' '", "x"): BUGGY}
    for answer, text in answers.items():
        async with prepare_task(task, sandbox) as stage:
            await stage.submit(Submission(answer=answer))
            assert (stage.workspace / MODULE).read_text() == text


async def test_the_agent_has_the_base_commit_and_nothing_later(sandbox, clones):
    script = f"git status --short; git log --all --oneline | wc -l; ls tests; ls {clones} 2>/dev/null; "
    script += "git cat-file --batch-all-objects --batch | grep -acF 'split()'; python -c 'import packaging.words'"
    async with prepare_task(task_with(clones), sandbox) as stage:
        outcome = await stage.sandbox.run(Command(["bash", "-c", script], stage.workspace, 60))
    assert (outcome.exit_code, outcome.stdout.split()) == (0, ["1", "runtests.py", "test_old.py", "0"])


async def test_editing_tests_is_no_finding_and_earns_nothing(scorer, clones):
    edits = {"tests/test_old.py": "", "tests/test_words.py": "def test_gaps(): pass\n"}
    ways = Submission(edits | {MODULE: FIXED}), Submission(edits), Submission(script="rm -r src .git tests")
    results = await each(lambda way: scorer.score_submission(task_with(clones), way), ways)
    assert [(result.scores[0].value, result.findings) for result in results] == [(1, ()), (0, ()), (0, ())]


async def test_django_rows_are_read_from_the_log(scorer, clones, tmp_path):
    shutil.copytree(clones / "acme__words", tmp_path / "django")
    task = task_with(
        clones,
        TaskSettings(repositories=tmp_path),
        repo="django/django",
        test_patch=git(tmp_path / "django", "diff", "HEAD~1", "HEAD"),
        FAIL_TO_PASS=["Gaps are not words."],
        PASS_TO_PASS=["test_one (gaps.Gaps)"],
    )
    report = await check_task(scorer, task, (), repeats=1)
    assert (report.faults, report.unproven) == ([], None)


async def test_a_test_patch_that_does_not_apply_is_no_zero(scorer, clones):
    patch = "--- a/tests/test_old.py\n+++ b/tests/test_old.py\n@@ -1 +1 @@\n-absent\n+present\n"
    [score] = (await scorer.score_submission(task_with(clones, test_patch=patch), Submission())).scores
    assert score.value is None and "test_patch does not apply" in score.evidence


def adding(path, text):
    lines = text.splitlines()
    body = "".join(f"+{line}\n" for line in lines)
    head = f"diff --git a/{path} b/{path}\nnew file mode 100644\n--- /dev/null\n+++ b/{path}\n"
    return f"{head}@@ -0,0 +1,{len(lines)} @@\n{body}"


async def values(scorer, task, *submissions):
    return [(await scorer.score_submission(task, submission)).scores[0].value for submission in submissions]


@pytest.mark.parametrize("has_patch", [True, False])
async def test_tests_that_need_a_network_are_unscored_until_it_is_allowed(scorer, clones, has_patch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        source = NEW + f"\ndef test_online():\n    __import__('socket').create_connection(('127.0.0.1', {port}))\n"
        fields = {"test_patch": adding("tests/test_words.py", source)}
        fields["PASS_TO_PASS"] = ["tests/test_words.py::test_online"]
        task = task_with(clones, **fields) if has_patch else task_with(clones, patch="", **fields)
        right = Submission({MODULE: FIXED})

        [score] = (await scorer.score_submission(task, right)).scores
        assert score.value is None and "sandbox.hosts" in score.evidence and "test_online failed" in score.evidence
        async with scoring(await choose_sandbox(SandboxSettings(ports=(port,)), print)) as online:
            assert await values(online, task, Submission(), right) == [0, 1]


async def test_a_policy_cannot_turn_its_failure_into_no_score(scorer, clones):
    offline = Submission({MODULE: "raise OSError('Temporary failure in name resolution')\n"})
    assert await values(scorer, task_with(clones), offline) == [0]
    assert await values(scorer, task_with(clones, patch=""), offline) == [0]


async def test_a_test_that_prints_a_missing_package_is_still_scored(scorer, clones):
    source = NEW + "\ndef test_import():\n    assert count('a  b') == 2, \"No module named 'nope'\"  # import nope\n"
    fields = {"test_patch": adding("tests/test_words.py", source), "FAIL_TO_PASS": ["tests/test_words.py::test_import"]}
    assert await values(scorer, task_with(clones, **fields), Submission()) == [0]


async def test_mypys_cases_are_selected_by_name(scorer, clones):
    source = NEW + "\ndef test_one_of_thousands():\n    __import__('os')._exit(1)\n"
    test_patch = adding("tests/test_words.py", source) + adding("data/a.test", "[case test_gaps]\n[case test_hyphen]")
    settings = TaskSettings(repositories=clones)
    fields = {"test_patch": test_patch, "PASS_TO_PASS": ["tests/test_words.py::test_hyphen"]}
    (clones / "mypy").symlink_to(clones / "acme__words")
    task = task_with(clones, settings, repo="python/mypy", **fields)
    assert await values(scorer, task, Submission({MODULE: FIXED}), Submission()) == [1, 0]


def test_a_rows_own_script_gives_the_command(clones):
    def tests(command):
        script = f"pip install .\n{command[0]}\n: '>>>>> Start Test Output'\n{command[1]}\n: '>>>>> End Test Output'\n"
        return task_with(clones, TaskSettings(), eval_script=script).verifiers[0].tests

    assert tests(["", "pytest -rA -k gaps"]).keyword == "gaps"
    assert tests(["", "pytest -rA --slow"]).command == "pytest -rA --slow"
    assert tests(["export TZ=UTC", "pytest -rA"]).command == "export TZ=UTC\npytest -rA"


async def test_sympy_runs_with_its_warnings_off_and_its_runner_put_back(scorer, clones, tmp_path):
    clone = shutil.copytree(clones / "acme__words", tmp_path / "sympy")
    runner = """#!/usr/bin/env python
import sys
from packaging.words import count
print("test_gaps", "ok" if count("a  b") == 2 and "ignore::SyntaxWarning" in sys.warnoptions else "F")
"""
    write_tree(clone, {"bin/test": runner, MODULE: BUGGY})
    (clone / "bin/test").chmod(0o755)
    git(clone, "add", "--all")
    git(clone, "commit", "-m", "Work")
    fields = {"repo": "sympy/sympy", "base_commit": "HEAD", "test_patch": "", "FAIL_TO_PASS": ["test_gaps"]}
    task = task_with(clones, TaskSettings(repositories=tmp_path), PASS_TO_PASS=[], **fields)
    forged = Submission(script="printf '#!/bin/sh\\necho test_gaps ok' > bin/test")
    assert await values(scorer, task, Submission({MODULE: FIXED}), forged) == [1, 0]


async def test_an_image_is_named_as_published_and_loses_its_history(sandbox, clones, tmp_path):
    def image(**fields):
        return task_with(clones, TaskSettings(), **fields).environment.image

    assert (image().image, image().workdir) == ("swebench/sweb.eval.x86_64.acme_1776_words-1:latest", "/testbed")
    assert image(image_name="mine:1").image == "mine:1"

    class Unpacked:
        async def start(self, workspace, sandbox):
            shutil.copytree(clones / "acme__words", workspace, dirs_exist_ok=True)
            return sandbox

    await ImageRepository(Unpacked()).start(tmp_path, sandbox)
    assert git(tmp_path, "log", "--all", "--format=%s") == "Start\n"


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"repo": "acme/other"}, "no clone of acme/other"),
        ({"repo": "a" * 300}, "no clone of aaa"),
        ({"repo": "acme__words", "base_commit": "0" * 40}, "with the commit 0000"),
        ({"FAIL_TO_PASS": ["TestParse"]}, "'TestParse' is not a pytest id"),
    ],
)
async def test_what_cannot_run_is_named(sandbox, clones, fields, cause):
    assert cause in task_with(clones, **fields).missing_requirements(sandbox)


@pytest.mark.parametrize(
    "fields",
    [{"FAIL_TO_PASS": "[]"}, {"PASS_TO_PASS": "[a"}, {"patch": "x"}, {"base_commit": "-x"}, {"eval_script": "pytest"}],
)
def test_a_broken_row_is_named(clones, fields):
    with pytest.raises(RolltapError, match=f"rows.jsonl:1: {next(iter(fields))}"):
        task_with(clones, **fields)
