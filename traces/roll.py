"""Turn finished journals into Parquet, one row group at a time and with no Python object for any field."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.json

from rolltap.traces.disk import claim, sync
from rolltap.traces.errors import describe
from rolltap.traces.journal import PACKED, Entry, Scan, read_parts
from rolltap.traces.parquet import GROUP_BYTES, TABLES, schema, writing

log = logging.getLogger(__name__)


def roll_journals(folder: Path) -> int:
    """Roll each journal that has no live writer. Returns how many. One that cannot be rolled is logged, and stays."""
    rolled = 0
    for path in sorted((folder / "journal").glob("*.journal")):
        try:
            with suppress(FileNotFoundError), path.open("r+b", buffering=1 << 14) as file:
                if claim(file.fileno()) and path.exists():
                    _roll(path, file)
                    rolled += 1
        except (OSError, ValueError, pa.ArrowException) as error:
            log.error("cannot turn %s into Parquet, so its rows stay there: %s", path, describe(error))
    return rolled


def _roll(path: Path, file: BinaryIO) -> None:
    """The files take the journal's name, so a roll that a crash cut short can be done again."""
    scan = Scan()
    entries = sorted(scan.advance(file), key=attrgetter("episode_id"))  # an episode lies in few row groups
    for table in TABLES:
        if own := [entry for entry in entries if entry.table == table]:
            with writing(path.parent.parent / table / f"{path.stem}.parquet") as writer:
                for data in as_arrow(file, table, own):
                    writer.write_table(data)
    if scan.damaged_lines:
        log.warning("%s is damaged at line %d; it is kept as .damaged", path, scan.damaged_lines[0])
        path.rename(path.with_suffix(".damaged"))
    else:
        path.unlink()
    sync(path.parent)  # were it to come back after a power cut, with its files merged, its rows would be there twice


def as_arrow(file: BinaryIO, table: str, entries: Sequence[Entry]) -> Iterator[Any]:
    """A journal's rows of one table, a row group at a time."""
    for group in _groups(entries):
        yield _to_arrow(table, [read_parts(file, entry) for entry in group])


def _groups(entries: Sequence[Entry]) -> Iterator[Sequence[Entry]]:
    start = size = 0
    for end, entry in enumerate(entries, 1):
        size += entry.size
        if size >= GROUP_BYTES or end == len(entries):
            yield entries[start:end]
            start, size = end, 0


def _to_arrow(table: str, rows: list[tuple[bytes, list[bytes]]]) -> Any:
    text = b"\n".join(text for text, _ in rows)
    data = pyarrow.json.read_json(
        pa.BufferReader(text),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        pyarrow.json.ParseOptions(explicit_schema=schema(table), unexpected_field_behavior="ignore"),
    )
    for (name, code), parts in zip(PACKED.items(), zip(*(packed for _, packed in rows), strict=True), strict=False):
        place = data.schema.get_field_index(name)
        data = data.set_column(place, name, _lists(parts, np.dtype(f"<{code}"), data.field(place).type))
    return data


def _lists(parts: Sequence[bytes], packed: np.dtype[Any], kind: Any) -> Any:
    offsets = np.cumsum([0, *(len(part) // packed.itemsize for part in parts)], dtype=np.int32)
    numbers = np.frombuffer(b"".join(parts), packed).astype(f"{packed.kind}{kind.value_type.byte_width}", copy=False)
    values = pa.Array.from_buffers(kind.value_type, len(numbers), [None, pa.py_buffer(numbers)])
    return pa.Array.from_buffers(kind, len(parts), [None, pa.py_buffer(offsets)], children=[values])
