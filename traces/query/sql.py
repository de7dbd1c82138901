"""A user's SQL over a trace folder. Each table has its journals' rows too, and only the latest of each id."""

import re
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow.fs import LocalFileSystem

from rolltap.core.disk import names_in
from rolltap.core.errors import RolltapError
from rolltap.traces.query.columns import JournalTail, require_columns
from rolltap.traces.query.database import Database
from rolltap.traces.query.dataset import Dataset
from rolltap.traces.store.journal import journals_among
from rolltap.traces.store.parquet import TABLES, Damaged, blaming, reading, schema, table_files
from rolltap.traces.store.tombstones import read_tombstones

KEYS = {
    "calls": "episode_id, call_id",
    "episodes": "episode_id",
    "scores": "episode_id, tier, name, turn_id",
    "findings": "episode_id, kind, source, path, call_id",
    "attempts": "episode_id",
    "confessions": "episode_id, call_id",
}
_ATTEMPTS = 8
_SCAN_BYTES = 256 << 20  # a larger file is scanned by row groups: an Arrow array holds only 2 GB of text

# Through Arrow, since DuckDB's own reader does not check the pages' checksums.
_FORMAT = ds.ParquetFileFormat(
    default_fragment_scan_options=ds.ParquetFragmentScanOptions(page_checksum_verification=True, pre_buffer=False)
)


def run_sql(dataset: Dataset, query: str, **tables: Any) -> Any:
    """Run a query and return an Arrow table. `tables` are further tables that the query may name."""
    words = set(re.findall(r"\w+", query.lower()))
    listing = bool(words & {"show", "information_schema"})
    if "summary" in words or listing:
        dataset.prepare()
        tables["summary"] = dataset.summary()
    named = [table for table in TABLES if table in words or listing]
    careful = False
    for _ in range(_ATTEMPTS):
        files: list[Path] = []
        try:
            with closing(Database()) as database:
                for name, data in tables.items():
                    database.connection.register(name, data)
                _open_views(database, dataset.folder, named, dataset.problems, careful, files)
                return _result(database, query)
        except FileNotFoundError:
            continue
        except duckdb.Error as error:
            if all(path.exists() for path in files):
                if careful or not re.search("IOError|CRC|Arrow|get_next|Parquet", str(error)):
                    raise RolltapError(_explained(error)) from error
                careful = True
    raise RolltapError(f"the files of {dataset.folder} were merged during each of {_ATTEMPTS} tries. Try again")


def _result(database: Database, query: str) -> Any:
    """Run a query. Its strings come as Arrow's large ones if a column holds over 2 GB of them."""
    result = database.connection.sql(query)
    if result is None:
        return pa.table({})
    try:
        return result.to_arrow_table()
    except duckdb.Error as error:
        if "arrow_large_buffer_size" not in str(error):
            raise
    database.run("SET arrow_large_buffer_size = true")
    return database.table(query)


def plain_rows(data: Any) -> tuple[list[str], Iterator[list[Any]]]:
    """Give the column names, made distinct, and the rows. Sums of integers are ints, and intervals are seconds."""
    names: list[str] = []
    for name in data.column_names:
        distinct = name
        number = 0
        while distinct in names:
            number += 1
            distinct = f"{name}_{number}"
        names.append(distinct)

    def rows() -> Iterator[list[Any]]:
        for batch in data.to_batches(1024):
            for row in zip(*map(_values, batch.columns), strict=True):
                yield list(map(_plain, row))

    return names, rows()


def _values(column: Any) -> list[Any]:
    try:
        values: list[Any] = column.to_pylist()
    except (OverflowError, ValueError) as error:
        raise RolltapError(f"a {column.type} cannot be shown ({error}). Cast it to VARCHAR") from error
    return values


