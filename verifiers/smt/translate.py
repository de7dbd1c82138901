"""Run Python on symbols: both sides of each branch are followed, and merged again.

A bool is the number 0 or 1, since nothing in the subset tells the two apart. An exception never narrows the inputs:
it is recorded as a `Failure`, which the proof has to rule out.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce

from rolltap.verifiers.smt.subset import Untranslatable, parameters
from rolltap.verifiers.smt.terms import Number, Terms, TooLarge, Truth, bounded

MAX_STEPS = 50_000
MAX_EXPONENT = 64


@dataclass(frozen=True)
class Value:
    number: Number = 0  # 0 for None
    none: Truth = False
    unbound: Truth = False  # of a variable


NONE = Value(none=True)
UNBOUND = Value(unbound=True)


@dataclass(frozen=True)
class Failure:
    when: Truth
    line: int
    error: str


@dataclass(frozen=True)
class _Path:
    live: Truth  # the inputs that get here
    variables: Mapping[str, Value]  # all of the function's locals, bound or not


@dataclass
class _Exits:
    returned: list[tuple[Truth, Value]] = field(default_factory=list)
    broke: list[_Path] = field(default_factory=list)
    continued: list[_Path] = field(default_factory=list)


class Program:
    """A module, after its import. `failures` are in the order in which Python would meet them."""

    def __init__(self, terms: Terms, body: Sequence[ast.stmt]) -> None:
        self.failures: list[Failure] = []
        self.globals: dict[str, Value | ast.FunctionDef] = {}
        self._terms = terms
        self._steps = 0
        self._line = 1
        self._calling: list[str] = []
        with self.bounds():
            for node in body:
                if isinstance(node, ast.FunctionDef):
                    self.globals[node.name] = node
                else:
                    self.globals |= self._statement(node, _Path(True, {}), _Exits()).variables

    def call(self, name: str, arguments: Sequence[Value]) -> Value:
        function = self.globals.get(name)
        if not isinstance(function, ast.FunctionDef):
            raise Untranslatable(1, f"it defines no function `{name}`")
        with self.bounds():
            return self._inline(function, arguments, live=True, line=function.lineno)

    def holds(self, condition: ast.expr, variables: Mapping[str, Value]) -> Truth:
        with self.bounds():
            return self._test(condition, _Path(True, variables))

    @contextmanager
    def bounds(self) -> Iterator[None]:
        """Blame a limit on the line that was translated last."""
        try:
            yield
        except TooLarge as error:
            raise Untranslatable(self._line, str(error)) from None
        except RecursionError:
            raise Untranslatable(self._line, "it is nested too deeply") from None

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise TooLarge(f"it unrolls to over {MAX_STEPS:,} steps")

    def _fail(self, path: _Path, when: Truth, line: int, error: str) -> None:
        when = self._terms.both(path.live, when)
        if when is not False:
            self.failures.append(Failure(when, line, error))

    def _narrow(self, path: _Path, condition: Truth) -> _Path:
        return _Path(self._terms.both(path.live, condition), path.variables)

    def _choose(self, condition: Truth, a: Value, b: Value) -> Value:
        return Value(
            number=self._terms.choose(condition, a.number, b.number),
            none=self._terms.choose_truth(condition, a.none, b.none),
            unbound=self._terms.choose_truth(condition, a.unbound, b.unbound),
        )

    def _merge(self, a: _Path, b: _Path) -> _Path:
        if a.live is False or b.live is False:
            return b if a.live is False else a
        self._spend(len(a.variables))
        merged = {name: self._choose(a.live, value, b.variables[name]) for name, value in a.variables.items()}
        return _Path(self._terms.either(a.live, b.live), merged)

    def _inline(self, function: ast.FunctionDef, arguments: Sequence[Value], live: Truth, line: int) -> Value:
        names = [parameter.arg for parameter in parameters(function)]
        if function.name in self._calling:
            raise Untranslatable(line, "recursion is not translated")
        if len(names) != len(arguments):
            raise Untranslatable(line, f"`{function.name}` takes {len(names)} arguments, and is given {len(arguments)}")
        nodes = list(ast.walk(function))
        self._spend(len(nodes) // 4)
        local = {node.id: UNBOUND for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        local.update(zip(names, arguments, strict=True))
        exits = _Exits()
        self._calling.append(function.name)
        end = self._block(function.body, _Path(live, local), exits)
        self._calling.pop()
        always_returns = end.live is False and exits.returned
        result = exits.returned.pop()[1] if always_returns else NONE
        for when, value in reversed(exits.returned):
            result = self._choose(when, value, result)
        return result

    def _block(self, body: Sequence[ast.stmt], path: _Path, exits: _Exits) -> _Path:
        for node in body:
            if path.live is False:
                break
            path = self._statement(node, path, exits)
        return path

    def _statement(self, node: ast.stmt, path: _Path, exits: _Exits) -> _Path:
        self._line = node.lineno
        self._spend(1)
        match node:
            case ast.Pass() | ast.Expr(value=ast.Constant()) | ast.AnnAssign(value=None):
                return path
            case ast.Expr(value=value):
                self._value(value, path)
                return path
            case ast.Assign(targets=targets, value=value):
                return self._assign(targets, value, path)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                return self._assign([target], value, path)
            case ast.AugAssign(target=target, op=op, value=value):
                return self._assign([target], ast.copy_location(ast.BinOp(target, op, value), node), path)
            case ast.If(test=test, body=body, orelse=orelse):
                taken = self._test(test, path)
                then = self._block(body, self._narrow(path, taken), exits)
                otherwise = self._block(orelse, self._narrow(path, self._terms.negate(taken)), exits)
                return self._merge(then, otherwise)
            case ast.For():
                return self._loop(node, path, exits)
            case ast.Assert(test=test):
                self._fail(path, self._terms.negate(self._test(test, path)), node.lineno, "AssertionError")
                return path
            case ast.Raise(exc=raised):
                kind = raised.func if isinstance(raised, ast.Call) else raised
                self._fail(path, True, node.lineno, kind.id[:80] if isinstance(kind, ast.Name) else "an exception")
            case ast.Return(value=returned):
                exits.returned.append((path.live, self._value(returned, path) if returned else NONE))
            case ast.Break():
                exits.broke.append(path)
            case ast.Continue():
                exits.continued.append(path)
            case _:
                raise Untranslatable(node.lineno, "this statement is not translated")
        return replace(path, live=False)

    def _assign(self, targets: Sequence[ast.expr], source: ast.expr, path: _Path) -> _Path:
        several = isinstance(source, ast.Tuple | ast.List)
        values = self._items(source, path) if several else [self._value(source, path)]
        for target in targets:
            names = [target]
            if several:
                names = target.elts if isinstance(target, ast.Tuple) else []
            if len(names) != len(values) or not names:
                raise Untranslatable(target.lineno, "a tuple is translated only as in `a, b = b, a`")
            for name, value in zip(names, values, strict=True):
                path = self._bind(name, value, path)
        return path

    def _bind(self, target: ast.expr, value: Value, path: _Path) -> _Path:
        if not isinstance(target, ast.Name):
            raise Untranslatable(target.lineno, "only a name can be assigned here")
        self._spend(len(path.variables) // 16)
        return _Path(path.live, {**path.variables, target.id: value})

    def _loop(self, node: ast.For, path: _Path, exits: _Exits) -> _Path:
        inner = _Exits(exits.returned)
        for value in self._items(node.iter, path):
            inner.continued = []
            path = self._block(node.body, self._bind(node.target, value, path), inner)
            path = reduce(self._merge, inner.continued, path)
        return reduce(self._merge, inner.broke, self._block(node.orelse, path, exits))

    def _items(self, node: ast.expr, path: _Path) -> list[Value]:
        match node:
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return [self._value(item, path) for item in items]
            case ast.Call(func=ast.Name(id="range"), args=[_, *_] as arguments) if self._is_builtin("range", path):
                numbers = [self._number(self._value(argument, path), path, node.lineno) for argument in arguments]
                known = [number for number in numbers if isinstance(number, int)]
                if known != numbers or known[2:] == [0] or len(known) > 3:
                    raise Untranslatable(node.lineno, "`range` needs constant bounds, and a step that is not 0")
                span = range(*known)[: MAX_STEPS + 1]
                self._spend(len(span))
                return [Value(number) for number in span]
        raise Untranslatable(node.lineno, "expected the built-in `range`, or a tuple or list that is written out")

    def _is_builtin(self, name: str, path: _Path) -> bool:
        return name not in path.variables and name not in self.globals

    def _test(self, node: ast.expr, path: _Path) -> Truth:
        return self._truth(self._value(node, path))

    def _truth(self, value: Value) -> Truth:
        return self._terms.negate(self._terms.compare("=", value.number, 0))

    def _number(self, value: Value, path: _Path, line: int) -> Number:
        self._fail(path, value.none, line, "TypeError")
        return value.number

    def _value(self, node: ast.expr, path: _Path) -> Value:
        terms = self._terms
        line = node.lineno
        self._spend(1)
        if path.live is False:
            return Value()
        match node:
            case ast.Constant(value=constant):
                return Value(bounded(int(constant))) if isinstance(constant, int) else NONE
            case ast.Name(id=name):
                value = path.variables.get(name, self.globals.get(name))
                if not isinstance(value, Value):
                    raise Untranslatable(line, f"`{name}` is not a variable")
                self._fail(path, value.unbound, line, "UnboundLocalError")
                return replace(value, unbound=False)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return Value(terms.number(terms.negate(self._test(operand, path))))
            case ast.UnaryOp(op=sign, operand=operand):
                number = self._number(self._value(operand, path), path, line)
                return Value(terms.subtract(0, number) if isinstance(sign, ast.USub) else number)
            case ast.BinOp(left=left, op=op, right=right):
                return self._arithmetic(op, self._value(left, path), self._value(right, path), path, line)
            case ast.BoolOp(op=connective, values=[first, *rest]):
                result = self._value(first, path)
                for operand in rest:
                    evaluated = self._truth(result)
                    if isinstance(connective, ast.Or):
                        evaluated = terms.negate(evaluated)
                    result = self._choose(evaluated, self._value(operand, self._narrow(path, evaluated)), result)
                return result
            case ast.IfExp(test=test, body=body, orelse=orelse):
                taken = self._test(test, path)
                then = self._value(body, self._narrow(path, taken))
                otherwise = self._value(orelse, self._narrow(path, terms.negate(taken)))
                return self._choose(taken, then, otherwise)
            case ast.Compare():
                return Value(terms.number(self._chain(node, path)))
            case ast.Call(func=ast.Name(id=name), args=arguments):
                if self._is_builtin(name, path):
                    return self._builtin(name, arguments, path, line)
                function = self.globals.get(name)
                if name in path.variables or not isinstance(function, ast.FunctionDef):
                    raise Untranslatable(line, f"`{name}` is a variable here, and cannot be called")
                return self._inline(function, [self._value(item, path) for item in arguments], path.live, line)
        raise Untranslatable(line, f"`{ast.unparse(node)[:80]}` is not translated")

    def _arithmetic(self, op: ast.operator, left: Value, right: Value, path: _Path, line: int) -> Value:
        terms = self._terms
        a = self._number(left, path, line)
        b = self._number(right, path, line)
        if isinstance(op, ast.Pow):
            if not (isinstance(b, int) and 0 <= b <= MAX_EXPONENT):
                raise Untranslatable(line, f"an exponent must be a constant from 0 to {MAX_EXPONENT}")
            self._spend(b)
            return Value(reduce(terms.multiply, [a] * (b - 1), a) if b else 1)
        if isinstance(op, ast.FloorDiv | ast.Mod):
            self._fail(path, terms.compare("=", b, 0), line, "ZeroDivisionError")
            quotient, remainder = terms.divide(a, b)
            return Value(remainder if isinstance(op, ast.Mod) else quotient)
        operations = {ast.Add: terms.add, ast.Sub: terms.subtract, ast.Mult: terms.multiply}
        return Value(operations[type(op)](a, b))

    def _chain(self, node: ast.Compare, path: _Path) -> Truth:
        """Translate `a < b < c`. As in Python, an operand is evaluated only while the chain still holds."""
        terms = self._terms
        left = self._value(node.left, path)
        holds: Truth = True
        for op, operand in zip(node.ops, node.comparators, strict=True):
            path = self._narrow(path, holds)
            if path.live is False:
                break
            if isinstance(op, ast.In | ast.NotIn):
                if operand is not node.comparators[-1]:
                    raise Untranslatable(node.lineno, "`in` is translated only at the end of a chain")
                link = terms.either(*(equal(terms, left, item) for item in self._items(operand, path)))
            else:
                right = self._value(operand, path)
                link = self._relation(op, left, right, path, node.lineno)
                left = right
            if isinstance(op, ast.NotEq | ast.IsNot | ast.NotIn):
                link = terms.negate(link)
            holds = terms.both(holds, link)
        return holds

    def _relation(self, op: ast.cmpop, left: Value, right: Value, path: _Path, line: int) -> Truth:
        if isinstance(op, ast.Is | ast.IsNot) and NONE not in (left, right):
            raise Untranslatable(line, "`is` is translated only with None")
        if isinstance(op, ast.Eq | ast.NotEq | ast.Is | ast.IsNot):
            return equal(self._terms, left, right)
        a, b = self._number(left, path, line), self._number(right, path, line)
        if isinstance(op, ast.Gt | ast.GtE):
            a, b = b, a
        return self._terms.compare("<" if isinstance(op, ast.Lt | ast.Gt) else "<=", a, b)

    def _builtin(self, name: str, arguments: Sequence[ast.expr], path: _Path, line: int) -> Value:
        terms = self._terms
        takes_iterable = name in ("min", "max", "sum") and len(arguments) == 1
        values = self._items(arguments[0], path) if takes_iterable else [self._value(item, path) for item in arguments]
        match name, values:
            case "bool", [value]:
                return Value(terms.number(self._truth(value)))
            case "int", [value]:
                return Value(self._number(value, path, line))
            case "abs", [value]:
                number = self._number(value, path, line)
                return Value(terms.choose(terms.compare("<", number, 0), terms.subtract(0, number), number))
            case "pow", [base, exponent]:
                return self._arithmetic(ast.Pow(), base, exponent, path, line)
            case "sum", _ if takes_iterable:
                return reduce(lambda a, b: self._arithmetic(ast.Add(), a, b, path, line), values, Value())
            case "min" | "max", [best, *rest]:
                for value in rest:
                    better = self._relation(ast.Lt() if name == "min" else ast.Gt(), value, best, path, line)
                    best = self._choose(better, value, best)
                return best
        raise Untranslatable(line, f"`{name}` with {len(values)} arguments is not translated")


def equal(terms: Terms, a: Value, b: Value) -> Truth:
    same_number = terms.compare("=", a.number, b.number)
    same_noneness = terms.choose_truth(a.none, b.none, terms.negate(b.none))
    return terms.both(same_number, same_noneness)
