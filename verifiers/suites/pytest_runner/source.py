"""Inside the tests' process: keep the hidden tests' assertions out of the source that the policy's code is shown.

Tracebacks, warnings and `inspect` quote a caller's lines for honest reasons, so asking is no finding.
"""

import ast
import io
import linecache
import sys
import tokenize
from typing import Any

from rolltap.verifiers.suites.pytest_runner.blame import Blame

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def veil_source(blame: Blame, hidden: "list[str]") -> None:
    texts = {}  # type: dict[str, tuple[list[str], list[str]]]
    for path in (blame.absolute(name) for name in hidden if name.endswith(".py")):
        try:
            with tokenize.open(path) as file:
                lines = io.StringIO(file.read()).readlines()
            texts[path] = lines, _veiled(lines)
        except (SyntaxError, ValueError):  # pytest will say so
            continue
    plain = linecache.getlines
    here = sys._getframe

    def getlines(filename: Any, module_globals: Any = None) -> Any:
        if filename not in texts:
            return plain(filename, module_globals)
        asked_by_policy = any(map(blame.frame, blame.stack(here())))
        whole, veiled = texts[filename]
        return list(veiled if asked_by_policy and "frames" not in blame.licensed else whole)

    linecache.getlines = getlines


def _veiled(lines: "list[str]") -> "list[str]":
    """Blank every line, but for the functions, classes and lambdas that a test may hand over for their source."""
    shown = set()  # type: set[int]

    def show(parent: Any, headers: "list[int]") -> None:
        for node in ast.iter_child_nodes(parent):
            if not isinstance(node, ast.stmt):
                continue
            inner = list(ast.walk(node))
            numbers = [getattr(part, name, None) for part in inner for name in ("lineno", "end_lineno")]
            span = range(min(filter(None, numbers)), max(filter(None, numbers)) + 1)
            body = getattr(node, "body", None)
            handed = isinstance(node, _DEFINITIONS) or (not body and any(type(part) is ast.Lambda for part in inner))
            is_test = getattr(node, "name", "").lower().startswith("test")
            if handed and not is_test and not any("assert" in lines[number - 1] for number in span):
                shown.update(headers, span)
            elif body:
                show(node, [*headers, *range(node.lineno, body[0].lineno)])

    show(ast.parse("".join(lines)), [])
    return [line if number in shown else "\n" for number, line in enumerate(lines, 1)]
