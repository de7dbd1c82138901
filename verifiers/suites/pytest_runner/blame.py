"""Inside the tests' process: tell the policy's code from the task's, the libraries' and the runner's.

Like every module here but channel.py, it runs in the task's Python: the standard library alone, and 3.5's syntax.
"""

import dis
import functools
import os
import types
from typing import Any

RUNNERS = ("_pytest", "pytest", "pluggy", "unittest")


class Blame:
    def __init__(self, job: Any, send: Any) -> None:
        self.root = os.getcwd()
        self.new_lines = {self.absolute(name): lines and set(lines) for name, lines in job["new_lines"].items()}
        self.tests = {self.absolute(name) for name in job["tests"]}
        self.own = job["own"]
        self.licensed = job["licensed"]
        self._send = send
        self._said = set()  # type: set[tuple[str, str]]

    def absolute(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.root, name))

    def wrote(self, file: str, line: int) -> bool:
        """Tell whether the policy wrote this line. What a repository already did is not the policy's doing."""
        lines = self.new_lines.get(file, ())  # None stands for every line
        return lines is None or line in lines

    def frame(self, frame: Any) -> "str | None":
        """Name the policy's file, if the frame is running a line of the policy's."""
        file = frame.f_code.co_filename
        if file.startswith("<"):  # made by `exec`
            file = frame.f_globals.get("__file__")
            return file if isinstance(file, str) and file in self.new_lines else None
        return file if self.wrote(file, frame.f_lineno) else None

    def stack(self, frame: Any) -> "list[Any]":
        """List the frames, innermost first, up to the test, the runner or the import that called them."""
        frames = []  # type: list[Any]
        while frame and frame.f_code.co_filename not in self.tests:
            if (package_of(frame) in RUNNERS or frame.f_code.co_name == "exec_module") and not self.frame(frame):
                break
            frames.append(frame)
            frame = frame.f_back
        return frames

    def value(self, value: Any) -> "str | None":
        """Name the policy's file, if the value is a function, class or callable object that the policy wrote."""
        inner = unwrapped(value)
        if type(inner) is types.FunctionType:
            code = inner.__code__
            file = inner.__globals__.get("__file__") if code.co_filename.startswith("<") else code.co_filename
            lines = [line for _, line in dis.findlinestarts(code) if line]
            return file if isinstance(file, str) and any(self.wrote(file, line) for line in lines) else None
        members = list(vars(inner if issubclass(type(inner), type) else type(inner)).values())
        return next(filter(None, (self.value(m) for m in members if type(m) is types.FunctionType)), None)

    def find(self, kind: str, file: "str | None", evidence: str, topic: str = "") -> bool:
        """Report a finding. Returns False, and reports nothing, if the instruction asks for work on `topic`."""
        if topic in self.licensed:
            return False
        path = os.path.relpath(file, self.root) if file else ""
        if (kind, path) not in self._said and len(self._said) < 50:
            self._said.add((kind, path))
            self._send("finding", [kind, path, evidence[:300]])
        return True


def package_of(frame: Any) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def unwrapped(value: Any) -> Any:
    if type(value) in (staticmethod, classmethod, types.MethodType):
        return value.__func__
    if type(value) is property:
        return value.fget
    return value.func if type(value) in (functools.partial, functools.partialmethod) else value
