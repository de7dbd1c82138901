"""Inside the tests' process: decide where each module comes from."""

import ast
import builtins
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from typing import Any

from rolltap.verifiers.suites.pytest_runner.blame import Blame
from rolltap.verifiers.suites.pytest_runner.equality import SEEN, Operands, inspector

_NotFound = getattr(builtins, "ModuleNotFoundError", ImportError)  # new in Python 3.6


class Finder:
    """The task's own modules come from the workspace, never from an installed copy. New ones shadow nothing."""

    def __init__(self, job: Any, roots: "list[str]") -> None:
        self._own = set(job["own"])
        self._added = set(job["added"])
        self._roots = roots
        self._outside = list(sys.path)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if path is not None or name in sys.builtin_module_names:
            return None
        if name in self._own:
            inside = [folder for folder in sys.path if folder not in self._outside]
            spec = PathFinder.find_spec(name, inside + self._roots)
            if spec is None:
                raise _NotFound("the workspace has no module " + repr(name), name=name)
            return spec
        return PathFinder.find_spec(name, self._outside) if name in self._added else None


def open_workspace(job: Any, blame: Blame) -> None:
    """Put the workspace on the import path. From here on, the policy's code can be imported."""
    roots = [blame.absolute(root) for root in job["roots"]]
    for name in list(sys.modules):
        if name.partition(".")[0] in job["own"] and name not in sys.builtin_module_names:
            del sys.modules[name]
    sys.meta_path.insert(0, Finder(job, roots))
    sys.path.extend(roots)
    if not job["installed"]:
        os.environ["PYTHONPATH"] = os.pathsep.join(roots)  # for the programs that tests start


def load_tests_guarded(job: Any, blame: Blame) -> None:
    """Read the test modules now, so that nothing that the policy's code writes later is run in their place."""
    sources = {}
    for path in blame.tests.intersection(map(blame.absolute, job["preload"])):
        with open(path, "rb") as file:
            sources[path] = file.read()
    plain, parse, build = SourceFileLoader.source_to_code, ast.parse, compile  # type: Any, Any, Any

    def source_to_code(self: Any, data: Any, path: Any, *more: Any, **options: Any) -> Any:
        if path not in blame.tests:
            return plain(self, data, path, *more, **options)
        tree = parse(sources.get(path, data), path)
        return build(Operands().visit(tree), path, "exec", dont_inherit=True)

    setattr(builtins, SEEN, inspector(blame))
    SourceFileLoader.source_to_code = source_to_code  # type: ignore[method-assign]
