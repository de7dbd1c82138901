"""Rows to and from Parquet. The columns are derived from the row types, so the two cannot drift apart."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import inspect

from rolltap.traces.journal import check_version
from rolltap.traces.types import FORMAT_VERSION, Call, Episode, Row, Score

TABLES: dict[str, type[Row]] = {"calls": Call, "episodes": Episode, "scores": Score}
VERSION_KEY = b"rolltap.format"
VERSION_METADATA = {VERSION_KEY: str(FORMAT_VERSION).encode()}

_SCALARS = {
    inspect.StrType: pa.string(),
    inspect.LiteralType: pa.string(),
    inspect.IntType: pa.int64(),
    inspect.FloatType: pa.float64(),
    inspect.BoolType: pa.bool_(),
    inspect.DateTimeType: pa.timestamp("us", "UTC"),
}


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


def schema(table: str) -> Any:
    return pa.schema(_arrow_type(inspect.type_info(TABLES[table])), metadata=VERSION_METADATA)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def appearing_whole(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Write to the path given, and `path` appears complete and on disk, or not at all."""
    partial = (scratch or path.parent) / f".{path.name}.partial"
    try:
        yield partial
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_segment(folder: Path, segment: str, rows: list[Row]) -> None:
    """One file for each table that has rows. Writing a segment again gives the same files, so recovery can repeat."""
    for table, row_type in TABLES.items():
        records = [_record(row) for row in rows if isinstance(row, row_type)]
        if records:
            with appearing_whole(folder / table / f"{segment}.parquet", folder / "journal") as partial:
                data = pa.Table.from_pylist(records, schema(table))
                pq.write_table(data, partial, compression="zstd", write_page_checksum=True)


def _record(row: Row) -> Any:
    return msgspec.to_builtins(row, builtin_types=(type(row.recorded_at),))


def read_table(path: Path, columns: list[str] | None = None) -> Any:
    """Raises OSError or ValueError if the file is damaged or not ours."""
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        version = (file.schema_arrow.metadata or {}).get(VERSION_KEY, b"")
        if not version.isdigit():
            raise ValueError("it was not written by rolltap")
        check_version(int(version), str(path))
        return file.read(columns, use_threads=False)


def read_rows(path: Path, episode_ids: Iterable[str]) -> list[Row]:
    data, wanted = read_table(path), set(episode_ids)
    rows = [index for index, key in enumerate(data["episode_id"].to_pylist()) if key in wanted]
    row_type = TABLES[path.parent.name]
    return [msgspec.convert(record, row_type) for index in rows for record in data.slice(index, 1).to_pylist()]
