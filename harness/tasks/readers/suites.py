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
    fields = row.fields(_Tests)
    hidden, start = _normal(fields.tests), _normal(task.files)
    reference = _normal(task.reference.files if task.reference else {})
    conduct = task.conduct
    editable = conduct.allowed
    visible = [
        path for path in start if looks_like_test(path) and path not in reference and not matches(path, editable)
    ]
    if not (said := row.data.get("protected") is not None):
        guarded = (path for path in visible if not path.endswith("conftest.py"))  # it is put back, and audited apart
        conduct = replace(conduct, protected=tuple(map(glob.escape, guarded)))
    tests = {path: start[path] for path in visible} | hidden
    image = bool(row.data.get("image"))
    python = Interpreter.at(row.settings.python) if row.settings.python and not image else None
    ours = not (image or python)  # another Python has other packages, and may have another syntax
    solution = {
        path: start.get(path, None if image else "")
        for path in (*_under_test(tests, start | reference, ours), *reference)
        if path not in tests and not matches(path, conduct.protected)
    }
    suite = Suite(hidden, "", tuple(fields.test_names), frozenset(), conduct.protected, editable, solution, said)
    suite = replace(suite, guessed=frozenset(solution.keys() - start.keys() - reference.keys()))
    seconds = row.settings.seconds or SECONDS

    verifier: Verifier
    targets = _targets(fields.test_command, tests) if fields.test_command else _hidden_targets(hidden, row)
    if targets and not fields.test_report:
        for path in targets if ours else ():
            row.python(tests[path], f"tests: {path}")
        verifier = PytestSuite(
            suite, targets, seconds, python.program if python else sys.executable if ours else "python"
        )
    elif command := fields.test_command:
        report = fields.test_report or next(iter(_JUNIT.findall(command)), None)
        if report and (report.startswith("/") or ".." in report.split("/") or not PurePosixPath(report).parts):
            raise RolltapError(f"{row.place}: test_report: {report!r} is not a path inside the workspace")
        scripts = tuple(glob.escape(path) for path in _scripts(command, start) if path not in solution)
        verifier = CommandSuite(replace(suite, protected=suite.protected + scripts), command, report, seconds=seconds)
    else:
        raise RolltapError(f"{row.place}: test_report: it needs the test_command that writes it")
    return replace(task, verifiers=(*task.verifiers, verifier), conduct=conduct, environment=task.environment or python)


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
    """The files that a plain pytest command would run, so that the hardened runner can take its place."""
    if not (found := _PYTEST.fullmatch(command.strip())):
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
    """The starting files that decide what the command runs."""
    try:
        words = [str(PurePosixPath(word)) for word in shlex.split(command)]
    except ValueError:
        words = command.split()
    yield from (word for word in words if word in start and re.search(r"test|check", word))
    yield from (name for tool, name in (("make", "Makefile"), ("npm", "package.json")) if tool in words)


def _under_test(tests: dict[str, str], files: dict[str, str], ours: bool) -> Iterator[str]:
    """The files that the tests import: those that the task has, and those that the agent is to write."""
    for source in (text for path, text in tests.items() if path.endswith(".py")):
        for module, names in imports_in(source):
            stem, top = module.replace(".", "/"), module.partition(".")[0]
            ends = (".py", "/__init__.py", *(f"/{name}.py" for name in names))
            places = [str(PurePosixPath(root, stem + end)) for root in ROOTS for end in ends]
            if found := [place for place in places if place in files]:
                yield from found
            elif ours and not _installed(top) and not any(re.search(rf"(^|/){top}[./]", path) for path in tests):
                yield f"{stem}.py"


def _installed(module: str) -> bool:
    return module in sys.stdlib_module_names or module in sys.modules or find_spec(module) is not None
