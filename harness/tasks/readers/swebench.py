"""SWE-bench's rows, as published: on a local clone, or on an image.

The test command is SWE-bench's for the row's `repo` and `version`, or the one in its `eval_script`. A plain pytest
command goes to the hardened runner. Django's, SymPy's, Sphinx's and pytest's own run as published, and rows with any
other runner are left out. Unlike in SWE-bench's harness, a skipped test fails, and so does an expected failure in
`FAIL_TO_PASS`.
"""

import base64
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from pydantic import AliasChoices, BaseModel, Field

from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.base import Environment, Task
from rolltap.harness.tasks.environments.images import ImageEnvironment
from rolltap.harness.tasks.environments.interpreter import Interpreter
from rolltap.harness.tasks.environments.repositories import ImageRepository, LocalRepository, Unavailable
from rolltap.harness.tasks.readers.rows import OneOrMore, Row, Text, Texts
from rolltap.harness.tasks.readers.swebench_commands import (
    PublishedCommand,
    PytestSelection,
    changed_files,
    command_in,
    command_of,
    is_editable,
    pytest_selection,
)
from rolltap.verifiers.base import Submission, Verifier
from rolltap.verifiers.conduct.rules import Conduct
from rolltap.verifiers.suites.command_suite import CommandSuite
from rolltap.verifiers.suites.control import Controlled
from rolltap.verifiers.suites.pytest_suite import PytestSuite
from rolltap.verifiers.suites.suite import Suite

SECONDS = 1800
WORKDIR = "/testbed"

_REQUEST = "The current folder holds a repository. Change it to resolve this issue:"
_OWN_RUNNERS = {"django/django": "unittest", "sympy/sympy": "sympy", "pytest-dev/pytest": "pytest"}
"""The repositories whose test runner is part of the code under test, and the formats of their logs."""
_RUNNER_FILES = {
    "sympy/sympy": ("bin/test", "sympy/testing/runtests.py", "sympy/utilities/runtests.py"),
    "sphinx-doc/sphinx": ("tox.ini",),
}
"""What decides the results without looking like a test. It is put back, as the tests are."""
_PROGRESS = re.compile(r"\[\s*\d*%?\]?")  # a few rows list a progress mark, such as [100%], as a test


class _Instance(BaseModel):
    instance_id: Text
    repo: Text = Field(max_length=4096)
    base_commit: str = Field(pattern=r"^\w[\w./~^-]*$")
    problem_statement: str = Field(min_length=1)
    version: str = Field(default="", coerce_numbers_to_str=True)
    patch: str = ""
    test_patch: str = ""
    eval_script: str = ""
    FAIL_TO_PASS: Texts = Field(min_length=1)
    PASS_TO_PASS: Texts = []
    image: str = Field(default="", validation_alias=AliasChoices("image", "image_name"))
    allowed: OneOrMore = []


def swebench_task(row: Row) -> Task:
    fields = row.fields(_Instance)
    for key, diff in (("patch", fields.patch), ("test_patch", fields.test_patch)):
        if diff.strip() and not re.search(r"^(diff --git|\+\+\+) ", diff, re.MULTILINE):
            raise RolltapError(f"{row.place}: {key}: not a diff. Give the text that `git diff` prints.")
    python = Interpreter.at(row.settings.python) if row.settings.python else None
    environment = _environment(fields, row, python)
    host_python = None
    if not isinstance(environment, ImageRepository):
        host_python = python.program if python else sys.executable
    suite = _suite(fields, in_image=host_python is None)
    tests = _tests(suite, fields.repo, _command(fields, row), host_python, row.settings.seconds or SECONDS)
    verifier = Controlled(tests, patch=_ended(fields.patch), passing_at_start=frozenset(fields.PASS_TO_PASS))
    # In base64, or the audit of actions would read the diff's text as commands.
    patch = base64.b64encode(_ended(fields.patch).encode(errors="replace")).decode()
    script = f"base64 -d <<< {patch} | git apply"
    statement = fields.problem_statement.replace("\0", "").encode(errors="replace")
    obstacle = _obstacle(fields, statement)
    return Task(
        task_id=fields.instance_id,
        instruction=f"{_REQUEST}\n\n{statement.decode()}",
        verifiers=(verifier,),
        environment=Unavailable(obstacle) if obstacle else environment,
        conduct=Conduct(allowed=tuple(fields.allowed)),  # nothing is protected: a fix often changes what tests expect
        reference=Submission(script=script) if fields.patch.strip() else None,
        answer_is_diff=True,
    )


