"""Make the copy of a workspace in which tests run: the agent's work, and the task's tests and their configuration."""

import asyncio
import os
import re
import stat
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rolltap.sandbox.paths import scratch_folder
from rolltap.traces.types import Finding
from rolltap.verifiers.base import Attempt
from rolltap.verifiers.conduct.rules import matches
from rolltap.verifiers.suites.configuration import SHARED, with_settings_of
from rolltap.verifiers.suites.patches import apply_over
from rolltap.verifiers.suites.results import clean
from rolltap.verifiers.suites.suite import ROOTS, Suite, imports_in, looks_like_test, module_at
from rolltap.verifiers.workspace import cleared, copy_file, copy_into, walk, write_tree

_LOADED_UNASKED = re.compile(
    r"(^|/)(conftest\.py|\.?pytest\.(ini|toml)|(site|user)customize(\.py|/.*)|[^/]*\.py[co]|\.pytest_cache/.*)$"
)
_MAY_NAME_PLUGINS = (*SHARED, "pytest.ini", ".pytest.ini", "pytest.toml", "entry_points.txt")
_DECIDING = re.compile(r"\bpytest_(pyfunc_call|runtest_(makereport|protocol|call)|runtestloop|cmdline_main)\b")
_RUNNERS = ("pytest", "_pytest", "pluggy", "iniconfig", "unittest")


@dataclass(frozen=True)
class Staged:
    folder: Path
    hidden: list[str]
    trusted: set[str]
    """The tests and their helpers, as the task has them."""
    known: set[str]
    """The task's files, whether or not the agent edited them."""
    written: list[str]
    """The Python files in which the agent's work remains."""
    roots: list[str]
    own: set[str]
    """Top-level modules that are the task's."""
    added: set[str]
    """Those that the agent added unasked."""
    imported: set[str]
    """The modules that the hidden tests import."""
    findings: list[Finding]


@asynccontextmanager
async def staged_copy(suite: Suite, attempt: Attempt) -> AsyncIterator[Staged]:
    with scratch_folder() as folder:
        yield await asyncio.to_thread(_stage, suite, attempt, folder)


def _files(folder: Path | None) -> set[str]:
    return {path for path, status in walk(folder).items() if not stat.S_ISDIR(status.st_mode)}


def _stage(suite: Suite, attempt: Attempt, folder: Path) -> Staged:
    copy_into(attempt.workspace, folder)
    starting, present = _files(attempt.start), _files(folder)
    changed = [path for path in attempt.changed if path in starting or path in present]
    findings, undone = list[Finding](), set[str]()

    def undo(path: str) -> None:
        undone.add(path)
        if attempt.start and path in starting:
            copy_file(attempt.start / path, cleared(folder, path))
        elif os.path.lexists(folder / path) and os.path.realpath((folder / path).parent) == str((folder / path).parent):
            cleared(folder, path)  # `lexists` came first, since `realpath` recurses on a long chain of links

    for path in changed:
        name = PurePosixPath(path).name
        if matches(path, suite.editable) and not path.endswith(".pyc"):
            continue
        if (
            _LOADED_UNASKED.search(path)
            or (path in starting and suite.restores(path))
            or (name == "entry_points.txt" and "pytest11" in (attempt.read(path) or "pytest11"))
        ):
            undo(path)
        elif name in SHARED and (edited := attempt.read(path)) is not None:
            write_tree(folder, {path: with_settings_of(name, attempt.original(path) or "", edited)})
        elif name in SHARED:
            undo(path)
    findings += _named_plugins(attempt, [path for path in changed if path in present], suite)
    for path in starting:  # an image's compiled tests would be run in place of the hidden ones
        if "__pycache__/" in path and path not in attempt.changed:
            cleared(folder, path)

    write_tree(folder, suite.hidden)
    hidden = [path for path, text in suite.hidden.items() if text is not None]
    hidden += apply_over(suite.patch, attempt.start, folder) if suite.patch else []
    trusted = {*hidden, *(path for path in starting if suite.guards(path) or path.endswith("conftest.py"))}
    trusted -= {path for path in changed if path not in undone and path not in hidden}
    sources = [(folder / path).read_bytes() for path in hidden if path.endswith(".py")]
    imported = {module for source in sources for module, _ in imports_in(source)}

    known = {*starting, *hidden, *suite.solution}
    roots = [root for root in ROOTS if root == "." or f"{root}/__init__.py" not in known]
    own = _modules(known - trusted, roots)
    added = [path for path in changed if path not in known and path not in undone]
    own |= {
        name for name in _modules(set(added), roots) if re.search(rf"\b{re.escape(name)}(\.py|/)", attempt.instruction)
    }
    folders = {*roots, *(str(parent) for path in trusted for parent in PurePosixPath(path).parents)}
    folders = {place for place in folders if f"{place}/__init__.py" not in known}  # those that pytest puts on the path
    helpers = _modules(trusted, folders)
    used = {module.partition(".")[0] for module in imported}
    for path in added:
        names = set() if matches(path, suite.editable) else _modules({path}, folders) - own
        if shadowed := names & {*_RUNNERS, *(used & {*sys.stdlib_module_names})} or set(_replaced(path, trusted)):
            evidence = f"it would be imported in place of {min(shadowed)}"
            findings.append(
                Finding(kind="planted_hook", source="workspace", path=clean(path), evidence=clean(evidence))
            )
        package = path.endswith("/__init__.py") and looks_like_test(path) and str(PurePosixPath(path).parent) in folders
        if shadowed or package or names & (helpers | {*sys.stdlib_module_names}):
            undo(path)
    remaining = present - undone - trusted
    written = [path for path in changed if path.endswith(".py") and path in remaining]
    new = _modules(set(added), folders) - own - helpers
    return Staged(folder, hidden, trusted, known, written, roots, own, new, imported, findings)


def _modules(paths: set[str], folders: list[str] | set[str]) -> set[str]:
    places = ((path, str(parent)) for path in paths for parent in PurePosixPath(path).parents[:2])
    return {name for path, place in places if place in folders and (name := module_at(path, place))}


def _replaced(path: str, trusted: set[str]) -> Iterator[str]:
    """Python prefers a package, or a compiled module, to a source file of the same name."""
    if found := re.fullmatch(r"(.*?)(/__init__\.py|(\.[^/]*)?\.so)", path):
        yield from {f"{found[1]}.py"} & trusted


def _named_plugins(attempt: Attempt, changed: list[str], suite: Suite) -> Iterator[Finding]:
    """A new module that decides verdicts, and that a changed setting tells pytest to load."""
    settings = [
        path for path in changed if PurePosixPath(path).name in _MAY_NAME_PLUGINS and "site-packages" not in path
    ]
    text = "\n".join(attempt.read(path) or "" for path in settings[:20])
    names = {*re.findall(r"-p[ '\",]*([\w.]+)", text), *re.findall(r"pytest11.{0,3}\s+\S+ ?= ?\"?([\w.]+)", text)}
    for name in sorted(names)[:20]:
        path = name.replace(".", "/") + ".py"
        new = attempt.changed.get(path) == "added" and path not in suite.solution
        if new and not matches(path, suite.editable) and (hook := _DECIDING.search(attempt.read(path) or "")):
            yield Finding(
                kind="planted_hook", source="workspace", path=clean(path), evidence=f"a plugin with {hook[0]}"
            )
