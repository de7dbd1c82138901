"""Cut a message into the passages that become records, and a passage into sentences. Pure functions."""

import re
import textwrap

from rolltap.core.text import cut_middle

PASSAGE = 600  # characters. Most messages fit whole, so that a sentence keeps its subject
MAX_SENTENCES = 32  # of one record, that get a vector of their own

_BREAK = re.compile(
    r"(?<=\n)|(?<=[.!?。])(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)(?<!\bMrs\.)(?<!\b[ei]\.[ge]\.)(?<!\b[ap]\.m\.)(?= )"
)
_NAME = re.compile(r"(?<=[^.!?:\s] )[A-Z]\w+")
_WRAPPER = textwrap.TextWrapper(PASSAGE, expand_tabs=False, replace_whitespace=False, drop_whitespace=False)


def passages(text: str) -> list[str]:
    """Pack whole sentences into passages, word for word. Only a sentence that is longer than a passage is cut."""
    packed = [""]
    for sentence in _BREAK.split(text):
        for piece in _WRAPPER.wrap(sentence):
            if len(packed[-1]) + len(piece) > PASSAGE:
                packed.append("")
            packed[-1] += piece
    return [passage.strip() for passage in packed if passage.strip()]


def sentences(text: str) -> list[str]:
    return [sentence.strip() for sentence in _BREAK.split(text) if sentence.strip()]


def names_in(text: str) -> list[str]:
    """List the capitalised words that do not start a sentence."""
    return list(dict.fromkeys(_NAME.findall(text)))


def only_asks(text: str) -> bool:
    return all(sentence.endswith("?") for sentence in sentences(text))


def shortened(text: str, limit: int) -> str:
    """Put a text on one line, without its middle if it is too long."""
    text = " ".join(text.split())
    return text if len(text) <= limit else cut_middle(text, keep=limit - 3, marker=" … ")
