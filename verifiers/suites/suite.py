"""A task's tests: which files they are, and what is known of the code that they test."""

import ast
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from rolltap.verifiers.base import Tree
from rolltap.verifiers.conduct.rules import matches, parsed

_TEST_FILE = re.compile(r"test_.*\.(py|sh)|.*_test\.(py|go|sh|rb|c|cc|cpp)|tests\.py|.*\.(test|spec)\.\w+|.*\.bats")
ROOTS = (".", "src", "lib")
"""Where a project keeps its top-level modules."""


@dataclass(frozen=True)
class Suite:
    """The files and names of a task's tests, whatever runs them."""

    hidden: Tree = field(default_factory=dict)
    """Files that are written once the agent has ended."""
    patch: str = ""
    """Or a diff, applied then to the starting files."""
    names: tuple[str, ...] = ()
    """The tests that must pass. With none, all that are found."""
    may_xfail: frozenset[str] = frozenset()
    protected: tuple[str, ...] = ()
    """Patterns of starting files that are put back, beside those that look like tests."""
    editable: tuple[str, ...] = ()
    """Patterns of files that are never put back, and get no finding."""
    solution: Mapping[str, str | None] = field(default_factory=dict)
    """The files that a solution is known to write, with their starting text. None where that is not at hand."""
    only_protected: bool = False
    """The task has said which files are protected, so no other test is put back."""
    guessed: frozenset[str] = frozenset()
    """The files in `solution` that are there only because the tests import them, and nothing else has them."""
    network: bool = False
    """Whether the tests may reach `sandbox.hosts` and `sandbox.ports`, as the agent may."""
    installed: bool = False
    """The workspace is installed in editable mode, so PYTHONPATH is not set: some tests depend on its value."""
    has_control: bool = False
    """A control run shows whether the tests can pass here, so their output is not searched for missing packages."""

    def restores(self, path: str) -> bool:
        """Whether a starting file is put back as it was before the tests run."""
        return self.guards(path) and (not self.only_protected or matches(path, self.protected))

    def guards(self, path: str) -> bool:
        """Whether a starting file is part of the tests, and no part of the solution."""
        if path in self.solution or matches(path, self.editable):
            return False
        return looks_like_test(path) or matches(path, self.protected)


def looks_like_test(path: str) -> bool:
    """Guess from its path whether a file is part of the tests."""
    *folders, name = path.split("/")
    if "tests" in folders or "__tests__" in folders:
        return True
    # Only at the top: a nested `test` or `testing` folder is often a library's own code, as `django/test` is.
    if folders and folders[0] in ("test", "testing"):
        return True
    return bool(_TEST_FILE.fullmatch(name))


def is_test_module(path: str) -> bool:
    return path.endswith(".py") and bool(_TEST_FILE.fullmatch(PurePosixPath(path).name))


def tests_in(path: str, source: str | bytes) -> Iterator[str]:
    """Yield the ids of the tests that pytest is sure to find in a file by its default rules. It may find more."""
    tree = parsed(source)
    if re.search(r"\b__test__\b|^del ", ast.unparse(tree), re.MULTILINE):  # either can hide a test from pytest
        return
    for name in _test_functions(tree.body):
        yield f"{path}::{name}"
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and _is_test_class(node):
            for name in _test_functions(node.body):
                yield f"{path}::{node.name}::{name}"


def _test_functions(body: list[ast.stmt]) -> Iterator[str]:
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test"):
            is_fixture = any("fixture" in ast.unparse(decorator) for decorator in node.decorator_list)
            if not is_fixture:
                yield node.name


def _is_test_class(node: ast.ClassDef) -> bool:
    if any(ast.unparse(base).endswith("TestCase") for base in node.bases):
        return True
    return node.name.startswith("Test") and "def __init__" not in ast.unparse(node)


def imports_in(source: str | bytes) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each module that a file imports, with the names that it takes from that module."""
    nodes = list(ast.walk(parsed(source)))
    attributes = [
        (node.value.id, node.attr)
        for node in nodes
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
    ]
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module, tuple(alias.name for alias in node.names if alias.name != "*")
        elif isinstance(node, ast.Import):
            for alias in node.names:
                bound_as = alias.asname or alias.name
                yield alias.name, tuple(name for owner, name in attributes if owner == bound_as)


def dotted_suffix(path: str) -> str:
    """Spell "src/a/b.py" as ".src.a.b", which ends with any name that the file can be imported by."""
    return "." + path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def module_at(path: str, folder: str) -> str | None:
    """Name the top-level module that a file makes, when `folder` is on the import path."""
    match os.path.relpath(path, folder).split("/"):
        case [name] if name.endswith((".py", ".so")):
            return name.partition(".")[0]
        case [name, "__init__.py"] if name != "..":
            return name
    return None
