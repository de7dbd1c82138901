"""Read a user's table, whether it is JSON Lines, CSV or Parquet, as records that each know their place."""

import csv
import io
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rolltap.core.errors import RolltapError, describe
from rolltap.core.user_files import ending, json_records, read_text

Records = list[tuple[str, dict[str, Any]]]

SEPARATORS = ",;\t|"

_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_EXCELS_HINT = re.compile(r'"?sep=(.)"?[,;\t]*')
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


@dataclass(frozen=True)
class Table:
    records: Records
    separator: str | None = None  # of a CSV or TSV file, whose cells are all text
    columns: tuple[str, ...] = ()  # its header. A record lacks the columns whose cells are empty


def read_table(path: Path) -> Table:
    """Read a table in the format that its name's ending gives, and otherwise as JSON."""
    suffix = ending(path)
    if suffix == ".parquet":
        return _parquet(path)
    if suffix in _WORKBOOKS:
        raise RolltapError(f"{path}: workbooks are not read. Save the sheet as CSV, in UTF-8.")
    text = read_text(path)
    is_sheet_as_text = suffix == ".txt" and not text.lstrip().startswith(("{", "["))  # Excel's name for TSV
    if suffix in (".csv", ".tsv") or is_sheet_as_text:
        return _delimited(text, path)
    return Table(list(json_records(text, path)))


def _delimited(text: str, path: Path) -> Table:
    """Read CSV or TSV. The header names the columns and shows the separator. An empty cell is no value."""
    csv.field_size_limit(sys.maxsize)
    lines = text.split("\n")
    hint = _EXCELS_HINT.fullmatch(lines[0])
    if hint:
        lines[0] = ""
    start = _header_index(lines)
    if start is None:
        return Table([])
    default = "," if ending(path) == ".csv" else "\t"
    separator = hint[1] if hint else _separator_of(lines[start], default)

    rows = _rows(lines[start:], separator, path, first_line=start + 1)
    place, header = next(rows, ("", []))
    names = _names(header)
    for name in filter(None, names):
        if names.count(name) > 1:
            raise RolltapError(f"{place}: two columns are named {name!r}")
    records = [
        (place, _record(names, cells, place))
        for place, cells in rows
        if _names(cells) != names  # files that were joined repeat the header
    ]
    return Table(records, separator, tuple(filter(None, names)))


def _names(cells: list[str]) -> list[str]:
    return [cell.removeprefix("\ufeff").strip() for cell in cells]


def _header_index(lines: list[str]) -> int | None:
    """Find the first line with text, or the next if that is a title: one cell, with an empty row below it."""
    filled = [index for index, line in enumerate(lines) if line.strip(f'{SEPARATORS} "')]
    if len(filled) < 2:
        return filled[0] if filled else None
    first, second = filled[:2]
    is_title = second > first + 1 and _width(lines[first]) == 1 and _width(lines[second]) > 1
    return second if is_title else first


def _width(line: str, separators: str = SEPARATORS) -> int:
    """Count the cells of a line that hold text, under the separator that gives the most."""
    line = _QUOTED_CELL.sub("text", line)
    return max(sum(bool(cell.strip()) for cell in line.split(separator)) for separator in separators)


def _separator_of(header: str, default: str) -> str:
    if default == "\t" and "\t" in header:
        return default
    return max(default + SEPARATORS, key=lambda separator: (_width(header, separator), header.endswith(separator)))


def _rows(lines: list[str], separator: str, path: Path, first_line: int) -> Iterator[tuple[str, list[str]]]:
    """Yield the rows that are not empty, each with its place."""
    reader = csv.reader(
        io.StringIO("\n".join(lines)),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if separator == "\t" and _is_unquoted_tsv(lines) else csv.QUOTE_MINIMAL,
        skipinitialspace=f"{separator} " in lines[0],
        strict=True,
    )
    while True:
        place = f"{path}:{first_line + reader.line_num}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise RolltapError(
                f"{place}: not valid CSV: {error}. Put a cell that has quotes in quotes, and double its own."
            ) from error
        if cells is None:
            return
        if any(cell.strip() for cell in cells):
            yield place, cells


def _is_unquoted_tsv(lines: list[str]) -> bool:
    """Tell whether quotes are plain text here, as in Google Sheets' TSV, or enclose cells, as in Excel's.

    They are text if each line is a whole row, and some cell has a quote that a quoting writer would not leave so.
    """
    rows = [line.split("\t") for line in lines if line.strip()]
    if any(len(row) != len(rows[0]) for row in rows):
        return False
    cells = [cell.strip() for row in rows for cell in row]
    if len(rows[0]) == 1 and any(cell.count('"') % 2 for cell in cells):
        return False  # in a single column, the lines of a quoted cell look like whole rows
    return any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for cell in cells)


def _record(names: list[str], cells: list[str], place: str) -> dict[str, Any]:
    if any(cell.strip() for cell in cells[len(names) :]):
        raise RolltapError(
            f"{place}: {len(cells)} cells, under a header of {len(names)}. Is the header the first line, "
            "and is each cell that holds the separator in quotes?"
        )
    record = {}
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if not cell.strip():
            continue
        if name:
            record[name] = cell
        elif number > 1:  # pandas writes its index first, with no name
            raise RolltapError(
                f"{place}: column {number} holds {cell[:40]!r}, and has no name. Is the header the first line?"
            )
    return record


def _parquet(path: Path) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.read_table(path)
        rows = table.to_pylist(maps_as_pydicts="strict")
    except (OSError, KeyError, pa.ArrowException) as error:
        raise RolltapError(f"{path}: not a readable Parquet file: {describe(error)}") from error
    structs = [field.name for field in table.schema if pa.types.is_struct(field.type)]
    for row in rows:
        for name in structs:  # a struct has the keys of every row, with null for those that this one lacks
            if row[name]:
                row[name] = {key: value for key, value in row[name].items() if value is not None}
    return Table([(f"{path}, row {number}", row) for number, row in enumerate(rows, 1)])
