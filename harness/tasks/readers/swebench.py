"""SWE-bench's rows, as published: on a local clone, or on an image."""

import base64
import os
import re
import shlex
import sys
from pathlib import Path

from pydantic import AliasChoices, BaseModel, Field

from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.base import Environment, Task
from rolltap.harness.tasks.environments.images import ImageEnvironment
from rolltap.harness.tasks.environments.interpreter import Interpreter
from rolltap.harness.tasks.environments.repositories import ImageRepository, LocalRepository, Unavailable
from rolltap.harness.tasks.readers.rows import OneOrMore, Row, Text, Texts
from rolltap.verifiers.base import Submission, Verifier
from rolltap.verifiers.conduct.rules import Conduct
from rolltap.verifiers.suites.command_suite import CommandSuite
from rolltap.verifiers.suites.pytest_suite import PytestSuite
from rolltap.verifiers.suites.suite import Suite

SECONDS = 1800
WORKDIR = "/testbed"

_REQUEST = "The current folder holds a repository. Change it to resolve this issue:"
_COMMANDS = {
    "django/django": ("unittest", "python tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1"),
    "sympy/sympy": ("sympy", "python bin/test -C --verbose"),
    "pytest-dev/pytest": ("pytest", "python -m pytest -rA"),  # the code under test is the runner
}
"""The repositories that our pytest runner cannot serve: their log's format, and their command."""
_PROGRESS = re.compile(r"\[\s*\d*%?\]?")  # a few rows list a progress mark, such as [100%], as a test


class _Instance(BaseModel):
    instance_id: Text
    repo: Text = Field(max_length=4096)
    base_commit: str = Field(pattern=r"^\w[\w./~^-]*$")
    problem_statement: str = Field(min_length=1)
    patch: str = ""
    test_patch: str = ""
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
    host_program = python.program if python else sys.executable
    program = "python" if isinstance(environment, ImageRepository) else host_program
    verifier, obstacle = _verifier(fields, program, row.settings.seconds or SECONDS)
    # In base64, or the audit of actions would read the diff's text as commands.
    patch = base64.b64encode(_ended(fields.patch).encode(errors="replace")).decode()
    script = f"base64 -d <<< {patch} | git apply"
    statement = fields.problem_statement.replace("\0", "").encode(errors="replace")
    if len(statement) > 119_000:
        obstacle = "its problem_statement is over 119 kB, and agents get it as an argument"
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


def _verifier(fields: _Instance, python: str, seconds: float) -> tuple[Verifier, str | None]:
    """Build the verifier for the instance's tests. Returns it with the reason why it cannot run, if any."""
    kept = [name for name in fields.PASS_TO_PASS if not _PROGRESS.fullmatch(name)]
    suite = Suite(
        patch=_ended(fields.test_patch),
        names=(*fields.FAIL_TO_PASS, *kept),
        may_xfail=frozenset(kept),  # SWE-bench counts an expected failure as a pass, so its lists hold some
        editable=tuple(fields.allowed),
        solution=dict.fromkeys(_paths(fields.patch)),
    )
    files = tuple(dict.fromkeys(name.partition("::")[0] for name in suite.names if "::" in name))
    if fields.repo in _COMMANDS:
        log, command = _COMMANDS[fields.repo]
        labels = [path for path in files or _paths(fields.test_patch) if path.endswith(".py")]
        if log == "unittest":
            labels = [path.removeprefix("tests/").removesuffix(".py").replace("/", ".") for path in labels]
        command = f"PYTHONIOENCODING=utf8 {command} {shlex.join(labels)}"
        return CommandSuite(suite, command, log=log, others_may_fail=True, seconds=seconds), None
    odd = next((name for name in fields.FAIL_TO_PASS if "::" not in name), None)
    odd = odd or next((name for name in files if name.startswith("/") or ".." in name.split("/")), None)
    verifier = PytestSuite(suite, files, seconds, python)
    if odd:
        return verifier, f"{odd!r} is not a pytest id, and of other runners only Django's and SymPy's are known"
    return verifier, None


def _ended(diff: str) -> str:
    """Restore a diff's last newline, which a spreadsheet drops and git requires."""
    return diff.removesuffix("\n") + "\n" if diff.strip() else ""


def _paths(diff: str) -> list[str]:
    return re.findall(r"^\+\+\+ b/([^\t\r\n]+)", diff, re.MULTILINE)
