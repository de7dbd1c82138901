"""Rows to and from Parquet. The columns are derived from the row types, so the two cannot drift apart.

Nothing here builds an Arrow array from Python values or turns an Arrow timestamp into one: either makes pyarrow import
pandas where it is installed, which costs a gateway 50 MB.
"""

import errno
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import inspect

from rolltap.core.disk import atomic_write
from rolltap.core.errors import describe
from rolltap.traces.store.journal import PACKED, format_problem
from rolltap.traces.types import (
    ADJUSTMENTS,
    FORMAT_VERSION,
    Call,
    Confession,
    Episode,
    Finding,
    Row,
    Score,
    StoredAttempt,
)

TABLES: dict[str, type[Row]] = {
    "calls": Call,
    "episodes": Episode,
    "scores": Score,
    "findings": Finding,
    "attempts": StoredAttempt,
    "confessions": Confession,
}
HISTORY_TABLES = ("calls", "episodes")  # the others hold what was found out afterwards
# An earlier release's files lack these, and read as if they were null.
LATER_COLUMNS = ("validated", "memory", "caller_id", "route", "grammar", "weight", "metrics", "turn_id")
SAMPLING_COLUMNS = ("sampling", "requested_sampling")  # an earlier release's lack the adjustments, likewise
VERSION_KEY = b"rolltap.format"
VERSION_METADATA = {VERSION_KEY: str(FORMAT_VERSION).encode()}
GROUP_BYTES = 1 << 20  # of a row group before compression: the least that reading an episode decodes

_FOREIGN = "it was not written by rolltap"
_OUR_SUFFIXES = (".parquet", ".journal", ".damaged", ".delete")
_TOKEN_IDS = pa.list_(pa.int32())
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TRANSIENT = {errno.EMFILE, errno.ENFILE, errno.ENOMEM}  # these say nothing about the file
_SCALARS = {
    inspect.StrType: pa.string(),
    inspect.LiteralType: pa.string(),
    inspect.IntType: pa.int64(),
    inspect.FloatType: pa.float64(),
    inspect.BoolType: pa.bool_(),
    inspect.DateTimeType: pa.timestamp("us", "UTC"),
}


class Damaged(Exception):
    """A file cannot be read: it is damaged, in a later format, or not ours."""

    def __init__(self, path: Path, why: str) -> None:
        super().__init__(f"cannot be read: {why}")
        self.path = path


def _arrow_type(kind: inspect.Type) -> Any:
    match kind:
        case inspect.Metadata(extra={"arrow": alias}):
            return pa.type_for_alias(alias)
        case inspect.UnionType(types=types):
            return _arrow_type(next(t for t in types if not isinstance(t, inspect.NoneType)))
        case inspect.VarTupleType(item_type=item):
            return pa.list_(_arrow_type(item))
        case inspect.StructType(fields=fields):
            return pa.struct([(f.name, _arrow_type(f.type)) for f in fields])
    return _SCALARS[type(kind)]


@functools.cache
def schema(table: str) -> Any:
    return pa.schema(_arrow_type(inspect.type_info(TABLES[table])))


def written_schema(file: Any, table: str) -> Any:
    """Give the schema that this file must have if it is ours, allowing for later columns and fields that it lacks."""
    present = {field.name: field.type for field in file.schema_arrow}
    fields = []
    for field in schema(table):
        if field.name in SAMPLING_COLUMNS:
            earlier = pa.struct([inner for inner in field.type if inner.name not in ADJUSTMENTS])
            if present.get(field.name) == earlier:
                field = field.with_type(earlier)
        if field.name in present or field.name not in LATER_COLUMNS:
            fields.append(field)
    return pa.schema(fields)


def read_group(file: Any, group: int, table: str) -> Any:
    """Read a row group, with every column of the current schema."""
    return with_later_columns(file.read_row_group(group, use_threads=False), table, schema(table).names)


def with_later_columns(data: Any, table: str, names: Sequence[str]) -> Any:
    """Select the named columns, in that order. Those that an earlier release did not write are null."""
    for name in names:
        if name in LATER_COLUMNS and name not in data.column_names:
            field = schema(table).field(name)
            data = data.append_column(field, pa.nulls(len(data), field.type))
        elif name in SAMPLING_COLUMNS:
            field = schema(table).field(name)
            data = data.set_column(data.column_names.index(name), field, data[name].cast(field.type))
    return data.select(names)


