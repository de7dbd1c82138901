"""Chosen columns of a trace folder's files and journals, as Arrow tables. Damage is noted, and spares the rest."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rolltap.traces.store.journal import Entry, Scan
from rolltap.traces.store.journal_to_parquet import as_arrow, unfit_problem
from rolltap.traces.store.parquet import (
    TABLES,
    Damaged,
    blaming,
    mean_row_bytes,
    reading,
    with_later_columns,
    written_schema,
)


def file_columns(path: Path, names: Sequence[str], problems: dict[Path, str]) -> list[Any]:
    """Read small columns at once, `with_places`. Raises FileNotFoundError if the file has gone."""
    try:
        with reading(path) as file:
            require_columns(file, path)
            groups = range(file.num_row_groups)
            counts = [file.metadata.row_group(group).num_rows for group in groups]
            data = with_later_columns(file.read(names, use_threads=False), path.parent.name, names)
            sizes = [mean_row_bytes(file, group) for group in groups]
            return [with_places(data, np.repeat(groups, counts), np.repeat(sizes, counts))]
    except Damaged:
        return list(group_columns(path, names, problems))


def group_columns(path: Path, names: Sequence[str], problems: dict[Path, str]) -> Iterator[Any]:
    """Read as `file_columns` does, a row group at a time: a small file's text can unpack to gigabytes."""
    try:
        with reading(path) as file:
            require_columns(file, path)
            for group in range(file.num_row_groups):
                try:
                    with blaming(path):
                        data = file.read_row_group(group, names, use_threads=False)
                except Damaged as damage:
                    problems[path] = str(damage)
                else:
                    data = with_later_columns(data, path.parent.name, names)
                    yield with_places(data, np.full(len(data), group), np.full(len(data), mean_row_bytes(file, group)))
    except Damaged as damage:
        problems[path] = str(damage)


def require_columns(file: Any, path: Path) -> None:
    """Raise Damaged unless the file has every column that rolltap writes, with the same type."""
    actual = file.schema_arrow
    for field in written_schema(file, path.parent.name):
        if field.name not in actual.names or actual.field(field.name).type != field.type:
            raise Damaged(path, f"it has no column {field.name} of the type that rolltap writes")


class JournalTail:
    """A journal that may be growing. A row's `part` is its place in `entries`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: list[Entry] = []
        self._scan = Scan()
        self._unfit: list[Entry] = []

    def has_shrunk(self) -> bool:
        """Tell whether a failed commit was rolled back, perhaps with rows that have been read."""
        return self.path.stat().st_size < self._scan.offset

    def new_rows(self, problems: dict[Path, str]) -> dict[str, Any]:
        """Read the rows added since the last call, by table. Raises FileNotFoundError if the journal was rolled."""
        found = {}
        try:
            with suppress(EOFError), blaming(self.path), self.path.open("rb") as file:
                start = len(self.entries)
                self.entries += self._scan.advance(file)
                for table in TABLES:
                    parts = [at for at in range(start, len(self.entries)) if self.entries[at].table == table]
                    entries = [self.entries[at] for at in parts]
                    pieces = list(as_arrow(file, table, entries, self._unfit))
                    if pieces:
                        unfit = set(self._unfit)
                        parts = [at for at in parts if self.entries[at] not in unfit]
                        sizes = [self.entries[at].size for at in parts]
                        found[table] = with_places(pa.concat_tables(pieces), parts, sizes)
        except Damaged as damage:
            problems[self.path] = str(damage)
        if problem := self._scan.problem or unfit_problem(self._unfit):
            problems[self.path] = problem
        return found


def with_numbers(data: Any, name: str, numbers: Any) -> Any:
    """Append a column of integers without `pa.array`, which would import pandas."""
    buffer = pa.py_buffer(np.asarray(numbers, np.int32))
    return data.append_column(name, pa.Array.from_buffers(pa.int32(), len(data), [None, buffer]))


def with_places(data: Any, parts: Any, sizes: Any) -> Any:
    """Add `part`, each row's group or journal entry, and `stored_bytes`, about its size before compression."""
    return with_numbers(with_numbers(data, "part", parts), "stored_bytes", sizes)
