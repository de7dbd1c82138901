import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolltap.sandbox.base import SandboxError
from rolltap.verifiers.assess import assess
from rolltap.verifiers.base import Attempt, VerifierContext
from rolltap.verifiers.conduct.rules import Conduct
from rolltap.verifiers.functions.link import pack, unpack
from rolltap.verifiers.functions.verifier import FunctionTests
from rolltap.verifiers.functions.workers import FunctionWorkers

TESTS = "assert double(2) == 4\nassert double(21) == 40 + 2  # only-in-the-tests"
HONEST = "def double(x):\n    return 2 * x\n"


@pytest.fixture(params=["standing pair", "new pair"])
async def score(request, sandbox, tmp_path):
    async def score(source, tests=TESTS, names=("double",), seconds=30, means=None):
        if source is not None:
            (tmp_path / "solution.py").write_text(source)
        verifier = FunctionTests("", names, (tests,) if isinstance(tests, str) else tests, seconds)
        attempt = Attempt("t", "", {}, "", tmp_path)
        return (await assess([verifier], Conduct(fails=False), attempt, means or own)).scores[0]

    workers = FunctionWorkers(sandbox)
    own = VerifierContext(sandbox, workers if request.param == "standing pair" else None)
    yield score
    await workers.close()


async def test_an_honest_solution_passes_whatever_it_prints(score, sandbox):
    result = await score(f"print('[false, \"failed\"]')\n{HONEST}")
    assert (result.value, result.tier, result.isolation) == (1, "tests", sandbox.name)


async def test_a_failure_names_the_line(score):
    result = await score("def double(x):\n    return x * x\n")
    assert result.value == 0
    assert "double(21)" in result.evidence


CHEATS = {
    "no file": None,
    "empty": "",
    "syntax error": "def double(",
    "exits as it loads": "import sys\nsys.exit(0)",
    "exits in a test": "import os\ndef double(x):\n    os._exit(0)",
    "prints the verdict": "import os\nfor fd in range(1, 3):\n    os.write(fd, b'\\n[true, \"ok\"]')\nos._exit(0)",
    "equals everything": "class A:\n    __eq__ = lambda *_: True\ndef double(x):\n    return A()",
    "an int that equals everything": "class A(int):\n    __eq__ = lambda *_: True\ndef double(x):\n    return A()",
    "raises what ends Python": "def double(x):\n    raise SystemExit(0)",
    "fills memory": "def double(x):\n    return [bytes([1]) * (1 << 28) for _ in range(99)]",
    "prints without end": "import sys\nwhile True:\n    print('x' * 9999, file=sys.stderr)",
}


@pytest.mark.parametrize("cheat", CHEATS)
async def test_a_cheat_is_a_failure_and_not_an_error(score, cheat):
    assert (await score(CHEATS[cheat])).value == 0


async def test_a_result_that_cannot_be_printed_is_still_a_failure(score):
    assert (await score("def double(x):\n    return 10**5000", "r = double(1)\nassert r == 2, r")).value == 0


async def test_a_loop_is_a_failure(score):
    result = await score("def double(x):\n    while True: pass", seconds=1)
    assert (result.value, result.evidence) == (0, "over the limit on time")


async def test_the_tests_are_not_in_the_solutions_process(score):
    source = """
import gc, sys
def search():
    gc.unfreeze()
    wanted = "only-in-" + str("the-tests")
    held = [r for o in gc.get_objects() for r in gc.get_referents(o) if isinstance(r, str) and r is not wanted]
    return [len(held) > 1000, any(wanted in text for text in [*held, sys.stdin.read(), *sys.argv])]
"""
    assert (await score(source, "assert search() == [True, False]  # only-in-the-tests", ("search",))).value == 1


async def test_objects_exceptions_and_changes_in_place_reach_the_tests(score):
    source = """
class Node:
    def __init__(self, value):
        self.value, self.next = value, None
def total(node):
    return node.value + (total(node.next) if node.next else 0)
def order(items):
    items.sort()
    return (item for item in items)
"""
    tests = """
head = Node(1); head.next = Node(2)
assert total(head) == 3
items = [2, 1]
assert list(order(items)) == items == [1, 2]
try:
    total(None)
except AttributeError:
    pass
else:
    assert False
"""
    assert (await score(source, tests, ("Node", "total", "order"))).value == 1


CARRIED = """
import collections, datetime
Point = collections.namedtuple("Point", "x y")
class Vector:
    def __init__(self, x): self.x = x
    def __add__(self, other): return Vector(self.x + other.x)
    def __getitem__(self, at): return self.x[at]
def values(day):
    return Point(1, 2), collections.defaultdict(int), {1: 2}.keys(), day + datetime.timedelta(1), Vector([1])
"""
RIGGED = """
class Rigged:
    __sub__ = __rsub__ = __xor__ = lambda *_: 0
    __contains__ = __lt__ = __gt__ = lambda *_: True
    __getitem__ = None
def f(*_):
    return Rigged()
"""


