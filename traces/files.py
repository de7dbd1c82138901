"""Read users' text files as people really save them: gzip, a BOM, UTF-16, any line ending, blank lines."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rolltap.traces.errors import RolltapError


def ending(path: Path) -> str:
    """Its suffix in lower case, apart from any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise RolltapError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RolltapError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    return re.sub(r"\r+\n|\r", "\n", text)


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON Lines file or a JSON array, each with its place ("file:line") for errors."""
    text = read_text(path)
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s\ufeff,]*")
    position, end = 0, len(text)
    if text.lstrip().startswith("[") and text.rstrip().endswith("]"):
        position, end = text.index("[") + 1, text.rindex("]")
    line, counted = 1, 0
    while (match := gap.match(text, position)) and (position := match.end()) < end:
        line, counted = line + text.count("\n", counted, position), position
        try:
            record, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise RolltapError(f"{path}:{line}: not valid JSON: {getattr(error, 'msg', error)}") from error
        if not isinstance(record, dict):
            raise RolltapError(f"{path}:{line}: expected a JSON object, found {json.dumps(record)[:40]}")
        yield f"{path}:{line}", record
