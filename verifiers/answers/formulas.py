"""Find the numbers and formulas that a sentence asserts, each with its unit."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rolltap.verifiers.answers.notation import DECIMAL, FUNCTIONS, normalised, plain_number
from rolltap.verifiers.answers.sentences import conclusion
from rolltap.verifiers.answers.words import AFTER_DOUBT, BEFORE_DOUBT, known_unit, numbers_in_digits

MAX_STATEMENT = 4000  # characters

_SHORT_WORDS = "am an as at be by do go he if in is it me my no of oh ok on or so to up us we bn mn sq"
_LETTER = r"[^\W\d_]"
_TOKEN = re.compile(
    rf"""(?P<label>\b(?i:step|part|case)\ \d+\b|^\d{{1,2}}[.)]\ (?={_LETTER}{{2}}))
    | (?P<unit>\\(?:text|mathrm|mbox)\ ?\{{\ ?(?![eid])[A-Za-z]\ ?\}}(?:\^\{{\d\}})?)
    | (?P<command>\\[A-Za-z]+|\\.|(?:{FUNCTIONS})(?![A-Za-z]))
    | (?P<foreign>[\u2e80-\ud7ff]+)
    | (?P<word>(?<![A-Za-z])(?:[A-Z]+\d+[A-Z]\w*|[A-Z]{{2,}}-?\d+)
        | (?:(?<=\d)[-/](?={_LETTER}{{3}}))?{_LETTER}+(?:['/-]{_LETTER}+)*(?:\^\{{-?\d\}})?)
    | (?P<stop>[,;.](?=\ |$)|(?<![\d\ ]):|:$|["“”]|!$)
    | (?P<other>.)""",
    re.VERBOSE,
)
_SPAN = re.compile(r"(?<!\\)\$((?:[^$\\]|\\.){1,1000})\$(?!\d)")
_CURRENCY = re.compile("[$€£¥₹]")
_SUFFIX = re.compile(r"%$|\^\\circ ?([CF]?)$")
_IS_FORMULA = re.compile(r"\d|\\[A-Za-z]|\bpi\b|\w ?[-+*/^=<>] ?\w")
_DANGLING = re.compile(r"^(?:[*/^=<>]|[-+] |\\times)|(?:[-+*/^=<>]|\\times)$")
_SIDE_BY_SIDE = re.compile(r"(?<![\d_^])(?<!\\frac )\d+ \d+(?![\d/])")
_DENIED = re.compile(rf"(?i)(?:^|, |\band |\bis )not [$€£¥₹]?(-?{DECIMAL})(?=[,.;]? but |[,;] |\.?$)")
_BEFORE_DOUBT = re.compile(rf"(?i)\b(?:{BEFORE_DOUBT})\b[^,;:]*?(?:\d|\\[a-z])")
_AFTER_DOUBT = re.compile(rf"(?i)\b(?:{AFTER_DOUBT})\b|\?|^(?:or|nor)\b")


@dataclass(frozen=True)
class Formula:
    text: str
    unit: str = ""  # a currency, % or °, or else the word that follows it


def formulas_in(statement: str, is_boxed: bool = False) -> list[Formula]:
    """Return what a statement gives as its answer. Nothing, if it denies that, bounds it or leaves it unfinished."""
    if len(statement) > MAX_STATEMENT or "~~" in statement:  # or struck out
        return []
    if not is_boxed:
        statement = conclusion(statement.strip())
    sentence = normalised(numbers_in_digits(_SPAN.sub(r" \1 ", statement.replace("$$", "$")).strip()))
    denied = _DENIED.findall(sentence)
    sentence = _DENIED.sub(" ", sentence).strip()
    if _BEFORE_DOUBT.search(sentence) or _AFTER_DOUBT.search(sentence):
        return []

    pieces = list(_pieces(sentence, is_boxed))
    words = {text.lower() for text, is_word in pieces if is_word} - {",", ";", ".", "and"}
    found = _with_units(pieces, keep_letters=not words)
    if not is_boxed and words and "or" not in words:
        found = _results(found)
    if is_boxed and words and (not found or any(_DANGLING.search(each.text) for each in found)):
        found = [Formula(sentence)]  # its words are products, as in `abc - 1`
    if any(each.text in denied or _SIDE_BY_SIDE.search(each.text) for each in found):
        return []
    if not is_boxed and words and any(_DANGLING.search(each.text) for each in found):
        return []
    return found


def _pieces(sentence: str, is_boxed: bool) -> Iterator[tuple[str, bool]]:
    """Cut a sentence into words, and the runs of mathematics between them. Yields each with whether it is a word."""
    run, braces, brackets = "", 0, 0
    for token in _TOKEN.finditer(sentence):
        text, kind = token[0], token.lastgroup
        if kind == "stop":
            is_word = not (braces or brackets or (is_boxed and text in ",;:!"))
        elif kind == "word":
            is_word = not braces and _is_word(text, before=run, after=sentence[token.end() :])
        else:
            is_word = kind in ("label", "foreign") or (kind == "unit" and not braces and bool(run.strip()))
        if is_word:
            yield run, False
            yield re.sub(r"^[-/]|\\[a-z]+ ?\{ ?(\w) ?\}", r"\1", text), True
            run, brackets = "", 0
            continue
        if run or text != "{":  # one that opens a run is JSON's
            braces = max(0, braces + (text == "{") - (text == "}"))
        brackets = max(0, brackets + (text in ("(", "[", r"\{")) - (text in (")", "]", r"\}")))
        run += text
    yield run, False


def _is_word(letters: str, before: str, after: str) -> bool:
    """Tell a word or a unit from a product of variables."""
    stem = letters.partition("^")[0]
    follows_number = plain_number(_CURRENCY.sub("", before).strip().rpartition("=")[2].strip()) is not None
    ends_formula = not re.match(r" ?[-+*/^=<>(\\\d]", after)
    if follows_number and ends_formula and known_unit(stem) and (len(stem) > 1 or stem == "g"):
        return True
    if follows_number and ends_formula and before.endswith(" ") and "\\frac" not in before:
        return len(stem) > 1 or stem in "mshLNJWVAC"
    if stem in ("a", "A", "I"):
        return bool(re.match(r" [\w$]", after)) and not re.search(r"\w$", before)
    if re.fullmatch(r"[a-z]{1,2}(?:[-/][a-z]{1,2})+", stem) and not known_unit(stem):
        return False
    if re.search(r"[\d)}^_]$", before) and stem.isalpha():  # as in 2xyz
        return len(stem) > 3
    return len(stem) > 2 or stem.lower() in _SHORT_WORDS.split() or (len(stem) == 2 and bool(known_unit(stem)))


def _with_units(pieces: list[tuple[str, bool]], keep_letters: bool) -> list[Formula]:
    found = []
    for (text, is_word), (following, _) in zip(pieces, [*pieces[1:], ("", True)], strict=True):
        text = _balanced(text.strip())
        if is_word or not (_IS_FORMULA.search(text) or (keep_letters and text and len(pieces) == 1)):
            continue
        currency = _CURRENCY.search(text)
        text = _CURRENCY.sub("", text).strip()
        suffix = _SUFFIX.search(text)
        if suffix:
            found.append(Formula(text[: suffix.start()], "%" if suffix[0] == "%" else f"°{suffix[1]}"))
        elif currency:
            found.append(Formula(text, currency[0]))
        elif following[:1].isalpha() and following not in ("and", "or"):
            name, caret, power = following.partition("^")
            found.append(Formula(text, (known_unit(name) or name) + caret + power))
        else:
            found.append(Formula(text))
    return found


def _balanced(run: str) -> str:
    """Drop a bracket whose partner lies beyond a word, as in "(72 clips)"."""
    excess = sum(map(run.count, "([{")) - sum(map(run.count, ")]}"))
    if excess > 0:
        return run.lstrip("([{").rstrip("([ ")
    return run.rstrip(")]}") if excess < 0 else run


def _results(found: list[Formula]) -> list[Formula]:
    """Leave out the working before a sentence's last equation. Other values for the same variable stay."""
    equations = [index for index, each in enumerate(found) if "=" in each.text]
    if not equations:
        return found
    last, *later = found[equations[-1] :]
    left = last.text.partition("=")[0].strip()
    if not left or _DANGLING.search(left):
        return [replace(last, text=last.text.rpartition("=")[2].strip()), *later]
    rivals = [each for each in found[: equations[-1]] if each.text.partition("=")[0].strip() == left]
    return [*rivals, last, *later]
