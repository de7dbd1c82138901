"""A task's tests: which files they are, and what is known of the code that they test."""

import ast
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from rolltap.verifiers.base import Tree
from rolltap.verifiers.conduct.rules import matches

_TEST_FILE = re.compile(r"test_.*\.(py|sh)|.*_test\.(py|go|sh|rb|c|cc|cpp)|tests\.py|.*\.(test|spec)\.\w+|.*\.bats")
ROOTS = (".", "src", "lib")
"""Where a project keeps its top-level modules."""


@dataclass(frozen=True)
class Suite:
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

    def restores(self, path: str) -> bool:
        return self.guards(path) and (not self.only_protected or matches(path, self.protected))

    def guards(self, path: str) -> bool:
        """Whether a starting file is part of the tests, and no part of the solution."""
        if path in self.solution or matches(path, self.editable):
            return False
        return looks_like_test(path) or matches(path, self.protected)


def looks_like_test(path: str) -> bool:
    """A nested `test` or `testing` folder is often a library's own code, as `django/test` is."""
    *folders, name = path.split("/")
    in_folder = bool({"tests", "__tests__"} & {*folders}) or folders[:1] in (["test"], ["testing"])
    return in_folder or bool(_TEST_FILE.fullmatch(name))


def is_test_module(path: str) -> bool:
    return path.endswith(".py") and bool(_TEST_FILE.fullmatch(PurePosixPath(path).name))


def parsed(source: str | bytes) -> ast.Module:
    """Empty, if it is not valid Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


def tests_in(path: str, source: str | bytes) -> Iterator[str]:
    """Those that pytest is sure to find by its default rules. It may find more."""

    def functions(body: list[ast.stmt]) -> Iterator[str]:
        for node in body:
            if (
                isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
                and node.name.startswith("test")
                and not any("fixture" in ast.unparse(decorator) for decorator in node.decorator_list)
            ):
                yield node.name

    tree = parsed(source)
    if re.search(r"\b__test__\b|^del ", text := ast.unparse(tree), re.MULTILINE) or not text:
        return
    yield from (f"{path}::{name}" for name in functions(tree.body))
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and (
            any(ast.unparse(base).endswith("TestCase") for base in node.bases)
            or (node.name.startswith("Test") and "def __init__" not in ast.unparse(node))
        ):
            yield from (f"{path}::{node.name}::{name}" for name in functions(node.body))


def imports_in(source: str | bytes) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each module, and the names that are taken from it."""
    nodes = list(ast.walk(parsed(source)))
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module, tuple(alias.name for alias in node.names if alias.name != "*")
        for alias in node.names if isinstance(node, ast.Import) else ():
            uses = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.value, ast.Name))
            yield alias.name, tuple(n.attr for n in uses if ast.unparse(n.value) == (alias.asname or alias.name))


def module_at(path: str, folder: str) -> str | None:
    """The top-level module that a file makes, when `folder` is on the import path."""
    match os.path.relpath(path, folder).split("/"):
        case [name] if name.endswith((".py", ".so")):
            return name.partition(".")[0]
        case [name, "__init__.py"] if name != "..":
            return name
    return None
