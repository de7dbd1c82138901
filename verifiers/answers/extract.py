"""Find where a reply states its answer. It never sees the expected one, so listing many gains nothing.

The answer is the last `\\boxed{}`, or else what `<answer>`, `####` or "answer is" marks. Failing those, it is the last
line for mathematics. For text it is the whole reply, or the end of a plain sentence such as "The capital is Paris"
(sentences.py).
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from rolltap.verifiers.answers.formulas import Formula, formulas_in

TAIL = 20_000  # of a reply, in characters
MAX_ANSWERS = 50

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_INSIDE = r"((?:[^\\]|\\[^\[(]){0,1000}?)"  # it stops at the next opening, or a run of those would be slow
_DISPLAY = re.compile(rf"(?<!\\)(?:\\\[{_INSIDE}\\\]|\\\({_INSIDE}\\\))|\$\$([^$]*)\$\$", re.DOTALL)
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_TOKEN_BOX = re.compile(r"<\|begin_of_box\|>([^<]*)<\|end_of_box\|>")  # GLM's
_EXPLAINED = re.compile(r"\A(.{1,40})(?=\n[\s#*]*(?:Explanation\**:|Here['\u2019]s (?:why|how)\b))")
_HASHES = re.compile(r"####[ \t]*(.+)")
_ANNOUNCEMENT = r"""\banswer(?: is\b:?|[*"]*:)"""
_ANNOUNCED = re.compile(
    rf"{_ANNOUNCEMENT}[*\s]*(?:(?:the |my )?(?:final |correct )?{_ANNOUNCEMENT}[*\s]*)?((?:(?!{_ANNOUNCEMENT}).)+)",
    re.IGNORECASE,
)
_BARE = re.compile(r"^[ \t]*+([^\sA-Za-z=]++)[ \t]*$", re.MULTILINE)

_EXPLANATION = re.compile(r"(?<=[.!])\s+(?=[A-Z])|,? (?:because|since|as|which)\b")
_DENIAL = re.compile(r"(?:\bnot|n't|\bthan)(?: be)?[ $*]*$", re.IGNORECASE)
_RETRACTION = re.compile(
    r"(?:^|[.!?,\n])[^\w\n]{0,9}(?:or\b|no[,.!]|(?:but )?wait\b|actually\b|hmm|correction\b)"
    r"|\bis (?:wrong|incorrect)\b"
    r"|\b(?:could|might|may) (?:also |instead )?be\b|\b(?:maybe|perhaps|possibly)\b",
    re.IGNORECASE,
)
_RIVAL_BEFORE = re.compile(r"(?<!\S)(\S*\d\S*) or[ $]*$")
_UNFINISHED = re.compile(
    r"(?:[,:(]|\.\.\.|…|[a-z,] a"
    r"|\b(?:an|the|and|or|but|so|then|if|of|to|for|with|by|from|at|is|are|was|were|has|have))$"
)


@dataclass(frozen=True)
class _Mark:
    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Statement:
    """The answers that a reply marks, and its text on both sides of them."""

    answers: list[str]
    before: str
    after: str
    is_boxed: bool

    @property
    def is_denied(self) -> bool:
        return bool(_DENIAL.search(self.before[-100:]))

    @property
    def is_retracted(self) -> bool:
        return bool(_RETRACTION.search(self.after))


def marked(reply: str) -> Statement | None:
    """Find what a reply boxes, or else puts in `<answer>`, after a final `####`, or after "the answer is"."""
    text = _one_line_formulas(reply[-TAIL:]).strip()
    boxes = list(_boxes(text))
    marks = boxes or _marks(_TAGGED, text) or _marks(_TOKEN_BOX, text) or _after_hashes(text)
    marks = marks or _marks(_ANNOUNCED, text) or _before_explanation(text)
    if not marks:
        return None
    run = _last_run(text, marks)
    return Statement(_texts(run), text[: run[0].start], text[run[-1].end :], is_boxed=bool(boxes))


def solution_answers(solution: str) -> list[str]:
    """Return what a worked solution puts after its final `####`, or else in its last box."""
    text = solution.strip()
    return _texts(_last_run(text, _after_hashes(text) or list(_boxes(text))))


def split_explanation(answer: str) -> tuple[str, str]:
    """Split the rest of a line into the answer, and the sentences or reasons that follow it."""
    explanation = _EXPLANATION.search(answer)
    end = explanation.start() if explanation else len(answer)
    return answer[:end], answer[end:]


def is_retraction(text: str) -> bool:
    return bool(_RETRACTION.search(text))


def formulas(reply: str) -> list[Formula]:
    """Return the mathematics that a reply marks, or else that of its last line. Nothing, if that is in doubt."""
    statement = marked(reply)
    if not statement:
        return _in_last_line(reply)
    if statement.is_denied or len(statement.answers) > MAX_ANSWERS:
        return []

    answers, after = statement.answers, statement.after
    if statement.is_boxed:
        stated = [formulas_in(answer, is_boxed=True) for answer in answers]
        stated += [formulas_in(rival) for rival in _RIVAL_BEFORE.findall(statement.before[-100:])]
        later = _marks(_ANNOUNCED, after)
        restated = formulas_in(split_explanation(later[-1].text)[0]) if later else []
        if len(restated) == 1:
            stated.append(restated)
    else:
        stated = [formulas_in(split_explanation(answer)[0]) for answer in answers]
        after = split_explanation(answers[-1])[1] + after
        listed = _BARE.match(after.lstrip("\r\n"))
        if listed and re.search(r"\d", listed[1]):
            stated.append(formulas_in(listed[1]))
    if is_retraction(after):  # it must then end on the same answer
        stated.append(_in_last_line(after))
    return _together(stated)


def _in_last_line(reply: str) -> list[Formula]:
    text = _one_line_formulas(reply[-TAIL:]).strip().removesuffix("```").strip()
    earlier, _, last = text.rpartition("\n")
    if _UNFINISHED.search(last) or re.search(r"\b(?:or|not)$", earlier.rstrip()[-9:]):
        return []
    lines = _texts(_last_run(text, _marks(_BARE, text))) if _BARE.match(last) else [last]
    if len(lines) > MAX_ANSWERS:
        return []
    return _together([formulas_in(line) for line in lines if re.search(r"[\w½-¾⅐-⅞]", line)])


def _together(stated: list[list[Formula]]) -> list[Formula]:
    if not all(stated):
        return []
    return list(dict.fromkeys(formula for found in stated for formula in found))


def _one_line_formulas(text: str) -> str:
    return _DISPLAY.sub(lambda found: f"${' '.join(found[found.lastindex or 0].split())}$", text)


def _marks(pattern: re.Pattern[str], text: str) -> list[_Mark]:
    return [_Mark(found.start(), found.end(), found[1]) for found in pattern.finditer(text)]


def _after_hashes(text: str) -> list[_Mark]:
    """Read GSM8K's form. It counts only on the last line, since it is also a Markdown heading."""
    return _marks(_HASHES, text) if _HASHES.search(text.rpartition("\n")[2]) else []


def _before_explanation(text: str) -> list[_Mark]:
    """Read a first line that is only an answer, if the rest is announced as its explanation."""
    return [mark for mark in _marks(_EXPLAINED, text) if re.fullmatch(r"[^\s!]+|\W*\d\S* \S+", mark.text.strip())]


def _boxes(text: str) -> Iterator[_Mark]:
    """Yield each outermost box. One that is cut off holds nothing."""
    end = 0
    while box := _BOX.search(text, end):
        depth, end, inside = 1, len(text), ""
        for brace in _BRACE.finditer(text, box.end()):
            depth += (brace[0] == "{") - (brace[0] == "}")
            if depth == 0:
                end, inside = brace.end(), text[box.end() : brace.start()]
                break
        yield _Mark(box.start(), end, inside)


def _last_run(text: str, marks: list[_Mark]) -> list[_Mark]:
    """Return the last mark, and those before it with no line of words between: they are one list of answers."""
    first = len(marks) - 1
    while first > 0:
        lines_between = text[marks[first - 1].end : marks[first].start].split("\n")[1:-1]
        if re.search(r"\w", "".join(lines_between)):
            break
        first -= 1
    return marks[first:]


def _texts(marks: list[_Mark]) -> list[str]:
    return list(dict.fromkeys(" ".join(mark.text.split()) for mark in marks))
