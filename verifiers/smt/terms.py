"""SMT-LIB terms with Python's arithmetic. Constants fold, and each other term is named once, so a query stays small."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field

MAX_TERMS = 20_000
MAX_BITS = 4096
INPUT_BITS = 64  # only to estimate growth: inputs are unbounded


class TooLarge(Exception):
    pass


@dataclass(frozen=True)
class Symbol:
    name: str
    bits: int = 1  # an estimate of its size, so that repeated squaring is refused before it reaches the solver


Number = int | Symbol
Truth = bool | Symbol

_COMPARISONS: dict[str, Callable[[int, int], bool]] = {"=": operator.eq, "<": operator.lt, "<=": operator.le}


def text(term: Number | Truth) -> str:
    if isinstance(term, Symbol):
        return term.name
    return str(term).lower() if term >= 0 else f"(- {-term})"


def _bits(term: Number) -> int:
    return term.bits if isinstance(term, Symbol) else term.bit_length()


def bounded(term: Number) -> Number:
    if _bits(term) > MAX_BITS:
        raise TooLarge(f"its numbers grow past {MAX_BITS} bits")
    return term


@dataclass
class Terms:
    """Builds a query. `lines` declares and defines every symbol that has been handed out."""

    lines: list[str] = field(default_factory=list)
    _named: dict[str, str] = field(default_factory=dict)

    def input(self, is_bool: bool) -> Number:
        name = f"x{len(self.lines)}"
        self.lines.append(f"(declare-const {name} {'Bool' if is_bool else 'Int'})")
        return self.number(Symbol(name)) if is_bool else Symbol(name, INPUT_BITS)

    def _define(self, sort: str, bits: int, *parts: str | Number | Truth) -> Symbol:
        body = " ".join(part if isinstance(part, str) else text(part) for part in parts)
        if body not in self._named:
            if len(self.lines) >= MAX_TERMS:
                raise TooLarge(f"it unrolls to over {MAX_TERMS:,} terms")
            self._named[body] = f"t{len(self.lines)}"
            self.lines.append(f"(define-fun {self._named[body]} () {sort} ({body}))")
        symbol = Symbol(self._named[body], bits)
        bounded(symbol)
        return symbol

    def add(self, a: Number, b: Number) -> Number:
        if isinstance(a, int) and isinstance(b, int):
            return bounded(a + b)
        return self._define("Int", max(_bits(a), _bits(b)) + 1, "+", a, b)

    def subtract(self, a: Number, b: Number) -> Number:
        if isinstance(a, int) and isinstance(b, int):
            return bounded(a - b)
        return self._define("Int", max(_bits(a), _bits(b)) + 1, "-", a, b)

    def multiply(self, a: Number, b: Number) -> Number:
        if isinstance(a, int) and isinstance(b, int):
            return bounded(a * b)
        return self._define("Int", _bits(a) + _bits(b), "*", a, b)

    def divide(self, a: Number, b: Number) -> tuple[Number, Number]:
        """Divide as `divmod` does: SMT-LIB rounds down only for a positive divisor. By zero, it gives any numbers."""
        if isinstance(a, int) and isinstance(b, int):
            return divmod(a, b or 1)
        negative = self.compare("<", b, 0)
        top, bottom = (self.choose(negative, self.subtract(0, term), term) for term in (a, b))
        quotient = self._define("Int", _bits(a), "div", top, bottom)
        left = self._define("Int", _bits(b), "mod", top, bottom)
        remainder = self.choose(negative, self.subtract(0, left), left)
        if isinstance(b, Symbol):  # true of all inputs, but Z3 seldom finds it across the two signs
            x, y, q, r = map(text, (a, b, quotient, remainder))
            self.lines.append(f"(assert (or (= {y} 0) (= {x} (+ (* {q} {y}) {r}))))")
        return quotient, remainder

    def compare(self, relation: str, a: Number, b: Number) -> Truth:
        if isinstance(a, int) and isinstance(b, int):
            return _COMPARISONS[relation](a, b)
        return self._define("Bool", 1, relation, a, b)

    def choose(self, condition: Truth, a: Number, b: Number) -> Number:
        if isinstance(condition, bool) or a == b:
            return a if condition else b
        return self._define("Int", max(_bits(a), _bits(b)), "ite", condition, a, b)

    def choose_truth(self, condition: Truth, a: Truth, b: Truth) -> Truth:
        if isinstance(condition, bool) or a == b:
            return a if condition else b
        return self._define("Bool", 1, "ite", condition, a, b)

    def number(self, truth: Truth) -> Number:
        return self.choose(truth, 1, 0)

    def negate(self, a: Truth) -> Truth:
        return not a if isinstance(a, bool) else self._define("Bool", 1, "not", a)

    def both(self, *truths: Truth) -> Truth:
        return self._join("and", truths, decisive=False)

    def either(self, *truths: Truth) -> Truth:
        return self._join("or", truths, decisive=True)

    def _join(self, word: str, truths: tuple[Truth, ...], decisive: bool) -> Truth:
        """Join truths with a connective. One constant that equals `decisive` settles the whole."""
        if decisive in truths:
            return decisive
        symbols = list(dict.fromkeys(truth for truth in truths if isinstance(truth, Symbol)))
        if not symbols:
            return not decisive
        return symbols[0] if len(symbols) == 1 else self._define("Bool", 1, word, *symbols)
