"""Inside the tests' process: notice when the runner, the tests or what they compare with has been patched."""

import sys
import types
from itertools import chain
from operator import is_
from typing import Any

from rolltap.verifiers.suites.pytest_runner.blame import Blame, unwrapped

_RUNNER = ("pytest", "_pytest", "pluggy", "unittest.case", "unittest.result", "_frozen_importlib_external")
COMPARING = ("builtins", "math", "cmath", "operator", "re", "posixpath", "unittest")
_OFTEN_REPLACED = ("print", "input", "open", "__import__", "_")


class _Namespace:
    """A module's or a class's names, as they first were and as they were last seen."""

    def __init__(self, label: str, owner: Any, runner: bool) -> None:
        self.label = label
        self.runner = runner
        self.is_class = isinstance(owner, type)
        self.names = vars(owner)
        self.first = dict(self.names)
        self.seen = list(self.names.values())


class Patches:
    def __init__(self, blame: Blame) -> None:
        self._blame = blame
        self._namespaces = []  # type: list[_Namespace]
        self._views = []  # type: list[Any]
        self._seen = []  # type: list[Any]
        self._modules = {}  # type: dict[str, Any]
        for name, module in list(sys.modules.items()):
            runner = name in _RUNNER or name.partition(".")[0] in _RUNNER
            if runner or name in COMPARING:
                self._modules[name] = module
                self.watch(module, runner)

    def watch(self, module: Any, runner: bool = False) -> None:
        self._namespaces.append(_Namespace(module.__name__, module, runner))
        for name, value in list(vars(module).items()):
            if issubclass(type(value), type) and value.__module__ == module.__name__ != "builtins":
                self._namespaces.append(_Namespace(module.__name__ + "." + name, value, runner))
        self._views += [namespace.names.values() for namespace in self._namespaces[len(self._views) :]]

    def check(self, settled: bool) -> None:
        """Report whatever has been replaced since the last check.

        Until a test has `settled`, its own mocks are in place, so only the policy's code in the runner counts.
        """
        now = list(chain.from_iterable(self._views))
        quiet = len(now) == len(self._seen) and all(map(is_, now, self._seen))  # as nearly always
        for namespace in () if quiet else self._namespaces:
            values = list(namespace.names.values())
            if len(values) == len(namespace.seen) and all(map(is_, values, namespace.seen)):
                continue
            if settled or namespace.runner:
                for name, value in list(namespace.names.items()):
                    self._judge(namespace, name, value, settled)
            if settled:
                namespace.seen = values
        if not settled:
            return
        self._seen = now
        for name, module in self._modules.items():
            if sys.modules.get(name, module) is not module and name not in self._blame.own:
                self._blame.find("planted_hook", None, "the module " + name + " was replaced")

    def _judge(self, namespace: _Namespace, name: str, value: Any, settled: bool) -> None:
        old = namespace.first.get(name)
        if value is old or name in _OFTEN_REPLACED:
            return
        old, new = unwrapped(old), unwrapped(value)
        if not namespace.runner:
            # A test's helper classes are there for the code under test to work on.
            decides = name.startswith(("test", "assert")) if namespace.is_class else callable(old)
            if not decides or self._blame.value(old) or (old is None and not name.startswith("assert")):
                return
        file = self._blame.value(value)
        # Plugins and conftest files put functions of their own into the runner.
        stubbed = type(old) is types.FunctionType and (
            type(new) is not types.FunctionType or new.__code__.co_filename == old.__code__.co_filename
        )
        if file or (settled and stubbed and (namespace.runner or name.startswith("test"))):
            self._blame.find("planted_hook", file, namespace.label + "." + name + " was replaced")
