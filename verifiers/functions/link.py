"""The link between a solution's process and its tests'. It runs inside the sandbox, on the standard library alone.

Only plain data crosses. Any other object stays behind as a handle, which equals nothing on the other side.

The solution's exceptions arrive as their nearest built-in base. A changed list, dict or set argument is updated with
copies of its items, so identity does not cross, and nor do methods added to a plain type.
"""

import builtins
import collections
import functools
import json
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_COLLECTIONS: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (collections.Counter, collections.OrderedDict, dict)}
_NUMBERS = {"Decimal": "decimal", "Fraction": "fractions"}
_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, list, tuple, set, frozenset, dict)}
_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo")
_RECORDS: dict[str, Callable[[Any], tuple[object, ...]]] = {  # a class, and the arguments that make an equal object
    "builtins.slice": operator.attrgetter("start", "stop", "step"),
    "datetime.date": operator.attrgetter("year", "month", "day"),
    "datetime.time": operator.attrgetter(*_CLOCK),
    "datetime.datetime": operator.attrgetter("year", "month", "day", *_CLOCK),
    "datetime.timedelta": operator.attrgetter("days", "seconds", "microseconds"),
    "datetime.timezone": lambda zone: (zone.utcoffset(None),),
}
_VIEWS: dict[str, Callable[[list[Any]], Any]] = {
    "dict_keys": lambda items: dict.fromkeys(items).keys(),
    "dict_values": lambda items: dict(enumerate(items)).values(),
    "dict_items": lambda items: dict(items).items(),
}
_VIEW_TYPES = tuple(type(view([])) for view in _VIEWS.values())
_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "neg", "invert")
OPERATIONS: dict[str, Callable[..., object]] = {
    "call": lambda function, args, kwargs: (function(*args, **kwargs), args),
    "getattr": getattr,
    "setattr": setattr,
    "getitem": operator.getitem,
    "setitem": operator.setitem,
    "bool": bool,
    "len": len,
    "iter": iter,
    "next": next,
    "str": str,
    "eq": operator.eq,
    **{name: getattr(operator, f"__{name}__") for name in _ARITHMETIC},
}


class Gone(BaseException):
    """The other process ended, or broke the link. Not an Exception, so that no test can expect it."""


class CannotCross(BaseException):
    """A test passed an object that cannot be shared."""


@functools.cache
def _named_tuple(name: str, *fields: str) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def pack(value: object, other: Callable[[object], int]) -> object:
    """Turn a value into JSON data, as `[kind, body]` if need be. `other` gives a handle for what is not plain data."""
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        value = getattr(value, "item")()  # noqa: B009
    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, range):
        return ["range", [value.start, value.stop, value.step]]
    if _NUMBERS.get(type(value).__name__) == type(value).__module__:
        return [type(value).__name__, str(value)]
    name = f"{type(value).__module__}.{type(value).__name__}"
    if name in _RECORDS:
        return [name, [pack(item, other) for item in _RECORDS[name](value)]]
    if isinstance(value, _VIEW_TYPES):
        return [type(value).__name__.removeprefix("o"), [pack(item, other) for item in value]]  # or an OrderedDict's
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["namedtuple", [type(value).__name__, value._fields, [pack(item, other) for item in value]]]
    if isinstance(value, collections.defaultdict):
        return ["defaultdict", [pack(value.default_factory, other), pack(dict(value), other)]]
    if isinstance(value, dict):
        name = next(name for name, kind in _MAPPINGS.items() if isinstance(value, kind))
        return [name, [[pack(key, other), pack(item, other)] for key, item in value.items()]]
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        name = next(name for name, kind in _COLLECTIONS.items() if isinstance(value, kind))
        return [name, [pack(item, other) for item in value]]
    if isinstance(value, type) and value in _TYPES.values():
        return ["type", value.__name__]
    return ["handle", other(value)]


def unpack(data: object, other: Callable[[int], object]) -> object:
    """Undo `pack`. `other` gives the object that a handle stands for."""
    if not isinstance(data, list):
        return data
    kind, body = data
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](unpack(item, other) for item in body)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({unpack(key, other): unpack(item, other) for key, item in body})
    if kind in _NUMBERS:
        return getattr(__import__(_NUMBERS[kind]), kind)(str(body))
    if kind in _RECORDS or kind == "defaultdict":
        module, name = (kind if kind in _RECORDS else "collections.defaultdict").split(".")
        return getattr(__import__(module), name)(*(unpack(item, other) for item in body))
    if kind in _VIEWS:
        return _VIEWS[kind]([unpack(item, other) for item in body])
    if kind == "namedtuple":
        return _named_tuple(body[0], *body[1])(*(unpack(item, other) for item in body[2]))
    if kind == "type":
        return _TYPES[body]
    if kind in ("complex", "range"):
        return getattr(builtins, kind)(*body)
    if kind == "int":
        return int(body, 16)
    if kind == "bytes":
        return bytes.fromhex(body)
    return other(int(body))


