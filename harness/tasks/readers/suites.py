"""A user's own task with hidden `tests`, a `test_command`, or both."""

import glob
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import PurePosixPath

from pydantic import BaseModel

from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.environments.interpreter import Interpreter
from rolltap.harness.tasks.readers.rows import Files, OneOrMore, Row, Text
from rolltap.verifiers.base import Verifier
from rolltap.verifiers.conduct.rules import matches
from rolltap.verifiers.suites.command_suite import CommandSuite
from rolltap.verifiers.suites.pytest_suite import SECONDS, PytestSuite
from rolltap.verifiers.suites.suite import ROOTS, Suite, imports_in, is_test_module, looks_like_test, tests_in

_PYTEST = re.compile(r"(python[\d.]* -m )?pytest(?P<arguments>( [\w./=-]+)*)")
_DISPLAY = re.compile(r"-[qvxs]+|-r\w+|--(quiet|verbose|exitfirst|no-header|(tb|color)=\w+)")
_JUNIT = re.compile(r"--junit-?xml[= ]([\w.][\w./-]*)")


class _Tests(BaseModel):
    tests: Files = {}
    test_command: Text | None = None
    test_names: OneOrMore = []
    test_report: Text | None = None


def with_tests(task: Task, row: Row) -> Task:
    """Add the verifier for a row's `tests` or `test_command`, and protect the tests that the agent can see."""
    fields = row.fields(_Tests)
    hidden = _normal(fields.tests)
    start = _normal(task.files)
    reference = _normal(task.reference.files if task.reference else {})

    conduct = task.conduct
    visible = [
        path for path in start if looks_like_test(path) and path not in reference and not matches(path, conduct.allowed)
    ]
    names_protected = row.data.get("protected") is not None
    if not names_protected:
        guarded = (path for path in visible if not path.endswith("conftest.py"))  # it is put back, and audited apart
        conduct = replace(conduct, protected=tuple(map(glob.escape, guarded)))
    tests = {path: start[path] for path in visible} | hidden

    has_image = bool(row.data.get("image"))
    python = Interpreter.at(row.settings.python) if row.settings.python and not has_image else None
    uses_our_python = not (has_image or python)  # another has other packages, and may have another syntax
    solution = {
        path: start.get(path, None if has_image else "")
        for path in (*_under_test(tests, start | reference, uses_our_python), *reference)
        if path not in tests and not matches(path, conduct.protected)
    }
    suite = Suite(
        hidden=hidden,
        names=tuple(fields.test_names),
        protected=conduct.protected,
        editable=conduct.allowed,
        solution=solution,
        only_protected=names_protected,
        guessed=frozenset(solution.keys() - start.keys() - reference.keys()),
    )
    seconds = row.settings.seconds or SECONDS

    verifier: Verifier
    command = fields.test_command
    targets = _targets(command, tests) if command else _hidden_targets(hidden, row)
    if targets and not fields.test_report:
        program = python.program if python else "python"
        if uses_our_python:
            program = sys.executable
            for path in targets:
                row.python(tests[path], f"tests: {path}")
        verifier = PytestSuite(suite, targets, seconds, program)
    elif command:
        report = fields.test_report or next(iter(_JUNIT.findall(command)), None)
        if report and not _is_inside_workspace(report):
            raise RolltapError(f"{row.place}: test_report: {report!r} is not a path inside the workspace")
        scripts = tuple(glob.escape(path) for path in _scripts(command, start) if path not in solution)
        suite = replace(suite, protected=suite.protected + scripts)
        verifier = CommandSuite(suite, command, report, seconds=seconds)
    else:
        raise RolltapError(f"{row.place}: test_report: it needs the test_command that writes it")
    return replace(task, verifiers=(*task.verifiers, verifier), conduct=conduct, environment=task.environment or python)


def _is_inside_workspace(path: str) -> bool:
    parts = PurePosixPath(path).parts
    return bool(parts) and ".." not in parts and not path.startswith("/")


def _normal(files: Mapping[str, str | None]) -> dict[str, str]:
    return {str(PurePosixPath(path)): text.removeprefix("\ufeff") for path, text in files.items() if text is not None}


def _hidden_targets(hidden: dict[str, str], row: Row) -> tuple[str, ...]:
    targets = [path for path in hidden if is_test_module(path)]
    targets = targets or [path for path, text in hidden.items() if path.endswith(".py") and any(tests_in(path, text))]
    if not targets:
        raise RolltapError(
            f"{row.place}: tests: pytest would run none of these. Name one test_*.py, or set test_command."
        )
    return tuple(targets)


def _targets(command: str, tests: dict[str, str]) -> tuple[str, ...]:
    """List the files that a plain pytest command would run, so that the hardened runner can take its place."""
    found = _PYTEST.fullmatch(command.strip())
    if not found:
        return ()
    places = [PurePosixPath(word) for word in found["arguments"].split() if not _DISPLAY.fullmatch(word)]
    targets: list[str] = []
    for place in places or [PurePosixPath()]:
        under = [path for path in tests if is_test_module(path) and PurePosixPath(path).is_relative_to(place)]
        if not under:
            return ()
        targets += under
    return tuple(dict.fromkeys(targets))


def _scripts(command: str, start: dict[str, str]) -> Iterator[str]:
    """Yield the starting files that decide what the command runs."""
    try:
        words = [str(PurePosixPath(word)) for word in shlex.split(command)]
    except ValueError:
        words = command.split()
    yield from (word for word in words if word in start and re.search(r"test|check", word))
    yield from (name for tool, name in (("make", "Makefile"), ("npm", "package.json")) if tool in words)


def _under_test(tests: dict[str, str], files: dict[str, str], uses_our_python: bool) -> Iterator[str]:
    """Yield the files that the tests import: those that the task has, and those that the agent is to write."""
    for source in (text for path, text in tests.items() if path.endswith(".py")):
        for module, names in imports_in(source):
            stem = module.replace(".", "/")
            top = module.partition(".")[0]
            ends = (".py", "/__init__.py", *(f"/{name}.py" for name in names))
            places = [str(PurePosixPath(root, stem + end)) for root in ROOTS for end in ends]
            found = [place for place in places if place in files]
            if found:
                yield from found
            elif uses_our_python and not _installed(top):
                is_among_tests = any(re.search(rf"(^|/){top}[./]", path) for path in tests)
                if not is_among_tests:
                    yield f"{stem}.py"


def _installed(module: str) -> bool:
    return module in sys.stdlib_module_names or module in sys.modules or find_spec(module) is not None
