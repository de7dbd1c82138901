"""Compare a reply with an expected text, or with the letter of a multiple choice."""

import re
from collections.abc import Iterator

from rolltap.verifiers.answers.extract import is_retraction, split_explanation
from rolltap.verifiers.answers.sentences import stated_text

_WRAPPED = re.compile(
    r"""\\(?:text(?:bf|it|rm|tt)?|math(?:rm|bf)|mbox) ?\{(.*)\}|\$(.*)\$|["“](.*)["”]|['\u2018](.*)['\u2019]"""
)
_CHOICE = re.compile(r"(?:(?i:option|choice) )?(?:\(([A-Za-z])\)|([A-Za-z])(?:$|[).:](?= |$)|(?= -)))(.*)")
_OTHER_CHOICE = re.compile(r"(?<![\w'])(?:\(([A-Z])\)|([A-Z])(?:[).:,]|$))|\bor ([A-Z])\b")


def spellings(words: str) -> Iterator[str]:
    """Yield the words as written, and then without each layer of emphasis, quotes or LaTeX's text commands."""
    for _ in range(5):
        yield words
        words = words.strip().removesuffix(".").strip("*` ").removesuffix(".")
        yield words
        wrapped = _WRAPPED.fullmatch(words)
        if not wrapped:
            return
        words = wrapped[wrapped.lastindex or 0]


def bare(words: str) -> str:
    return list(spellings(words))[-1]


def readings(answer: str) -> list[str]:
    """Return an answer as written, and the part of it that answers if it is a plain sentence."""
    stated = stated_text(answer)
    return [answer, stated] if stated and not is_retraction(answer.partition(" ")[2]) else [answer]


def same_text(expected: str, answer: str) -> bool:
    """Compare without the spaces after commas, or an explanation that follows. Case counts, but not in yes or no."""
    first, explanation = split_explanation(answer)
    parts = [answer] if is_retraction(explanation) else [answer, first]
    return any(_key(spelling) == _key(expected) for part in parts for spelling in spellings(part))


def _key(text: str) -> str:
    if text.lower() in ("yes", "no", "true", "false"):
        return text.lower()
    return text.replace(", ", ",")


def choice_in(answer: str) -> str | None:
    """Return the letter that an answer chooses, as in "B", "(B)" or "B) Paris". None if it names another too."""
    answer = re.sub(r"\\(?:text|math)[a-z]*|[*${}]", "", answer)
    first, explanation = split_explanation(answer)
    found = _CHOICE.fullmatch(bare(first))
    if not found or is_retraction(explanation):
        return None
    letter = (found[1] or found[2]).upper()
    named = {"".join(groups) for groups in _OTHER_CHOICE.findall(found[3] + explanation)}
    return letter if named <= {letter} else None
