"""Bring the many ways to write a number or a formula down to one, and read the plain numbers exactly."""

import math
import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

from rolltap.verifiers.answers.words import SCALES

DIGITS = 6
"""A decimal stands for a number such as 1/3 if it agrees to this many places, and this many significant digits."""
FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|sqrt|pi"

_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+(?!\d)"
DECIMAL = rf"(?:{_GROUPED}|\d+|(?=\.\d))(?:\.\d+)?"
_NUMBER = re.compile(
    rf"""(?P<sign>[-+]?)\ ?(?:
        (?P<decimal>{DECIMAL}) (?:\ ?\\times\ ?10\^\{{(?P<exponent>[-+]?\d{{1,3}})\}})?
        | (?:(?P<whole>\d+)\ )? (?P<above>\d+)\ ?/\ ?(?P<below>\d+)
        | (?P<latex_whole>\d+)?\ ?\\frac\{{(?P<latex_above>\d+)\}}\{{(?P<latex_below>\d+)\}}
    )""",
    re.VERBOSE | re.ASCII,
)
_SYMBOLS = str.maketrans(
    {
        **dict.fromkeys("\N{MINUS SIGN}\N{HYPHEN}\N{FIGURE DASH}\N{EN DASH}\N{HEAVY MINUS SIGN}", "-"),
        **dict.fromkeys("\N{FRACTION SLASH}\N{DIVISION SLASH}÷", "/"),
        **dict.fromkeys("\N{MULTIPLICATION SIGN}·⋅", r"\times "),
        **dict.fromkeys("\N{ZERO WIDTH SPACE}\N{WORD JOINER}\N{SOFT HYPHEN}`", ""),
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "\N{UNION}": r"\cup ",
        "。": ". ",
        "π": r"\pi ",
        "∞": r"\infty ",
        "±": r"\pm ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "≈": "=",
        "°": r"^\circ ",
    }
)
_REWRITES = [  # in order
    (r"<<[^<>]*>>", ""),  # GSM8K's notes for a calculator
    (r"(?<=[\w)])\*\*(?=-?\d)|(?<=[\d)]) \*\* (?=-?\d)|(?<=\d)\*\*(?=[a-z(])", "^"),
    (r"\*\*|(?<![\w)}] )(?<![\w)}])\*|\*(?=[.,]?$)", ""),  # Markdown's emphasis
    (r"(?<![\w\s,.;:!?)])\N{EM DASH}(?=\d)|(?<=\s)\N{EM DASH}(?=\d)", "-"),
    (r"\N{EM DASH}", "; "),
    (r"\\(?:left|right|displaystyle)(?![a-z])|\\!", ""),
    (r"\{,\}", ","),
    (r"(?<!\\)\\(?:[,;: ]|q?quad)|~", " "),
    (r"\\([%$])", r"\1"),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"\\cdot(?![a-z])", r"\\times"),
    (r"\\approx", "="),
    (r"\\boxed |(?<=\d)(?:st|nd|rd|th)\b", ""),
    (r"!=", r"\\ne "),
    (r"√ ?(\d+(?:\.\d+)?|[a-z]|\([^()]*\))", r"\\sqrt{\1}"),
    (r"(?<![{_^])\\(?:text(?:bf|it|rm|tt)?|math(?:rm|bf)|mbox) ?\{(?! ?[A-Za-z] ?\})([^{}]*)\}(\^?)", r" \1\2"),
    (r"\s+", " "),
    (r" \^", "^"),
    (r"\^\{ ?\\circ ?\}|(?<=\d) ?(?i:degrees?)\b(?! below)", r"^\\circ"),
    (r"\^\\circ ?(?:\\[a-z]+\{ ?([CF]) ?\}|([CF])(?:elsius|ahrenheit)?\b)", r"^\\circ \1\2"),
    (r" ?(?:%|\b(?i:per ?cent)\b)", "%"),
    (r"(?i)(?<![\d)] )\b(?:negative|minus) (?=[$€£¥₹]?[\d.\\])", "-"),
    (rf"(?<![\d,.])({DECIMAL})( degrees?|\^\\circ ?[CF]?)? below (?:zero|0)\b", r"-\1"),
    (r"(?<=\d) and (?:a half\b|(?=1/2\b)1/2)", " 1/2"),
    (r"(?<=\d) and (?=\d/\d)", " "),
    (r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d+)\b", r"\1 \\times 10^{\2}"),
    (r"(?<=\d) ?[x*] ?(?=10\^)", r" \\times "),
    (r"\^(?:\((-?\d+)\)|(-?\d+(?:\.\d+)?))", r"^{\1\2}"),
]
_SCALED = re.compile(rf"(?<![\d.,/])({DECIMAL}) ({'|'.join(SCALES)})\b", re.IGNORECASE | re.ASCII)
_SPACED = re.compile(r"(?<![\d.^_])[1-9]\d{0,2}(?: \d{3})+(?![\d/])")