def _plain(value: Any) -> Any:
    if isinstance(value, pa.MonthDayNano):
        return (30 * value.months + value.days) * 86_400 + value.nanoseconds / 1e9
    return int(value) if isinstance(value, Decimal) and value.as_tuple().exponent == 0 else value


def _open_views(
    database: Database, folder: Path, tables: list[str], problems: dict[Path, str], careful: bool, files: list[Path]
) -> None:
    """Create a view of each table, and add the files that they read to `files`."""
    # Rows move only from journals to tables, so the journals are read first.
    journals = folder / "journal"
    names = names_in(journals)
    tails = [JournalTail(journals / name).new_rows(problems) for name in journals_among(journals, names, problems)]
    tombstones = read_tombstones(journals, names, problems)
    database.run(
        "CREATE SCHEMA _own; CREATE TABLE _own.tombstones AS SELECT unnest(?::VARCHAR[]) AS episode_id", [*tombstones]
    )
    for table in tables:
        paths = [folder / table / name for name in table_files(folder / table, names_in(folder / table), problems)]
        files += paths
        fragments = [fragment for path in paths for fragment in _sound_parts(path, problems, careful)]
        parts = [ds.FileSystemDataset(fragments, schema(table), _FORMAT)]
        parts += [ds.dataset(tail[table].select(schema(table).names)) for tail in tails if table in tail]
        database.connection.register(f"all_{table}", ds.dataset(parts))
        _open_view(database, table, bool(tombstones))


def _open_view(database: Database, table: str, has_tombstones: bool) -> None:
    """Create the view that has the latest version of each of a table's rows."""
    keys = KEYS[table]
    rows = f"all_{table}"
    if has_tombstones:
        rows = f"(SELECT * FROM {rows} WHERE episode_id NOT IN (FROM _own.tombstones))"
    order = "status = 'open', " if table == "episodes" else ""  # an episode that has ended stays so
    latest = f"QUALIFY row_number() OVER (PARTITION BY {keys} ORDER BY {order}recorded_at DESC) = 1"
    view = f"FROM {rows} {latest}"
    if table == "calls":  # the window holds all its rows in memory, so it gets only episodes with a repeated id
        repeated = f"SELECT DISTINCT episode_id FROM {rows} GROUP BY {keys} HAVING count(*) > 1"
        database.run(f"CREATE TABLE _own.repeated AS {repeated}")
        view = f"FROM {rows}"
        if database.rows("FROM _own.repeated LIMIT 1"):
            test = "episode_id IN (FROM _own.repeated)"
            view = f"FROM {rows} WHERE NOT {test} UNION ALL FROM {rows} WHERE {test} {latest}"
    database.run(f"CREATE VIEW {table} AS {view}")


def _sound_parts(path: Path, problems: dict[Path, str], careful: bool) -> list[Any]:
    """List a file's readable fragments. With `careful`, after a query met damage, every page is read to find it."""
    try:
        with reading(path) as file:
            require_columns(file, path)
            groups = list(range(file.num_row_groups))
            if careful:
                groups = [group for group in groups if _is_sound(file, group, path, problems)]
            size = sum(file.metadata.row_group(group).total_byte_size for group in groups)
    except Damaged as damage:
        problems[path] = str(damage)
        return []
    scans = [[group] for group in groups] if size > _SCAN_BYTES else [groups]
    return [_FORMAT.make_fragment(str(path.absolute()), LocalFileSystem(), row_groups=scan) for scan in scans if scan]


def _is_sound(file: Any, group: int, path: Path, problems: dict[Path, str]) -> bool:
    try:
        with blaming(path):
            file.read_row_group(group)
    except Damaged as damage:
        problems[path] = str(damage)
        return False
    return True


def _explained(error: duckdb.Error) -> str:
    text = str(error).partition("\n\nLINE")[0]
    if isinstance(error, duckdb.CatalogException) and "Table with name" in text:
        return f"{text.partition('!')[0]}. The tables are {', '.join(TABLES)} and summary."
    return text
