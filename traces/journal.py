"""The journal's file format.

A header line names the format version. Each later line is one commit: a CRC-32 in eight hex digits, a space,
and a JSON list of rows. A line counts whole or not at all, and damage to one line spares the next.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from rolltap.traces.errors import RolltapError
from rolltap.traces.types import FORMAT_VERSION, Row

_MAGIC = b"rolltap-journal "
HEADER = b"%s%d\n" % (_MAGIC, FORMAT_VERSION)

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(list[Row]).decode


@dataclass
class Contents:
    rows: list[Row] = field(default_factory=list)
    damaged_lines: list[int] = field(default_factory=list)
    decoded: bytes = b""
    lines: int = 0


def encode_commit(rows: Sequence[Row]) -> bytes:
    payload = _encode(rows)
    return b"%08x %s\n" % (zlib.crc32(payload), payload)


def decode_journal(data: bytes, name: str, earlier: Contents | None = None) -> Contents:
    """Goes on from an `earlier` reading, if the journal has only grown since.

    A last line with no newline is a write that never finished. No client was told of it, so it is not damage.
    """
    if not (earlier and data.startswith(earlier.decoded)):
        earlier = Contents()
    *lines, unfinished = data[len(earlier.decoded) :].split(b"\n")
    decoded = data[: len(data) - len(unfinished)]
    contents = Contents([*earlier.rows], [*earlier.damaged_lines], decoded, earlier.lines + len(lines))
    for number, line in enumerate(lines, earlier.lines + 1):
        if number == 1 and line.startswith(_MAGIC) and line[len(_MAGIC) :].isdigit():
            check_version(int(line[len(_MAGIC) :]), name)
        elif line[:9] == b"%08x " % zlib.crc32(line[9:]):
            contents.rows += _decode(line[9:])
        else:
            contents.damaged_lines.append(number)
    return contents


def check_version(version: int, name: str) -> None:
    if version > FORMAT_VERSION:
        raise RolltapError(f"{name} is in trace format {version}, and this rolltap reads {FORMAT_VERSION}. Upgrade it.")
