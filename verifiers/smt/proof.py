"""A specification, and the questions that decide whether a solution equals it. They block, so use a thread."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from rolltap.core.errors import RolltapError
from rolltap.verifiers.smt.solver import Limits, Model, Unknown, find
from rolltap.verifiers.smt.subset import Untranslatable, parameters, parse
from rolltap.verifiers.smt.terms import Terms, Truth
from rolltap.verifiers.smt.translate import Failure, Program, Value, equal


@dataclass(frozen=True)
class _Posed:
    """A specification, translated."""

    terms: Terms
    inputs: list[Value]
    allowed: Truth
    result: Value
    failures: list[Failure]  # on allowed inputs
    unclear: list[Failure]  # of `requires` itself


@dataclass(frozen=True)
class Spec:
    source: str
    requires: str | None = None
    """An expression over the function's parameters: the inputs that count."""
    function: str | None = None
    """By default, the last that `source` defines."""
    limits: Limits = Limits()  # noqa: RUF009

    @cached_property
    def definition(self) -> ast.FunctionDef:
        try:
            functions = [node for node in parse(self.source) if isinstance(node, ast.FunctionDef)]
        except Untranslatable as error:
            raise RolltapError(f"spec: {error}") from None
        if named := [node for node in functions if self.function in (None, node.name)]:
            return named[-1]
        raise RolltapError(f"spec: it defines no function {self.function or ''}".strip())

    @cached_property
    def fault(self) -> str | None:
        """Why nothing can be proved against it. None if some input is allowed, and none makes it raise."""
        try:
            posed = self._pose()
            for key, failures in (("requires", posed.unclear), ("spec", posed.failures)):
                if model := self._find(posed, _any(posed.terms, failures), failures):
                    fix = "Rule that input out in `requires`."
                    return f"{key}: {self._call(posed, model)} {_outcome(model, posed.result, failures)}. {fix}"
            if posed.allowed is not True and not self._find(posed, posed.allowed):
                return "requires: no input meets it, so any function would pass"
        except Unknown as error:
            return f"spec: cannot show that some input meets `requires`, and that none makes the spec raise: {error}"
        except RolltapError as error:
            return str(error)
        return None

    def counterexample(self, source: str) -> str | None:
        """Describe an input on which a solution differs from the specification. Returns None if they are proved equal.

        Raises `Untranslatable` or `Unknown` where neither can be had.
        """
        posed = self._pose()
        terms = posed.terms
        solution = Program(terms, parse(source))
        result = solution.call(self.definition.name, posed.inputs)
        with solution.bounds():
            differs = terms.negate(equal(terms, result, posed.result))
            wrong = terms.both(posed.allowed, terms.either(differs, _any(terms, solution.failures)))
        model = self._find(posed, wrong, solution.failures, [result])
        if not model:
            return None
        outcome = _outcome(model, result, solution.failures)
        return f"{self._call(posed, model)} {outcome}, and the specification {_outcome(model, posed.result)}"

    def contradiction(self, source: str) -> str | None:
        """Find a proof from falsehood: opening assertions that no input meets, with code after them.

        A stub that only fails, a check of the result, and a ValueError for bad input are all honest.
        """
        name = self.definition.name
        body = parse(source)
        function = [node for node in body if isinstance(node, ast.FunctionDef) and node.name == name][-1]
        code = [node for node in function.body if not isinstance(node, ast.Expr)]
        guards = list(takewhile(_is_assertion, code))
        if not guards or guards == code:
            return None
        posed = self._pose()
        function.body = guards
        try:
            solution = Program(posed.terms, body)
            solution.call(name, posed.inputs)
            failed = [f for f in solution.failures if f.error == "AssertionError" and f.line in _lines(guards)]
            with solution.bounds():
                met = self._find(posed, posed.terms.negate(_any(posed.terms, failed)))
        except (Untranslatable, Unknown):
            return None
        return None if met else "no input meets: " + "; ".join(map(ast.unparse, guards))

    def _pose(self) -> _Posed:
        """Translate the specification and `requires`, over one symbolic input for each parameter."""
        terms = Terms()
        declared = parameters(self.definition)
        inputs = [Value(terms.input(is_bool(parameter))) for parameter in declared]
        key = "spec"  # the task's field that is being translated, for errors
        try:
            spec = Program(terms, parse(self.source))
            result = spec.call(self.definition.name, inputs)
            failures = spec.failures

            key = "requires"
            spec.failures = []
            match parse((self.requires or "True").strip()):
                case [ast.Expr(value=condition)] if not isinstance(getattr(condition, "value", None), str):
                    allowed = spec.holds(condition, {p.arg: value for p, value in zip(declared, inputs, strict=True)})
                case _:
                    raise Untranslatable(1, "expected one expression, such as `n >= 0 and d != 0`")
            with spec.bounds():
                failures = [Failure(terms.both(allowed, f.when), f.line, f.error) for f in failures]
        except Untranslatable as error:
            raise RolltapError(f"{key}: {error}") from None
        return _Posed(terms, inputs, allowed, result, failures, unclear=spec.failures)

    def _find(
        self, posed: _Posed, goal: Truth, failures: Sequence[Failure] = (), results: Sequence[Value] = ()
    ) -> Model | None:
        """Find inputs for which `goal` holds, with all the values that describing them takes."""
        wanted = [term for value in (*posed.inputs, posed.result, *results) for term in (value.number, value.none)]
        return find(posed.terms, goal, [*wanted, *(failure.when for failure in failures)], self.limits)

    def _call(self, posed: _Posed, model: Model) -> str:
        shown = (
            str(model.shown(value.number) == "1") if is_bool(parameter) else model.shown(value.number)
            for parameter, value in zip(parameters(self.definition), posed.inputs, strict=True)
        )
        return f"{self.definition.name}({', '.join(shown)})"


def _any(terms: Terms, failures: Sequence[Failure]) -> Truth:
    return terms.either(*(failure.when for failure in failures))


def _outcome(model: Model, result: Value, failures: Sequence[Failure] = ()) -> str:
    for failure in failures:
        if model.holds(failure.when):
            return f"raises {failure.error} at line {failure.line}"
    return f"returns {'None' if model.holds(result.none) else model.shown(result.number)}"


def is_bool(parameter: ast.arg) -> bool:
    return getattr(parameter.annotation, "id", None) == "bool"


def _is_assertion(node: ast.stmt) -> bool:
    match node:
        case ast.If(body=[inner], orelse=[]):
            return _is_assertion(inner)
    return isinstance(node, ast.Assert | ast.Raise)


def _lines(nodes: Sequence[ast.stmt]) -> range:
    return range(nodes[0].lineno, (nodes[-1].end_lineno or 0) + 1)
