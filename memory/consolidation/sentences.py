"""Cut a message into the pieces that could each be a record. Pure functions."""

import re
from collections.abc import Set
from itertools import groupby

from rolltap.core.text import cut_middle

MAX_SENTENCES = 32  # of one message, from its two ends: the middle of a long one is something pasted
MAX_SENTENCE = 400  # characters, here and below
CORRECTION = 400

_CODE = re.compile(r"^ *```.*?(?:^ *```|\Z)", re.DOTALL | re.MULTILINE)
_BREAK = re.compile(
    r"\n|(?<=[.!?。])(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)(?<!\bMrs\.)(?<!\b[ei]\.[ge]\.)(?<!\b[ap]\.m\.)\s"
)


def sentences(text: str) -> list[str]:
    pieces = (piece.strip().removeprefix("- ") for piece in _BREAK.split(_CODE.sub("", text)))
    found = list(dict.fromkeys(piece for piece in pieces if len(piece) <= MAX_SENTENCE and " " in piece))
    return found if len(found) <= MAX_SENTENCES else found[: MAX_SENTENCES // 2] + found[-MAX_SENTENCES // 2 :]


def shortened(text: str, limit: int) -> str:
    """On one line, without its middle if it is too long."""
    text = " ".join(text.split())
    return text if len(text) <= limit else cut_middle(text, keep=limit - 3, marker=" … ")


def as_correction(reply: str) -> str:
    """What a record keeps of a reply that corrects it."""
    start = " ".join(reply.split())
    return start if len(start) <= CORRECTION else start[: CORRECTION - 1] + "…"


def without_clauses(text: str, words: Set[str]) -> str:
    """Those that hold none of these words, with a mark for each gap. Empty if none is left."""
    clauses = re.split(r"(?<=[.!?,;:])\s+", text)
    kept = ["…" if words & words_of(clause) else clause for clause in clauses]
    return " ".join(clause for clause, _ in groupby(kept)) if set(kept) != {"…"} else ""


def words_of(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.lower()))
