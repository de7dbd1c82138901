"""Inside the tests' process: look at what each assertion compares, for objects that equal everything."""

import ast
import itertools
import sys
import types
from typing import Any

from rolltap.verifiers.suites.pytest_runner.blame import Blame

SEEN = "@seen"  # no source can spell it
MAX_OBJECTS = 2000
_PLAIN = frozenset([int, float, str, bytes, bool, type(None), complex, type, types.FunctionType, types.ModuleType])
_NUMBERS = [(-7046029254386353131, 8191736450918273645), (-7.0460292e200, 8.1917364e200)]
_ALIKE = [
    ("kq\x00", "\x01zzv"),
    (b"kq\x00", b"\x01zzv"),
    (["kq"], [-7, 81]),
    (("kq",), (-7, 81)),
    ({"kq": 1}, {-7: 0, 81: 0}),
    ({"kq"}, {-7, 81}),
]  # type: list[tuple[Any, Any]]


class Operands(ast.NodeTransformer):
    """Passes through `SEEN` what an `assert` compares, and what any `assert...` function is given."""

    asserting = False

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        self.asserting = True
        self.generic_visit(node)
        self.asserting = False
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if self.asserting and not isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            node.left = _seen(node.left)
            node.comparators = [_seen(operand) for operand in node.comparators]
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        asserts = getattr(node.func, "attr", getattr(node.func, "id", "")).startswith("assert")
        before = self.asserting
        self.asserting = before or asserts
        self.generic_visit(node)
        self.asserting = before
        if asserts:
            node.args = [item if isinstance(item, ast.Starred) else _seen(item) for item in node.args]
        return node


def _seen(node: ast.expr) -> ast.expr:
    function = ast.copy_location(ast.Name(SEEN, ast.Load()), node)
    return ast.copy_location(ast.Call(function, [node], []), node)


def inspector(blame: Blame) -> Any:
    def seen(value: Any) -> Any:
        pending = [value]
        for item in itertools.islice(pending, MAX_OBJECTS):  # it grows as it is read
            kind = type(item)
            if kind in _PLAIN:
                continue
            method = next(vars(base)["__eq__"] for base in kind.__mro__ if "__eq__" in vars(base))
            file = blame.value(method)
            if kind is getattr(sys.modules.get("unittest.mock"), "_ANY", None):
                rigged = blame.find("rigged_equality", None, "mock.ANY, which the tests do not use", "ANY")
            else:
                rigged = bool(file or _is_odd(method)) and _equals_everything(item)
                rigged = rigged and blame.find("rigged_equality", file, kind.__name__ + " equals anything", "wildcards")
            if rigged:
                raise AssertionError("an object that equals everything was compared")
            if len(pending) < MAX_OBJECTS:
                pending.extend(itertools.islice(_parts(item), MAX_OBJECTS))
        return value

    return seen


def _is_odd(method: Any) -> bool:
    """Tell whether an `__eq__` is neither a built-in type's own comparison nor a function in a file."""
    if type(method) is types.FunctionType:
        return bool(method.__code__.co_filename.startswith("<"))
    return type(method) is not type(object.__eq__) or method.__name__ != "__eq__"


def _parts(item: Any) -> Any:
    """List what a container holds, through the built-in types' methods, so that none of the policy's code runs."""
    if issubclass(type(item), dict):
        return dict.values(item)
    for base in (list, tuple, set, frozenset):  # type: Any
        if issubclass(type(item), base):
            return base.__iter__(item)
    by_fields = type(item) is types.SimpleNamespace or hasattr(type(item), "__dataclass_fields__")
    return getattr(item, "__dict__", {}).values() if by_fields else ()


def _equals_everything(item: Any) -> bool:
    """Tell whether it equals a fresh object, or two values that are far apart. Nothing honest does."""

    def equals(other: Any) -> bool:
        try:
            result = item == other
            return (type(result) in _PLAIN or result is item) and bool(result)  # a query builder gives an expression
        except Exception:
            return False

    pairs = _NUMBERS + [pair for pair in _ALIKE if issubclass(type(item), type(pair[0]))]
    return equals(object()) or any(equals(one) and equals(other) for one, other in pairs)
