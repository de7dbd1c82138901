"""Read a user's table, whether it is JSON Lines, CSV or Parquet, as records that each know their place."""

import csv
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rolltap.traces.errors import RolltapError, describe
from rolltap.traces.files import ending, read_records, read_text

Records = Iterator[tuple[str, dict[str, Any]]]


def read_table(path: Path) -> Records:
    """By its name's ending, and otherwise as JSON."""
    return {".csv": _csv, ".tsv": _csv, ".parquet": _parquet}.get(ending(path), read_records)(path)


def _csv(path: Path) -> Records:
    """The first line that is not blank names the columns, and shows the separator. An empty cell is no value.

    A column is also there under its name in lower case, since spreadsheets tend to capitalise.
    """
    text, skipped = read_text(path), 0
    if text.startswith("sep="):  # Excel's own hint
        text, skipped = text.partition("\n")[2], 1
    header = text.lstrip().partition("\n")[0]
    separator = max(",;\t|", key=header.count)
    csv.field_size_limit(sys.maxsize)
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=f"{separator} " in header)
    names: list[str] = []
    while True:
        place = f"{path}:{skipped + reader.line_num + 1}"
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            raise RolltapError(f"{place}: not valid CSV: {error}. Is a quote left open?") from error
        if not any(cell.strip() for cell in cells):
            continue
        if not names:
            names = [cell.strip() for cell in cells]
            if twice := next((name for name in names if name and names.count(name) > 1), None):
                raise RolltapError(f"{place}: two columns are named {twice!r}")
        elif any(cell.strip() for cell in cells[len(names) :]):
            raise RolltapError(f"{place}: {len(cells)} cells, under a header of {len(names)}. Is the header first?")
        elif [cell.strip() for cell in cells] != names:  # files that were joined repeat it
            record = {name: cell for name, cell in zip(names, cells, strict=False) if name and cell}
            yield place, {name.lower(): cell for name, cell in record.items()} | record


def _parquet(path: Path) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.read_table(path)
        rows = table.to_pylist(maps_as_pydicts="strict")
    except (OSError, KeyError, pa.ArrowException) as error:
        raise RolltapError(f"{path}: not a readable Parquet file: {describe(error)}") from error
    structs = [field.name for field in table.schema if pa.types.is_struct(field.type)]
    for number, row in enumerate(rows, 1):
        for name in structs:  # a struct has the keys of every row, with null for those that this one lacks
            row[name] = row[name] and {key: value for key, value in row[name].items() if value is not None}
        yield f"{path}, row {number}", row
