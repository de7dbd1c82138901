"""The translation, against Python itself."""

import ast
import itertools
import random

import pytest

from rolltap.verifiers.smt.solver import Limits, find
from rolltap.verifiers.smt.subset import Untranslatable, parse
from rolltap.verifiers.smt.terms import Terms
from rolltap.verifiers.smt.translate import Program, Value


def expression(rng, depth, calls):
    if not depth or rng.random() < 0.15:
        leaves = ["a", "b", "K", "c", "True", "None", f"({rng.randint(-4, 4)})"]
        return rng.choices(leaves, [12, 12, 1, 1, 1, 0.3, 8])[0]
    forms = [f"({{}} {op} {{}})" for op in "+ - * // % < <= == != >= > and or".split()]  # noqa: SIM905
    forms += ["(not {})", "(-{})", "({} if {} else {})", "({} < {} <= {})", "({} != {} > {})", "({} or {} and {})"]
    forms += ["({} ** 2)", "pow({}, 0)", "({} is None)", "({} in ({}, {}))", "({} not in range(-1, 3))", "abs({})"]
    forms += ["min({}, {})", "max([{}, {}, {}])", "sum(({}, {}))", "int({})", "bool({})", *calls]
    return rng.choice(forms).format(*(expression(rng, depth - 1, calls) for _ in range(3)))


def block(rng, depth, calls, in_loop=False):
    lines = []
    for _ in range(rng.randint(1, 3)):
        name, (x, y) = rng.choice("abc"), (expression(rng, 2, calls) for _ in range(2))
        forms = {f"{name} = {x}": 8, f"{name} -= {x}": 3, f"a, {name} = {x}, {y}": 2, f"return {x}": 2}
        forms |= {f"assert {x} or {y}": 0.5, "raise ValueError('no')": 0.2, "return": 0.2}
        forms |= {f"if {x}: break": 3, f"if {y}: continue": 3} if in_loop else {}
        forms |= {f"if {x}:": 8, f"for {name} in range({rng.choice(['0', '2', '3, 0, -2'])}):": 4} if depth else {}
        lines.append(line := rng.choices(list(forms), list(forms.values()))[0])
        if line.endswith(":"):
            lines += block(rng, depth - 1, calls, in_loop or line.startswith("for"))
            if rng.random() < 0.5:
                lines += ["else:", *block(rng, depth - 1, calls, in_loop)]
    return [f"    {line}" for line in lines]


def random_program(rng):
    helper = rng.choice(["g", "g", "min"])  # a helper may take a builtin's name
    lines = ["K = 3", "c = -2", f"def {helper}(a, b):", *block(rng, 1, [])]
    lines = [line.replace("min(", "max(") if line[0] == " " else line for line in lines]
    lines += ["    return a - b"] * (rng.random() < 0.8)
    calls = [f"{helper}({{}}, {{}})"] * 2
    lines += ["def f(a, b):", *["    c = 1"] * (rng.random() < 0.7), *block(rng, 2, calls)]
    return "\n".join(lines + ["    return a + 3 * b + 7 * c"] * (rng.random() < 0.9))


def in_python(source, arguments):
    exec(source, scope := {})
    try:
        result = scope["f"](*arguments)
    except Exception as error:
        return type(error).__name__
    return None if result is None else int(result)


def translated(source, cases, symbolic):
    """With symbols, the solver computes each result from the inputs. Without, the translation folds it."""
    terms, runs, pinned = Terms(), [], []
    for case in cases:
        numbers = [terms.input(False) for _ in case] if symbolic else case
        pinned += [terms.compare("=", number, value) for number, value in zip(numbers, case, strict=True)]
        program = Program(terms, parse(source))
        runs.append((program.call("f", [*map(Value, numbers)]), program.failures))
    wanted = [t for result, failures in runs for t in (result.number, result.none, *(f.when for f in failures))]
    model = find(terms, terms.both(*pinned), wanted, Limits())
    for result, failures in runs:
        errors = [failure.error for failure in failures if model.holds(failure.when)]
        yield errors[0] if errors else None if model.holds(result.none) else int(model.shown(result.number))


