"""Read users' text files as people really save them: gzip, a BOM, UTF-16, Windows-1252, any line ending."""

import gzip
import json
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import charset_normalizer

from rolltap.core.errors import RolltapError
from rolltap.core.terminal import warn

ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]
"""In order of preference. The library's own ranking is statistical, and misreads short files, even in UTF-8."""

# Almost any bytes are valid Windows-1252. Another script comes out as a run of accents, and UTF-8 as "Ã©" or "â€™".
_GARBLED = re.compile(r"[^\x00-\x7f\xa0\u2013-\u2026]{4}|[ÂÃ\u201a][\xa0-\xbf]|â€")
_NOT_ASCII = re.compile(r"[A-Za-z]{0,20}[^\x00-\x7f]\w{0,20}")
_BETWEEN_RECORDS = re.compile(r"[\s\ufeff,]*")


def ending(path: Path) -> str:
    """Give a file's suffix in lower case, apart from any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path) -> str:
    """Read a text file, with every line ending as a newline."""
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise RolltapError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    readings = charset_normalizer.from_bytes(
        data, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if not readings:
        raise RolltapError(f"{path}: this is not text in a known encoding. Save the file as UTF-8.")
    reading = min(readings, key=lambda each: ENCODINGS.index(each.encoding))
    text = re.sub(r"\r+\n|\r", "\n", str(reading))
    if reading.encoding == "cp1252":
        _check_western(text, path)
    return text


def _check_western(text: str, path: Path) -> None:
    """Refuse text that Windows-1252 has garbled. Otherwise show a word of it, as no file names its code page."""
    garbled = _GARBLED.search(text)
    found = garbled or _NOT_ASCII.search(text)
    if not found:
        return
    line = text.count("\n", 0, found.start()) + 1
    if garbled:
        raise RolltapError(
            f"{path}:{line}: this is not UTF-8 throughout, and Windows-1252 gives {found[0]!r}. Save the file as UTF-8."
        )
    warn(
        f"{path}:{line}: this is not UTF-8, so it is read as Windows-1252, which gives {found[0]!r}. "
        "If that is wrong, save the file as UTF-8."
    )


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the objects of a JSON Lines file or a JSON array, each with its place ("file:line") for errors."""
    return json_records(read_text(path), path)


def json_records(text: str, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    position, end = 0, len(text)
    if text.lstrip().startswith("[") and text.rstrip().endswith("]"):
        position, end = text.index("[") + 1, text.rindex("]")
    line, previous_start = 1, 0
    while True:
        gap = _BETWEEN_RECORDS.match(text, position)
        start = gap.end() if gap else position
        if start >= end:
            return
        line += text.count("\n", previous_start, start)
        previous_start = start
        place = f"{path}:{line}"
        try:
            record, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            near = text[max(start, error.pos - 20) : error.pos + 20]
            raise RolltapError(f"{place}: not valid JSON: {error.msg.removesuffix(' at')}, near {near!r}") from error
        except (ValueError, RecursionError) as error:
            raise RolltapError(f"{place}: not valid JSON: {error}") from error
        if not isinstance(record, dict):
            raise RolltapError(f"{place}: expected a JSON object, found {json.dumps(record)[:40]}")
        yield place, record


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object. Raises if a key has two values, where `json` would keep the last."""
    record = dict(pairs)
    if len(record) < len(pairs):
        for key, value in pairs:
            if value is not record[key] and value != record[key]:
                raise ValueError(f"the key {key!r} is given twice")
    return record