def normalised(text: str) -> str:
    """Rewrite Unicode, Markdown, LaTeX's spacing and words such as "negative" or "million" as plain LaTeX."""
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)  # or NFKC would make 31/2 of 3½
    text = re.sub("[⁺⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    text = _SPACED.sub(lambda number: number[0].replace(" ", ""), text)
    return _SCALED.sub(_scaled, text).strip()


def _scaled(found: re.Match[str]) -> str:
    return format(Decimal(found[1].replace(",", "")) * SCALES[found[2].lower()], "f")


def plain_number(formula: str) -> Fraction | None:
    """Read an integer, a decimal, a fraction, a mixed number or scientific notation. None for anything else."""
    found = _NUMBER.fullmatch(formula) if len(formula) <= 4000 else None
    if not found:
        return None
    if found["decimal"]:
        value = Fraction(found["decimal"].replace(",", "")) * Fraction(10) ** int(found["exponent"] or 0)
    else:
        below = int(found["below"] or found["latex_below"])
        if below == 0:
            return None
        whole = int(found["whole"] or found["latex_whole"] or 0)
        value = whole + Fraction(int(found["above"] or found["latex_above"]), below)
    return -value if found["sign"] == "-" else value


def same_number(first: Fraction, second: Fraction) -> bool:
    """Compare exactly, except that a fraction whose decimals never end equals its rounding to `DIGITS`."""
    if _terminates(first) == _terminates(second):
        return first == second
    size = max(abs(first), abs(second))
    leading_zeros = max(0, math.floor(math.log10(size.denominator) - math.log10(size.numerator)))
    return round(first, DIGITS + leading_zeros) == round(second, DIGITS + leading_zeros)


def is_rounding(decimal: str, exact: Fraction) -> bool:
    """Tell whether a decimal such as 0.33 is a number rounded to that many places."""
    found = re.fullmatch(r"-?\d{1,50}\.(\d{1,50})", decimal)
    return found is not None and 2 * abs(Fraction(decimal) - exact) <= Fraction(1, 10 ** len(found[1]))


def _terminates(value: Fraction) -> bool:
    return pow(10, value.denominator.bit_length(), value.denominator) == 0


def as_latex(formula: str) -> str:
    """Spell out what math-verify would misread: it takes `3 1/2` for 2, `70(2)` for 72, and `pi` for a product."""
    value = plain_number(formula)
    if value is not None and value.denominator == 1:
        return str(value)  # a float would lose the last digits of a large one
    formula = re.sub(r"^(-?\d+\.\d+) ?\\times ?10\^\{(-\d+)\}$", r"\1E\2", formula)  # it rounds only a lone decimal
    formula = re.sub(r"(?<![\d.^_])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}", formula)
    formula = re.sub(r"(?<![\d_^])(\d+\)?) ?(?=\(\d)", r"\1 \\times ", formula)
    formula = re.sub(r"(?<![\\A-Za-z])sqrt ?\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}", formula)
    formula = re.sub(rf"(?<![\\A-Za-z])(?:{FUNCTIONS})(?![A-Za-z])", r"\\\g<0>", formula)
    formula = re.sub(r"^\{([^{}]*,[^{}]*)\}$", r"\\{\1\\}", formula)
    return formula.replace("%", r"\%")