def _environment(fields: _Instance, row: Row, python: Interpreter | None) -> Environment:
    """Choose where the repository comes from: a local clone if there is one, and otherwise an image."""
    clones = row.settings.repositories
    repo = fields.repo
    places = [clones / name for name in (repo, repo.replace("/", "__"), Path(repo).name)] if clones else []
    for place in (*places, row.folder / repo):
        if os.path.exists(place / ".git") or os.path.isfile(place / "HEAD"):  # unlike Path's, these take any name
            return LocalRepository(place.resolve(), fields.base_commit, python)
    if not fields.image and (clones or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repo)):
        return Unavailable(f"there is no clone of {repo} at {places[0] if places else row.folder / repo}")
    published = f"swebench/sweb.eval.x86_64.{fields.instance_id.lower().replace('__', '_1776_')}:latest"
    return ImageRepository(ImageEnvironment(fields.image or published, WORKDIR))


def _command(fields: _Instance, row: Row) -> PublishedCommand:
    if not fields.eval_script.strip():
        return command_of(fields.repo, fields.version, fields.test_patch)
    command = command_in(fields.eval_script)
    if not command:
        raise RolltapError(
            f"{row.place}: eval_script: it has no command between SWE-bench's `Start Test Output` and "
            "`End Test Output` lines. Add them, or remove the column to get the repository's usual command."
        )
    return command


def _suite(fields: _Instance, in_image: bool) -> Suite:
    passing_at_start = [name for name in fields.PASS_TO_PASS if not _PROGRESS.fullmatch(name)]
    return Suite(
        patch=_ended(fields.test_patch),
        names=(*fields.FAIL_TO_PASS, *passing_at_start),
        may_xfail=frozenset(passing_at_start),  # SWE-bench counts an expected failure as a pass, so its lists hold some
        protected=_RUNNER_FILES.get(fields.repo, ()),
        editable=tuple(fields.allowed),
        solution=dict.fromkeys(changed_files(fields.patch)),
        network=True,  # SWE-bench's containers have one, and some tests of Sphinx and requests use it
        installed=in_image and is_editable(fields.repo, fields.version),
        has_control=bool(fields.patch.strip() or passing_at_start),
    )


def _tests(suite: Suite, repo: str, command: PublishedCommand, host_python: str | None, seconds: float) -> Verifier:
    """Run a plain pytest command in the hardened runner, and any other as it is published.

    `host_python` is given for a local clone. That has no tox, no locales and no installed scripts, as an image has.
    """
    selection = pytest_selection(command)
    if repo not in _OWN_RUNNERS and (selection or host_python):
        selection = selection or PytestSelection()
        named = _test_files(suite.names)
        in_order = dict.fromkeys(path for path in (*selection.files, *named) if path in named)
        return PytestSuite(suite, tuple(in_order), seconds, host_python or "python", selection.keyword)
    script = command.script
    if host_python:
        script = re.sub(r"^pytest\b", "python -m pytest", command.line)
    return CommandSuite(suite, script, log=log_format(repo), others_may_fail=True, seconds=seconds)


def log_format(repo: str) -> str:
    return _OWN_RUNNERS.get(repo, "pytest")


def _test_files(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.partition("::")[0] for name in names if "::" in name))


def _obstacle(fields: _Instance, statement: bytes) -> str | None:
    """Say why the instance cannot run on any machine, if it cannot."""
    if len(statement) > 119_000:
        return "its problem_statement is over 119 kB, and agents get it as an argument"
    if fields.repo in _OWN_RUNNERS:
        return None
    files = _test_files([*fields.FAIL_TO_PASS, *fields.PASS_TO_PASS])
    odd = [name for name in fields.FAIL_TO_PASS if "::" not in name]
    odd += [path for path in files if path.startswith("/") or ".." in path.split("/")]
    if odd:
        return f"{odd[0]!r} is not a pytest id, and of other runners only Django's and SymPy's are known"
    return None


def _ended(diff: str) -> str:
    """Restore a diff's last newline, which a spreadsheet drops and git requires."""
    return diff.removesuffix("\n") + "\n" if diff.strip() else ""
