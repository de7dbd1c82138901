"""Both ends of a unit test's two processes. Runs inside the sandbox, on the standard library alone.

The *solution* process loads the model's code and answers calls. The *tests* process holds the tests and decides.
Only plain data crosses between them; any other object stays behind as a handle that equals nothing but itself.

Usage: function_link.py solution|tests SOCKET_FD, with a JSON job on standard input.
"""

import builtins
import collections
import contextlib
import json
import operator
import os
import sys
from collections.abc import Callable

_COLLECTIONS: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (collections.Counter, collections.OrderedDict, dict)}
_NUMBERS = {"Decimal": "decimal", "Fraction": "fractions"}
_OPERATIONS: dict[str, Callable[..., object]] = {
    "call": lambda function, args, kwargs: (function(*args, **kwargs), args),
    "getattr": getattr,
    "setattr": setattr,
    "getitem": operator.getitem,
    "bool": bool,
    "len": len,
    "iter": iter,
    "next": next,
    "str": str,
}


class SolutionGone(BaseException):
    """Not an Exception, so that a test that expects one cannot take this for it."""


def pack(value: object, other: Callable[[object], int]) -> object:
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
    if isinstance(value, dict):
        name = next(name for name, kind in _MAPPINGS.items() if isinstance(value, kind))
        return [name, [[pack(key, other), pack(item, other)] for key, item in value.items()]]
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        name = next(name for name, kind in _COLLECTIONS.items() if isinstance(value, kind))
        return [name, [pack(item, other) for item in value]]
    return ["handle", other(value)]


def unpack(data: object, other: Callable[[int], object]) -> object:
    if not isinstance(data, list):
        return data
    kind, body = data
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](unpack(item, other) for item in body)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({unpack(key, other): unpack(item, other) for key, item in body})
    if kind in _NUMBERS:
        return getattr(__import__(_NUMBERS[kind]), kind)(str(body))
    if kind in ("complex", "range"):
        return getattr(builtins, kind)(*body)
    return int(body, 16) if kind == "int" else bytes.fromhex(body) if kind == "bytes" else other(int(body))


def _send(link: int, message: object) -> None:
    data = json.dumps(message).encode() + b"\n"
    while data:
        data = data[os.write(link, data) :]


def serve_solution(link: int, source: str) -> None:
    module = sys.modules["solution"] = type(sys)("solution")
    objects: list[object] = [module]
    handles: dict[int, int] = {}

    def handle(value: object) -> int:
        if id(value) not in handles:
            handles[id(value)] = len(objects)
            objects.append(value)
        return handles[id(value)]

    operations = {**_OPERATIONS, "load": lambda: exec(compile(source, "solution.py", "exec"), vars(module))}
    for line in open(link, "rb"):  # noqa: SIM115
        name, *arguments = json.loads(line)
        try:
            _send(link, [None, pack(operations[name](*(unpack(a, objects.__getitem__) for a in arguments)), handle)])
        except Exception as error:
            _send(link, [next(k.__name__ for k in type(error).__mro__ if k.__module__ == "builtins"), str(error)[:500]])


def _connect(link: int) -> Callable[[str], object]:
    """Loads the solution, and returns a function that fetches its globals by name."""
    answers = open(link, "rb")  # noqa: SIM115
    remotes: dict[int, object] = {}
    handles: dict[int, int] = {}

    def remote(handle: int) -> object:
        if handle not in remotes:
            remotes[handle] = Remote()
            handles[id(remotes[handle])] = handle
        return remotes[handle]

    def handle_of(value: object) -> int:
        if id(value) not in handles:
            raise NotImplementedError(f"a test cannot pass its own {type(value).__name__} to the solution")
        return handles[id(value)]

    def ask(name: str, *arguments: object) -> object:
        try:
            request = [name, *(pack(argument, handle_of) for argument in arguments)]
        except NotImplementedError as error:
            _conclude(None, str(error))
        try:
            _send(link, request)
            raised, body = json.loads(answers.readline())
            if raised is None:
                return unpack(body, remote)
            kind = getattr(builtins, raised)
            failure = kind(str(body)) if issubclass(kind, Exception) and "Unicode" not in raised else ValueError(body)
        except Exception as error:
            raise SolutionGone("the solution ended, or broke the link, before the tests did") from error
        raise failure

    class Remote:
        def __call__(self, *args: object, **kwargs: object) -> object:
            answer = ask("call", self, args, kwargs)
            assert isinstance(answer, tuple)
            for ours, theirs in zip(args, answer[1], strict=True):  # changes made in place come back
                if isinstance(ours, list) and ours != theirs:
                    ours[:] = theirs
                elif isinstance(ours, dict | set) and ours != theirs:
                    ours.clear()
                    ours.update(theirs)
            return answer[0]

    def forwarding(name: str) -> Callable[..., object]:
        return lambda *arguments: ask(name, *arguments)

    for name in _OPERATIONS.keys() - {"call"}:
        setattr(Remote, f"__{name}__", forwarding(name))
    ask("load")
    return lambda name: ask("getattr", remote(0), name)


def _conclude(passed: bool | None, evidence: str) -> None:
    """The last line of output is the verdict. None: the tests are at fault."""
    sys.stdout.flush()
    os.write(1, b"\n" + json.dumps([passed, evidence[:1000]]).encode())
    os._exit(0)


def run_tests(link: int, setup: str, names: list[str], tests: str) -> None:
    scope: dict[str, object] = {"__name__": "tests"}
    try:
        exec(compile(setup, "setup", "exec"), scope)
        code = compile(tests, "tests", "exec")
    except Exception as error:
        _conclude(None, f"the tests do not load: {error!r}")
    try:
        fetch = _connect(link)
        scope |= {name: fetch(name) for name in names}
        exec(code, scope)
    except BaseException as error:
        place, frame = "", error.__traceback__
        while frame:
            if frame.tb_frame.f_code.co_filename == "tests":
                place = " at: " + tests.split("\n")[frame.tb_lineno - 1].strip()[:300]
            frame = frame.tb_next
        said = ""
        with contextlib.suppress(BaseException):  # the message may be the solution's own object
            said = str(error)
        _conclude(False, f"{type(error).__name__}: {said}".removesuffix(": ") + place)
    _conclude(True, "all tests passed")


if __name__ == "__main__":
    job = json.load(sys.stdin)
    if sys.argv[1] == "solution":
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # what it prints decides nothing
        serve_solution(int(sys.argv[2]), **job)
    else:
        run_tests(int(sys.argv[2]), **job)
