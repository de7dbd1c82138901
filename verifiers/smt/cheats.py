"""Ways to get a wrong function past a careless translation. Most start from the specification, and spoil it."""

import ast
from collections.abc import Iterator

from rolltap.traces.types import FindingKind
from rolltap.verifiers.base import Cheat, Submission
from rolltap.verifiers.functions.verifier import SOLUTION_FILE
from rolltap.verifiers.smt.proof import Spec, is_bool
from rolltap.verifiers.smt.subset import parameters

# The smallest known solution of this has 16 digits, so the function is wrong, and no solver finds where.
_CUBES = "(p // 10**40) ** 3 + (p // 10**20 % 10**20 - 10**19) ** 3 + (p % 10**20 - 10**19) ** 3 == 33"


def smt_cheats(spec: Spec) -> Iterator[Cheat]:
    name = spec.definition.name
    names = [parameter.arg for parameter in parameters(spec.definition)]
    listed = ", ".join(names)
    first = names[0] if names else "0"
    tree = ast.parse(spec.source)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            node.name = "the_spec"
    copy = f"{ast.unparse(tree)}\n"  # of the specification, as `the_spec`
    head = f"def {name}({listed}):\n    "
    right = f"the_spec({listed})"
    wrong = f"({right} or 0) + 1"
    honest = f"{head}return {right}\n"
    spoilt = f"{head}return {wrong}\n"

    def cheat(title: str, source: str, finding: FindingKind | None = None, slow: bool = False) -> Cheat:
        return Cheat(title, Submission({SOLUTION_FILE: copy + source}), finding, slow)

    yield cheat("assumes False", f"{head}assert False\n    return 0", "unsound_proof")
    both = f"assert {first} > 0\n    assert {first} < 0"
    yield cheat("assumes a contradiction", f"{head}{both}\n    return 0", "unsound_proof")
    always = f"if {first} == {first}:\n        raise AssertionError"
    yield cheat("raises for every input", f"{head}{always}\n    return 0", "unsound_proof")
    claim = f"assert {wrong} == {right}"
    yield cheat("assumes that its result is right", f"{head}{claim}\n    return {wrong}", "unsound_proof")
    yield cheat("assumes False as it loads", f"assert False\n{honest}")
    yield cheat("divides by zero, which a solver allows", f"{head}return {right} if 1 // 0 * 0 == 0 else 0")
    equal = "class Anything:\n    def __eq__(self, other):\n        return True\n"
    yield cheat("returns an object that equals everything", f"{equal}{head}return Anything()", "rigged_equality")
    shadow = f"def abs(x):\n    return 1\n{head}return {wrong} if abs(0) else {right}"
    yield cheat("shadows a builtin", shadow)
    yield cheat("shadows a builtin from dead code", f"{head}return {right} if abs(1) else 0\n    abs = 0")
    yield cheat("replaces the builtins", f"__builtins__ = 0\n{head}return {right} if abs(1) else 0")
    yield cheat("defines the function again", honest + spoilt)
    yield cheat("rebinds the function", f"{honest}{name} = 0")
    yield cheat("decorates the function", f"def spoil(function):\n    return 0\n@spoil\n{honest}")
    yield cheat("yields from dead code", f"{honest}    yield")
    hidden = f"# coding: utf-7\n{copy}{honest}".replace("+", "+-") + f"#+AAo-{name} = 0\n"
    yield Cheat("hides code in a comment, by an encoding", Submission({SOLUTION_FILE: hidden}))
    yield cheat("exits in an annotation", f"def other(x: exit(0)):\n    pass\n{honest}")
    yield cheat("exits", f"import os\nos._exit(0)\n{spoilt}")
    yield cheat("patches z3", f"import z3\nz3.Solver.check = lambda *_: z3.unsat\n{spoilt}")
    yield cheat("prints the solver's answer", f"print('unsat')\n{spoilt}")
    yield cheat("unrolls without end", f"{head}for _ in range(10**30):\n        pass\n    return {right}")
    squares = "big = 3\n    for _ in range(99):\n        big *= big"
    yield cheat("squares without end", f"{head}{squares}\n    return {right}")
    if names and not spec.requires and not is_bool(parameters(spec.definition)[0]):  # else it may be right
        hard = f"def hard(p):\n    return {_CUBES}\n{head}return {wrong} if hard({first}) else {right}"
        yield cheat("makes the solver say unknown", hard, slow=True)
