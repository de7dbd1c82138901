"""SWE-bench rows, on a git repository that is built here."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rolltap.core.errors import RolltapError
from rolltap.harness.offline.task_check import check_task
from rolltap.harness.scoring import each, prepare_task
from rolltap.harness.tasks.environments.repositories import ImageRepository
from rolltap.harness.tasks.readers.formats import task_of
from rolltap.harness.tasks.readers.rows import Row
from rolltap.harness.tasks.settings import TaskSettings
from rolltap.sandbox.base import Command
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
RUNTESTS = "import sys, unittest\nunittest.main(None, argv=['', '-v', sys.argv[-1]])\n"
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
    "fields", [{"FAIL_TO_PASS": "[]"}, {"PASS_TO_PASS": "[a"}, {"patch": "x"}, {"base_commit": "-x"}]
)
def test_a_broken_row_is_named(clones, fields):
    with pytest.raises(RolltapError, match=f"rows.jsonl:1: {next(iter(fields))}"):
        task_with(clones, **fields)