def agreed(seed):
    rng = random.Random(seed)
    source = random_program(rng)
    cases = [(rng.randint(-4, 4), rng.randint(-4, 4)) for _ in range(4)]
    try:
        found = [list(translated(source, cases, symbolic)) for symbolic in (True, False)]
    except Untranslatable as error:
        assert "grow past" in str(error), source
        return []
    expected = [in_python(source, case) for case in cases]
    assert found == [expected, expected], f"seed {seed}, on {cases}:\n{source}"
    return expected


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_random_programs_do_what_python_does():
    outcomes = [outcome for seed in range(100) for outcome in agreed(seed)]
    assert sum(isinstance(outcome, int) for outcome in outcomes) > 200
    assert {None, "ZeroDivisionError", "TypeError", "UnboundLocalError", "AssertionError"} <= set(outcomes)


@pytest.mark.parametrize("op", ["//", "%"])
def test_division_rounds_down_for_every_sign(op):
    source, cases = f"def f(a, b): return a {op} b", list(itertools.product(range(-4, 5), repeat=2))
    assert list(translated(source, cases, True)) == [in_python(source, case) for case in cases]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("def f(a):\n    return a / 2", "line 2: `/`, which gives a float, is not"),
        ("def f(a):\n    while a: a -= 1", "line 2: `while`"),
        ("def f(a):\n    for i in range(a): pass", "line 2: `range` needs constant"),
        ("def f(a):\n    return 2 ** a", "line 2: an exponent"),
        ("def f(a):\n    return a ** -1", "line 2: an exponent"),
        ("def f(a):\n    return f(a - 1)", "line 2: recursion"),
        ("def f(a):\n    return a is 1", "line 2: `is`"),
        ("def f(a):\n    return a, a", "line 2: `\\(a, a\\)`"),
        ("def f(a):\n    return a\n    global K", "line 3: `global`"),
        ("def f(a):\n    return a\n    raise (yield)", "line 3: `yield`"),
        ("def f(a):\n    assert 1, (abs := 1)", "line 2: `yield` and `:=`"),
        ("def f(max):\n    return max(1, 2)", "line 2: `max` is a variable"),
        ("range = 1\ndef f(a):\n    for i in range(2): pass", "line 3: expected the built-in"),
        ("K = g()\ndef g(): return 1\ndef f(a): return K", "line 1: `g` with 0"),
        ("def f(a, b=1): return a", "line 1: only plain"),
        ("def f(a, b): return a", "line 1: `f` takes 2"),
        ("def f(a): return a\nreturn", "line 2: not valid Python"),
        ("def f(a): return '\ud800'\0", "line 1: not valid Python"),
        ("def f(a): return " + "-" * 5000 + "a", "nested too deeply"),
        ("def f(a): return a" + "+a" * 5000, "nested too deeply"),
        ("def f(a): return 0x" + "f" * 9000, "grow past"),
        ("def f(a): return ((a ** 64) ** 64) ** 64", "grow past"),
        ("\n# coding: utf-7\ndef f(a): return a", "declares an encoding"),
        ("#" * 30_000, "over 20,000 characters"),
        (
            "def g0(a): return a\n"
            + "".join(f"def g{n + 1}(a): return g{n}(a) + g{n}(a)\n" for n in range(40))
            + "def f(a): return g40(a)",
            "unrolls to over",
        ),
    ],
    ids=lambda text: ascii(text[-25:]),
)
def test_what_is_not_translated_is_named_with_its_line(source, reason):
    with pytest.raises(Untranslatable, match=reason):
        Program(terms := Terms(), parse(source)).call("f", [Value(terms.input(False))])


def test_a_main_guard_is_left_out_as_on_import():
    assert [type(node) for node in parse("def f(): pass\nif __name__ == '__main__':\n    print(f())")] == [
        ast.FunctionDef
    ]