@contextmanager
def writing(path: Path) -> Iterator[Any]:
    """Open a ParquetWriter for a table's new file. The file grows in journal/, where no reader of the tables looks."""
    options = {
        "compression": "zstd",
        "use_dictionary": False,  # zstd alone makes smaller files of token ids, and sooner
        "write_statistics": ["episode_id", "started_at", "recorded_at"],
        "write_page_checksum": True,
        "store_schema": False,  # Parquet's own types say it all
    }
    try:
        with (
            atomic_write(path, path.parent.parent / "journal", private=True) as partial,
            pq.ParquetWriter(partial, schema(path.parent.name), **options) as writer,
        ):
            writer.add_key_value_metadata(VERSION_METADATA)
            yield writer
    finally:
        pa.default_memory_pool().release_unused()


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn a failure to read the file into Damaged. A file that has gone is not damaged: its rows have moved."""
    try:
        yield
    except (OSError, ValueError, KeyError, OverflowError, msgspec.DecodeError, pa.ArrowException) as error:
        gone = isinstance(error, FileNotFoundError) and not path.is_symlink()
        if gone or isinstance(error, MemoryError) or getattr(error, "errno", None) in _TRANSIENT:
            raise
        raise Damaged(path, describe(error)) from error


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    """Open a table's file as a ParquetFile. Raises Damaged if it is unreadable, foreign or in a later format."""
    with blaming(path), pq.ParquetFile(path, page_checksum_verification=True, pre_buffer=False) as file:
        version = (file.metadata.metadata or {}).get(VERSION_KEY)
        if version is None:
            raise Damaged(path, _FOREIGN)
        if problem := format_problem(int(version)):
            raise Damaged(path, problem)
        yield file


def table_files(folder: Path, names: Collection[str], problems: dict[Path, str]) -> list[str]:
    """Pick a table's Parquet files. Any other visible file is a problem, as it stops pandas from reading the table."""
    files = []
    for name in sorted(names):
        if name.startswith("."):
            continue
        if name.endswith(".parquet"):
            files.append(name)
        else:
            problems[folder / name] = "not a Parquet file"
    return files


def hiding_rows(problems: Mapping[Path, str]) -> dict[Path, str]:
    """Pick the problem files that may hold rows which could not be read. A foreign file holds none."""
    return {
        path: problem
        for path, problem in problems.items()
        if path.suffix in _OUR_SUFFIXES and not problem.endswith(_FOREIGN)
    }


def mean_row_bytes(file: Any, group: int) -> int:
    """Give the mean size of a group's rows before compression. Only the file's footer is read for it."""
    metadata = file.metadata.row_group(group)
    return int(metadata.total_byte_size) // max(1, int(metadata.num_rows))


def read_columns(file: Any, group: int, names: list[str]) -> list[list[Any]]:
    data = file.read_row_group(group, names, use_threads=False)
    return [_values(data[name]) for name in names]


def read_rows(file: Any, group: int, table: str, episode_ids: Collection[str], ids: bool = True) -> list[Row]:
    """Read these episodes' rows from a row group. With `ids` off, calls lack their token ids and log-probabilities."""
    [keys] = read_columns(file, group, ["episode_id"])
    if not any(key in episode_ids for key in keys):
        return []
    names = None if ids else [name for name in schema(table).names if name not in PACKED]
    data = file.read_row_group(group, names, use_threads=False)
    start = 0
    runs = []
    for wanted, run in groupby(keys, episode_ids.__contains__):
        count = len(list(run))
        if wanted:
            runs.append(data.slice(start, count))
        start += count
    return [msgspec.convert(record, TABLES[table]) for record in records(pa.concat_tables(runs))]


def records(data: Any) -> list[dict[str, Any]]:
    """Convert an Arrow table to a dict for each row."""
    names = data.column_names
    columns = map(_values, data.columns)
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def _values(column: Any) -> list[Any]:
    if column.type == _SCALARS[inspect.DateTimeType]:
        counts = (count for chunk in column.chunks for count in chunk.view(pa.int64()).to_pylist())
        return [None if count is None else _EPOCH + timedelta(microseconds=count) for count in counts]
    if column.type == _TOKEN_IDS and not column.null_count:
        return [ids for chunk in column.chunks for ids in _token_ids(chunk)]
    values: list[Any] = column.to_pylist()
    return values


def _token_ids(lists: Any) -> Iterator[tuple[int, ...]]:
    """Convert lists of ids so that equal ids are one Python object: 8 bytes a token, where `to_pylist` takes 40."""
    distinct, places = np.unique(np.from_dlpack(lists.flatten()), return_inverse=True)
    ids = distinct.astype(object)[places]
    offsets = lists.offsets.to_pylist()
    for start, end in pairwise(offsets):
        yield tuple(ids[start - offsets[0] : end - offsets[0]].tolist())
