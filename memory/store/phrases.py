"""Find phrases in a text as whole words, blind to case and to white space. Pure functions."""

import functools
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from rolltap.memory.types import storable

# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no space between words, so each character counts as one.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uff66-\uff9f\U00020000-\U0003ffff"
_JSON_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/nrt])+')
_FEW = 32  # up to so many substring searches cost less than splitting a text into words


class Phrases:
    """Any number of phrases. One pass over a text looks for them all."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._by_longest_word: dict[str, list[str]] = defaultdict(list)
        for phrase in phrases:
            if words := _words(_folded(phrase)):
                self._by_longest_word[max(words, key=len)].append(_joined(words))

    def found_in(self, text: str | None) -> bool:
        """Tell whether the text holds any of them. It may be JSON, as a tool call's arguments are."""
        if not text:
            return False
        if self._found_in(text):
            return True
        unescaped = _JSON_ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text)
        return unescaped != text and self._found_in(unescaped)

    def _found_in(self, text: str) -> bool:
        text = _folded(text)
        keys = self._by_longest_word.keys()
        if len(keys) <= _FEW and not any(key in text for key in keys):
            return False
        words = _words(text)
        joined = _joined(words)
        return any(phrase in joined for key in keys & set(words) for phrase in self._by_longest_word[key])


def reaches_into(phrase: str, part: str, whole: str) -> bool:
    """Tell whether the phrase, where it stands in `whole`, shares a word with that part of it."""
    phrase, part, whole = (_joined(_words(_folded(text))) for text in (phrase, part, whole))
    part_start = whole.find(part)
    if part_start < 0:
        return False
    part_end = part_start + len(part) - 1  # each is padded with spaces, and neighbours share one
    starts = (match.start() for match in re.finditer(f"(?={re.escape(phrase)})", whole))
    return any(part_start < start + len(phrase) - 1 and start < part_end for start in starts)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", storable(text).casefold()).replace("\u2019", "'")


def _words(text: str) -> list[str]:
    """Split a text into words and single signs."""
    return _word_pattern().findall(text)


def _joined(words: list[str]) -> str:
    return f" {' '.join(words)} "


@functools.cache
def _word_pattern() -> re.Pattern[str]:
    """Build the pattern of a word. Accents and vowel signs belong to it, and "don't" is not "Don"."""
    marks = "".join(sign for sign in map(chr, range(0x2000)) if unicodedata.category(sign).startswith("M"))
    letter = rf"[^\W_{_UNSPACED}]"
    return re.compile(rf"{letter}+(?:[{marks}]+{letter}*)*(?:'t\b)?|\S")
