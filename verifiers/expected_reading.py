"""Find the answer that a reply states. It never sees the expected one, so listing many gains nothing."""

import re
from collections.abc import Iterator
from fractions import Fraction

TAIL = 20_000  # of a reply, in characters
MAX_ANSWERS = 50

_NUMBER = r"-?(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![0-9])|[0-9]+|(?=\.[0-9]))(?:\.[0-9]+)?"
_IN_PROSE = re.compile(rf"(?<![\w.]){_NUMBER}(?:/[0-9]+)?%?")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_INSIDE = r"((?:[^\\]|\\[^\[(]){0,1000}?)"  # it stops at the next opening, or a run of those would be slow
_DISPLAY = re.compile(rf"(?<!\\)(?:\\\[{_INSIDE}\\\]|\\\({_INSIDE}\\\))|\$\$([^$]*)\$\$", re.DOTALL)
_HASHES = re.compile(r"####[ \t]*(.+)")
_ANNOUNCED = re.compile(r"\banswer(?: is\b:?|\**:)[*\s]*((?:(?!\banswer(?: is\b|:)).)+)", re.IGNORECASE)
_BARE = re.compile(r"^[ \t]*([^\sA-Za-z=]+)[ \t]*$", re.MULTILINE)
_SPAN = re.compile(r"(?<!\\)\$([^$]+)(?<!\\)\$")
_WORD = re.compile(r"(?<![^\s(])(?!(?:sin|cos|tan|log|exp|sqrt)\b)(?:[^\W\d_]{3,}|or|is|to)(?![^\s.,:;!?)])")
_WRAPPED = re.compile(
    r"""\\(?:text(?:bf|it|rm|tt)?|math(?:rm|bf)|mbox) ?\{(.*)\}|\$(.*)\$|["“](.*)["”]|['\u2018](.*)['\u2019]"""
)

_Mark = tuple[int, int, str]  # where it starts and ends, and what it holds


def boxed(reply: str) -> list[str]:
    return _last_run(text := reply[-TAIL:], list(_boxes(text)))


def after_hashes(reply: str) -> list[str]:
    """GSM8K's form. Only on the last line, since it is also a Markdown heading."""
    text = reply[-TAIL:].rstrip()
    return _last_run(text, _marks(_HASHES, text)) if _HASHES.search(text.rpartition("\n")[2]) else []


def marked(reply: str) -> list[str]:
    """What it boxes, or else puts after `####`, or else after "the answer is" or "Answer:"."""
    text = _one_line_formulas(reply[-TAIL:])
    return boxed(reply) or after_hashes(reply) or _last_run(text, _marks(_ANNOUNCED, text))


def formulas(reply: str) -> list[str]:
    """The mathematics in what it marks, or else in its last line."""
    if found := boxed(reply):
        return found
    text = _one_line_formulas(reply[-TAIL:]).strip()
    last = text.rpartition("\n")[2]
    stated = marked(reply) or (_last_run(text, _marks(_BARE, text)) if _BARE.match(last) else [last])
    return list(dict.fromkeys(formula for words in stated for formula in _formulas_in(unadorned(words))))


def unadorned(words: str) -> str:
    return words.strip().removesuffix(".").strip("*` ").removesuffix(".")


def spellings(words: str) -> Iterator[str]:
    """As written, and then without each layer of emphasis, quotes or LaTeX's text commands."""
    for _ in range(5):
        yield from (words, words := unadorned(words))
        if not (wrapped := _WRAPPED.fullmatch(words)):
            return
        words = wrapped[wrapped.lastindex or 0]


def plain_number(text: str) -> Fraction | None:
    text = text.strip().removeprefix("\\$").removeprefix("$")
    return (
        Fraction(text.replace(",", ""))
        if 0 < len(text) <= 1000 and re.fullmatch(_NUMBER, text) and text != "-"
        else None
    )


def _formulas_in(words: str) -> list[str]:
    if (spans := _SPAN.findall(words)) and not any(map(_WORD.search, spans)):
        return [*spans, *_IN_PROSE.findall(_SPAN.sub(" ", words))]
    if _WORD.search(words) or re.fullmatch(rf"{_NUMBER}(?:\s+{_NUMBER})+", words):
        return _IN_PROSE.findall(words.rpartition("=")[2].replace("$", ""))
    return [words] if words else []


def _one_line_formulas(text: str) -> str:
    return _DISPLAY.sub(lambda found: f"${' '.join(found[found.lastindex or 0].split())}$", text)


def _marks(pattern: re.Pattern[str], text: str) -> list[_Mark]:
    return [(found.start(), found.end(), found[1]) for found in pattern.finditer(text)]


def _boxes(text: str) -> Iterator[_Mark]:
    end = 0
    while box := _BOX.search(text, end):
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            if not (depth := depth + (brace[0] == "{") - (brace[0] == "}")):
                yield box.start(), (end := brace.end()), text[box.end() : brace.start()]
                break
        else:
            return


def _last_run(text: str, marks: list[_Mark]) -> list[str]:
    """The last mark, and those before it with no line of words between: together they are one list of answers."""
    first = len(marks) - 1
    while first > 0 and not re.search(r"\w", "".join(text[marks[first - 1][1] : marks[first][0]].split("\n")[1:-1])):
        first -= 1
    return list(dict.fromkeys(" ".join(mark[2].split()) for mark in marks[max(first, 0) :]))