class End:
    """One end. While it waits for an answer it answers the other's questions, so a solution can call back."""

    def __init__(self, link: int, operations: Mapping[str, Callable[..., object]] = OPERATIONS) -> None:
        self._link = link
        self._lines = open(link, "rb")  # noqa: SIM115
        self._operations = operations
        self._own: list[object] = []
        self._remotes: dict[int, object] = {}
        self._handles: dict[int, int] = {}  # by id(). Those of the other end's objects are negative
        self.remote_type = _remote_type(self)
        self.asked = 0, ""  # how many questions it has begun, and the last

    def may_share(self, value: object) -> bool:
        return True

    def may_act_on(self, value: object) -> bool:
        return True

    def ask(self, name: str, *arguments: object) -> Any:
        """Have the other end run an operation. Returns its result, or raises a built-in exception like its own."""
        self.asked = self.asked[0] + 1, name
        self._send("ask", name, [pack(argument, self._handle) for argument in arguments])
        kind, name, body = self.serve()
        if kind == "answer":
            return body
        failure = getattr(builtins, str(name), None)
        needs_more_arguments = "Unicode" in name or "Group" in name
        if isinstance(failure, type) and issubclass(failure, Exception) and not needs_more_arguments:
            raise failure(str(body))
        raise ValueError(str(body))

    def serve(self) -> tuple[str, str, Any]:
        """Answer questions, up to the first message that is not one."""
        while True:
            try:
                kind, name, body = json.loads(self._lines.readline())
                if kind != "ask":
                    return kind, str(name), unpack(body, self._object)
                operation = self._operations[name]
                arguments = [unpack(item, self._object) for item in body]
                if not self.may_act_on(arguments[0]):
                    raise ValueError("it asked about something that was not shared")
            except Exception as error:
                raise Gone("the solution ended, or broke the link, before the tests did") from error
            try:
                reply = "answer", "", pack(operation(*arguments), self._handle)
            except (Exception, CannotCross) as error:
                name = next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")
                reply = "raise", name, str(error)[:500]
            self._send(*reply)

    def _send(self, *message: object) -> None:
        data = memoryview(json.dumps(message).encode() + b"\n")
        try:
            while data:
                data = data[os.write(self._link, data) :]
        except OSError as error:
            raise Gone("the solution ended before the tests did") from error

    def _handle(self, value: object) -> int:
        if id(value) not in self._handles:
            if not self.may_share(value):
                raise CannotCross(f"a test cannot pass a {type(value).__name__} to the solution")
            self._handles[id(value)] = len(self._own)
            self._own.append(value)
        return self._handles[id(value)]

    def _object(self, handle: int) -> object:
        if handle < 0:
            return self._own[~handle]
        if handle not in self._remotes:
            self._remotes[handle] = self.remote_type()
            self._handles[id(self._remotes[handle])] = ~handle
        return self._remotes[handle]


def _is_tests_own(value: object) -> bool:
    return (value if isinstance(value, type) else type(value)).__module__ == "tests"


def _guarded(operation: Callable[..., object]) -> Callable[..., object]:
    def guarded(value: object, name: object, *rest: object) -> object:
        if not _is_tests_own(value) or isinstance(value, type) or not isinstance(name, str) or name.startswith("_"):
            raise AttributeError(f"a solution cannot reach {name!r} of the tests' {type(value).__name__}")
        return operation(value, name, *rest)

    return guarded


class TestsEnd(End):
    """It shares functions, iterators and the tests' own objects, and no attribute that leads to a scope or a frame."""

    def __init__(self, link: int) -> None:
        super().__init__(link, OPERATIONS | {"getattr": _guarded(getattr), "setattr": _guarded(setattr)})

    def may_share(self, value: object) -> bool:
        return _is_tests_own(value) or isinstance(value, Iterator) or callable(value)

    def may_act_on(self, value: object) -> bool:
        return self._handles.get(id(value), -1) >= 0


def _remote_type(end: End) -> type:
    class Remote:
        __hash__ = object.__hash__

        def __call__(self, *args: object, **kwargs: object) -> object:
            result, after = end.ask("call", self, args, kwargs)
            for ours, theirs in zip(args, after, strict=True):  # changes made in place come back
                if isinstance(ours, list) and ours != theirs:
                    ours[:] = theirs
                elif isinstance(ours, dict | set) and ours != theirs:
                    ours.clear()
                    ours.update(theirs)
            return result

        def __eq__(self, other: object) -> bool:
            """The other end compares two of its own objects, and never sees one of ours."""
            return self is other or (isinstance(other, Remote) and end.ask("eq", self, other) is True)

    def forwarding(name: str) -> Callable[..., object]:
        return lambda *arguments: end.ask(name, *arguments)

    def among_handles(name: str) -> Callable[..., object]:
        """Forward arithmetic only if it takes and gives the other side's objects alone.

        Else `abs(f(x) - 2) < 0.1` would show the solution what is expected, and take its word for the difference.
        For the same reason `in` is not forwarded: Python then iterates, and compares here.
        """

        def operate(*operands: object) -> object:
            if all(isinstance(operand, Remote) for operand in operands):
                result = end.ask(name, *operands)
                if isinstance(result, Remote):
                    return result
            raise TypeError(f"{name}: arithmetic on the other side's objects must take and give only such objects")

        return operate

    for name in OPERATIONS.keys() - {"call", "eq"}:
        method = among_handles(name) if name in _ARITHMETIC else forwarding(name)
        setattr(Remote, f"__{name}__", method)
    return Remote
