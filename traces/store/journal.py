"""The journal's file format.

A header line names the format version. Each later line is one commit: a CRC-32 in eight hex digits, a space, and then,
between tabs, the keys of its rows and each row. A line counts whole or not at all, and damage to one spares the next.

A row is JSON. A call's ids and log-probabilities follow it in base64: as JSON numbers, they would be most of the cost
of writing it. The keys come first so that a journal can be indexed without decoding any row.
"""

import os
import struct
import zlib
from binascii import a2b_base64, b2a_base64
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
from msgspec.structs import astuple, replace

from rolltap.traces.types import FORMAT_VERSION, Call, Row

_MAGIC = b"rolltap-journal "
HEADER = b"%s%d\n" % (_MAGIC, FORMAT_VERSION)
PACKED = {"prompt_ids": "i", "sampled_ids": "i", "logprobs": "d"}  # each with its `struct` code; little-endian

_EMPTIED = dict.fromkeys(PACKED, ())
_encode = msgspec.json.Encoder().encode
_decode_row = msgspec.json.Decoder(Row).decode
_decode_keys = msgspec.json.Decoder(list[tuple[str, str, str]]).decode


class Entry(NamedTuple):
    """A row's keys, and its place in its journal."""

    table: str
    episode_id: str
    history_hash: str
    offset: int
    size: int


def encode_commit(rows: Sequence[Row]) -> bytes:
    """Encode rows as one line of a journal. Raises ValueError if a row holds what cannot be stored."""
    keys = [(row.__struct_config__.tag, row.episode_id, getattr(row, "history_hash", "")) for row in rows]
    payload = b"\t".join([_encode(keys), *map(_encode_row, rows)])
    return b"%08x %s\n" % (zlib.crc32(payload), payload)


def _encode_row(row: Row) -> bytes:
    if not isinstance(row, Call):
        return _checked_json(row)
    parts = [_checked_json(replace(row, **_EMPTIED))]
    for name, code in PACKED.items():
        numbers = getattr(row, name)
        try:
            packed = struct.Struct(f"<{len(numbers)}{code}").pack(*numbers)
        except struct.error as error:
            raise ValueError(f"{name}: {error}") from error
        parts.append(b2a_base64(packed, newline=False))
    return b" ".join(parts)


def _checked_json(row: Row) -> bytes:
    """Encode a row. Raises ValueError for what JSON would take, and Parquet or a reader would not."""
    text = _encode(row)
    _decode_row(text)
    _check_ranges(astuple(row))
    return text


def _check_ranges(values: Sequence[object]) -> None:
    for value in values:
        if not value or isinstance(value, str):
            continue
        if isinstance(value, int):
            if not -(1 << 63) <= value < 1 << 63:
                raise ValueError("a number, such as a seed or a count of tokens, exceeds 64 bits")
        elif isinstance(value, tuple | list):
            _check_ranges(value)
        elif isinstance(value, datetime):
            if value.tzinfo is None:
                raise ValueError(f"the time {value} has no zone")
        elif isinstance(value, msgspec.Struct):
            _check_ranges(astuple(value))


def read_parts(file: BinaryIO, entry: Entry) -> tuple[bytes, list[bytes]]:
    """Read a row's JSON and the bytes of its PACKED fields. Raises EOFError if its commit was rolled back."""
    file.seek(entry.offset)
    data = file.read(entry.size)
    if len(data) < entry.size:
        raise EOFError
    if entry.table != "calls":
        return data, []
    text, *packed = data.rsplit(b" ", len(PACKED))
    return text, [a2b_base64(part) for part in packed]


def read_row(file: BinaryIO, entry: Entry) -> Row:
    text, packed = read_parts(file, entry)
    numbers = {}
    for (name, code), data in zip(PACKED.items(), packed, strict=False):
        count = len(data) // struct.calcsize(code)
        numbers[name] = struct.unpack(f"<{count}{code}", data)
    row: Row = _decode_row(text)
    return replace(row, **numbers)


@dataclass
class Scan:
    """How far a journal has been read. A journal only grows, but for a failed last commit, which ends it."""

    offset: int = 0
    lines: int = 0
    damaged_lines: list[int] = field(default_factory=list)
    too_new: str | None = None  # why none of its lines is read, if a later rolltap wrote it

    @property
    def problem(self) -> str | None:
        if self.too_new:
            return f"cannot be read: {self.too_new}"
        if self.damaged_lines:
            return f"damaged at line {self.damaged_lines[0]}; its other lines were read"
        return None

    def advance(self, file: BinaryIO) -> Iterator[Entry]:
        """Yield the entries of the lines that have not been read yet.

        A last line with no newline is an unfinished write. No client knows of it, so it is not damage.
        """
        file.seek(self.offset)
        for line in file:
            if self.too_new or not line.endswith(b"\n"):
                break
            if self.offset == 0 and line.startswith(_MAGIC) and line[len(_MAGIC) : -1].isdigit():
                self.too_new = format_problem(int(line[len(_MAGIC) :]))
            elif (entries := _entries(line, self.offset)) is None:
                self.damaged_lines.append(self.lines + 1)
            else:
                yield from entries
            self.offset += len(line)
            self.lines += 1
        if self.too_new:
            self.offset = file.seek(0, os.SEEK_END)


def _entries(line: bytes, offset: int) -> list[Entry] | None:
    """Index the rows of the line at this offset. Returns None if the line is damaged."""
    if line[:9] != b"%08x " % zlib.crc32(memoryview(line)[9:-1]):
        return None
    end = line.find(b"\t")
    try:
        keys = _decode_keys(line[9:end])
    except msgspec.DecodeError:
        return None
    entries = []
    for key in keys:
        start = end + 1
        end = line.find(b"\t", start)
        if end < 0:
            end = len(line) - 1  # the last row ends at the newline
        entries.append(Entry(*key, offset + start, end - start))
    return entries


def journals_among(folder: Path, names: Collection[str], problems: dict[Path, str]) -> list[str]:
    """Pick the journals among a folder's names, oldest first, and note the damaged ones in `problems`."""
    for name in names:
        if name.endswith(".damaged"):
            problem = "a damaged journal. Its whole lines are in the tables; delete it to accept the loss"
            problems[folder / name] = problem
    return sorted(name for name in names if name.endswith(".journal"))


def format_problem(version: int) -> str | None:
    """Say why a file of this format version cannot be read, if that is so."""
    if version > FORMAT_VERSION:
        return f"it is in trace format {version}, and this rolltap reads {FORMAT_VERSION}. Upgrade rolltap"
    return None
