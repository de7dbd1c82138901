"""Turn finished journals into Parquet, one row group at a time."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.json

from rolltap.core.disk import claim, sync
from rolltap.core.errors import describe
from rolltap.traces.store.journal import PACKED, Entry, Scan, read_parts
from rolltap.traces.store.parquet import GROUP_BYTES, TABLES, schema, writing

LARGE_ROW_BYTES = GROUP_BYTES // 2  # such a row is a group of its own, so that reading its neighbours stays cheap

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
    """Write a journal's rows to Parquet. The files take its name, so a roll that a crash cut short can be repeated."""
    scan = Scan()
    unfit: list[Entry] = []
    entries = sorted(scan.advance(file), key=attrgetter("episode_id"))  # an episode lies in few row groups
    if scan.too_new:
        raise ValueError(scan.too_new)
    for table in TABLES:
        in_table = [entry for entry in entries if entry.table == table]
        if in_table:
            with writing(path.parent.parent / table / f"{path.stem}.parquet") as writer:
                for data in as_arrow(file, table, in_table, unfit):
                    writer.write_table(data)
    problem = scan.problem or unfit_problem(unfit)
    if problem:
        log.warning("%s is kept as .damaged: %s", path, problem)
        path.rename(path.with_suffix(".damaged"))
    else:
        path.unlink()
    sync(path.parent)  # were it to come back after a power cut, with its files merged, its rows would be there twice


def as_arrow(file: BinaryIO, table: str, entries: Sequence[Entry], unfit: list[Entry]) -> Iterator[Any]:
    """Read a journal's rows of one table, a row group at a time. Those that its columns cannot hold go to `unfit`."""
    for group in _groups(entries):
        rows = [read_parts(file, entry) for entry in group]
        try:
            data = _parsed_by_arrow(table, [text for text, _ in rows])
        except pa.ArrowException:  # its JSON parser takes no row of over 1 MB, whatever the block size
            pieces = []
            for entry, (text, packed) in zip(group, rows, strict=True):
                try:
                    pieces.append(_with_packed(_parsed_in_python(table, text), [packed]))
                except (ValueError, TypeError, OverflowError):
                    unfit.append(entry)
            if pieces:
                yield pa.concat_tables(pieces)
        else:
            yield _with_packed(data, [packed for _, packed in rows])


def unfit_problem(unfit: Sequence[Entry]) -> str | None:
    """Describe the rows that `as_arrow` left out, if there are any."""
    if not unfit:
        return None
    return f"a row of episode {unfit[0].episode_id} holds a value that its column cannot; its other rows were read"


def _groups(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    group: list[Entry] = []
    size = 0
    for entry in entries:
        is_large = entry.size >= LARGE_ROW_BYTES
        if group and (is_large or size >= GROUP_BYTES):
            yield group
            group, size = [], 0
        if is_large:
            yield [entry]
        else:
            group.append(entry)
            size += entry.size
    if group:
        yield group


def _parsed_by_arrow(table: str, texts: list[bytes]) -> Any:
    """Parse rows of JSON the fast way, with no Python object for any field."""
    lines = b"\n".join(texts)
    return pyarrow.json.read_json(
        pa.BufferReader(lines),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1),
        pyarrow.json.ParseOptions(explicit_schema=schema(table), unexpected_field_behavior="ignore"),
    )


def _parsed_in_python(table: str, text: bytes) -> Any:
    """Parse one row of any size. pyarrow imports pandas for this, where that is installed."""
    row = msgspec.json.decode(text, type=TABLES[table])
    return pa.Table.from_pylist([msgspec.to_builtins(row, builtin_types=[datetime])], schema(table))


def _with_packed(data: Any, packed: list[list[bytes]]) -> Any:
    """Fill in the calls' ids and log-probabilities. Other tables' rows have none."""
    for (name, code), parts in zip(PACKED.items(), zip(*packed, strict=True), strict=False):
        place = data.schema.get_field_index(name)
        column = _lists(parts, packed=np.dtype(f"<{code}"), kind=data.field(place).type)
        data = data.set_column(place, name, column)
    return data


def _lists(parts: Sequence[bytes], packed: np.dtype[Any], kind: Any) -> Any:
    """Build an Arrow list array from each row's packed numbers, with no Python object for any number."""
    lengths = [len(part) // packed.itemsize for part in parts]
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    stored_dtype = f"{packed.kind}{kind.value_type.byte_width}"
    numbers = np.frombuffer(b"".join(parts), packed).astype(stored_dtype, copy=False)
    values = pa.Array.from_buffers(kind.value_type, len(numbers), [None, pa.py_buffer(numbers)])
    return pa.Array.from_buffers(kind, len(parts), [None, pa.py_buffer(offsets)], children=[values])
