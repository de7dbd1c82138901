"""Chosen columns of a trace folder's files and journals, as Arrow tables. Damage is noted, and spares the rest."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rolltap.traces.journal import Entry, Scan
from rolltap.traces.parquet import TABLES, Damaged, blaming, reading, written_schema
from rolltap.traces.roll import as_arrow


def file_columns(path: Path, names: Sequence[str], problems: dict[Path, str]) -> list[Any]:
    """With one more, `part`: the row's group. Raises FileNotFoundError if its rows have moved."""
    pieces = []
    try:
        with reading(path) as file:
            require_columns(file, path)
            groups = range(file.num_row_groups)
            counts = [file.metadata.row_group(group).num_rows for group in groups]
            with suppress(Damaged), blaming(path):
                return [_with_parts(file.read(names, use_threads=False), np.repeat(groups, counts))]
            for group in groups:
                try:
                    with blaming(path):
                        data = file.read_row_group(group, names, use_threads=False)
                    pieces.append(_with_parts(data, np.full(len(data), group)))
                except Damaged as damage:
                    problems[path] = str(damage)
    except Damaged as damage:
        problems[path] = str(damage)
    return pieces


def require_columns(file: Any, path: Path) -> None:
    own, wanted = file.schema_arrow, written_schema(file, path.parent.name)
    if lacking := [f.name for f in wanted if f.name not in own.names or own.field(f.name).type != f.type]:
        raise Damaged(path, f"it has no column {lacking[0]} of the type that rolltap writes")


class JournalTail:
    """A journal that may be growing. A row's `part` is its place in `entries`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: list[Entry] = []
        self._scan = Scan()

    def has_shrunk(self) -> bool:
        """A commit that failed is taken back, and rows that were read may be among it."""
        return self.path.stat().st_size < self._scan.offset

    def new_rows(self, problems: dict[Path, str]) -> dict[str, Any]:
        """By table, with all columns. Raises FileNotFoundError if it has been rolled."""
        found = {}
        try:
            with suppress(EOFError), blaming(self.path), self.path.open("rb") as file:
                start = len(self.entries)
                self.entries += self._scan.advance(file)
                for table in TABLES:
                    if parts := [at for at in range(start, len(self.entries)) if self.entries[at].table == table]:
                        data = pa.concat_tables(as_arrow(file, table, [self.entries[at] for at in parts]))
                        found[table] = _with_parts(data, np.array(parts))
        except Damaged as damage:
            problems[self.path] = str(damage)
        if self._scan.damage:
            problems[self.path] = self._scan.damage
        return found


def with_numbers(data: Any, name: str, numbers: Any) -> Any:
    """Not by `pa.array`, which would import pandas."""
    buffer = pa.py_buffer(np.asarray(numbers, np.int32))
    return data.append_column(name, pa.Array.from_buffers(pa.int32(), len(data), [None, buffer]))


def _with_parts(data: Any, parts: Any) -> Any:
    return with_numbers(data, "part", parts)