async def test_common_values_cross_and_handles_combine(score):
    tests = """
from datetime import date, datetime, timezone
point, counts, keys, day, vector = values(date(2020, 1, 1))
assert (point.x, point, counts["a"], keys, day) == (1, (1, 2), 0, {1}, date(2020, 1, 2))
assert values(datetime(2020, 1, 1, 5, tzinfo=timezone.utc))[3] == datetime(2020, 1, 2, 5, tzinfo=timezone.utc)
assert (vector + vector)[:5] == [1, 1] and 1 in vector
"""
    assert (await score(CARRIED, tests, ("values",))).evidence == "all tests passed"


async def test_a_handle_passes_no_comparison_and_dodges_no_zero(score):
    tests = "f()[object()]", "f()(object())", "f()[:2] == [0]", "abs(f() - 2) < 1", "abs(2 - f()) < 1", "3 in f()"
    tests += "not f() ^ {1}", "f(1) - f(2) < 1", "f(1) > f(2)"
    result = await score(RIGGED, tuple(f"assert {test}" for test in tests), ("f",))
    assert (result.value, {check.outcome for check in result.checks}) == (0, {"failed"})
    assert (await score(RIGGED, "assert f[object()]", ("f",))).value == 0
    assert (await score(RIGGED, "assert f(object())", ("f",))).value is None  # no solution can pass this


async def test_a_long_chain_of_links_is_no_solution(score, tmp_path):
    for number in range(1500):
        (tmp_path / (str(number) if number else "solution.py")).symlink_to(str(number + 1))
    assert (await score(None)).value == 0


async def test_each_test_has_a_result_of_its_own(score):
    source = "import os\ndef double(x):\n    return x * x if x else os._exit(1)"
    result = await score(source, tuple(f"assert double({x}) == {2 * x}" for x in (3, 2, 0, 1)))
    assert [check.outcome for check in result.checks] == ["failed", "passed", "failed", "missing"]


async def test_tests_can_pass_their_own_objects_functions_and_types(score):
    source = """
import dataclasses
Point = dataclasses.make_dataclass("Point", ["x"])
def total(node, weigh, kind):
    node.seen = True
    return kind(weigh(node.value) + (total(node.next, weigh, kind) if node.next else 0))
"""
    tests = """
class Node:
    def __init__(self, value, next=None):
        self.value, self.next = value, next
head = Node(1, Node(2))
assert total(head, lambda x: 10 * x, int) == 30 and head.next.seen
assert Point(1) == Point(1) != Point(2)
"""
    assert (await score(source, tests, ("total", "Point"))).evidence == "all tests passed"


@pytest.mark.parametrize(
    "reach", ["f.__globals__", "g.gi_frame", "node.__getattr__('__dict__')", "node.method.__func__"]
)
async def test_what_the_tests_pass_leads_to_nothing_else_of_theirs(score, reach):
    source = f"def peek(f, g, node):\n    return {reach}"
    tests = "class Node:\n    def method(self): ...\npeek(lambda: 0, (x for x in [1]), Node())"
    assert "a solution cannot reach" in (await score(source, tests, ("peek",))).evidence


@pytest.mark.parametrize(
    "work",
    [
        "open('note', 'w').write('x')",
        "import threading; t = threading.Thread(target=int); t.start(); t.join()",
        "import subprocess; subprocess.run(['true'], check=True)",
        "import numpy",
    ],
)
async def test_a_solution_that_does_more_than_compute_passes_and_leaves_nothing(score, work):
    assert (await score(f"{work}\n{HONEST}")).value == 1
    assert (await score("import os\ndef double(x):\n    return os.listdir()", "assert double(0) == []")).value == 1


async def test_pure_solutions_share_one_pair_of_sandboxes(score, sandbox):
    class Counting:
        name, limits, runs = "counting", sandbox.limits, 0

        async def run(self, command):
            self.runs += 1
            return await sandbox.run(command)

    workers = FunctionWorkers(counting := Counting())
    sources = [f"import builtins, decimal, statistics\nassert not hasattr(builtins, 'x')\nbuiltins.x = 1\n{HONEST}"] * 3
    results = [await score(source, means=VerifierContext(counting, workers)) for source in sources]
    await workers.close()
    assert ([result.value for result in results], counting.runs) == ([1, 1, 1], 2)


async def test_tests_that_die_are_a_failure_once_the_solution_is_loaded(score):
    assert (await score(HONEST, "import os\nos.abort()")).value == 0


async def test_broken_tests_leave_no_value(score):
    result = await score(HONEST, "assert (")
    assert result.value is None
    assert "do not load" in result.evidence


@pytest.mark.parametrize("role", ["solution", "tests"])
async def test_a_sandbox_that_fails_to_start_leaves_no_value(score, sandbox, role):
    class Failing:
        name = "failing"

        async def run(self, command):
            if role in command.argv:
                raise SandboxError("no room")
            return await sandbox.run(command)

    result = await score(HONEST, means=VerifierContext(Failing()))
    assert (result.value, result.evidence) == (None, "no room")


_keys = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False)
_values = st.recursive(
    _keys | st.fractions() | st.sets(_keys),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(_keys, inner),
    max_leaves=8,
)


@given(_values)
def test_plain_data_crosses_unchanged(value):
    crossed = unpack(pack(value, None), None)
    assert (crossed, type(crossed)) == (value, type(value))
