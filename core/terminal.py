"""Print to a terminal, in such a way that no text of a model's can drive it."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence

import msgspec

_encode = msgspec.json.Encoder(enc_hook=str, decimal_format="number").encode


def printable(text: str) -> str:
    """Escape control characters, so that a model's text cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def say(text: str) -> None:
    print(printable(text), flush=True)


def say_json(*values: object) -> None:
    """Print a line of JSON for each value. It is all ASCII, so that no text in it can drive a terminal."""
    for value in values:
        print(json.dumps(msgspec.json.decode(_encode(value))))
    sys.stdout.flush()


def grid(names: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Lay out a table with one line for each row. Nothing is cut, and a long cell shifts only its own row."""
    lines = [list(map(_cell, row)) for row in (names, *rows)]
    widths = [min(40, max(map(len, column))) for column in zip(*lines, strict=True)]
    return ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _cell(value: object) -> str:
    if value is None:
        return "NULL"
    text = _encode(value).decode() if isinstance(value, list | dict) else str(value)
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def warn(text: str) -> None:
    print(printable(f"warning: {text}"), file=sys.stderr)


def counted(count: int, noun: str) -> str:
    plural = "" if count == 1 else "s"
    return f"{count:,} {noun}{plural}"
