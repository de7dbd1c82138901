"""Find the episodes that hold a text. There is no index: each search reads every file once."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolltap.traces.query.catalog import THREADS, Catalog, readers
from rolltap.traces.query.columns import JournalTail, group_columns
from rolltap.traces.query.matches import LABELS, SEARCHED, search_pattern

_IDS = ("episode_id", "call_id", "task_id", "group_id")

Matcher = Callable[[Any], Any]
"""Takes an Arrow array of strings, and gives the places of those that match."""


def containing(text: str) -> Matcher:
    """Match the strings that contain the text, in either case, also where JSON has escaped it."""
    pattern = search_pattern(text)

    def matching(strings: Any) -> Any:
        return np.from_dlpack(pc.indices_nonzero(pc.match_substring_regex(strings, pattern, ignore_case=True)))

    return matching


class Search:
    def __init__(self, catalog: Catalog, matching: Matcher, in_ids: bool = True) -> None:
        self._matching = matching
        self._skipped = () if in_ids else _IDS
        self._catalog = catalog
        self._in_files: dict[int, set[str]] = {}
        self._in_journals: dict[int, tuple[JournalTail, set[str]]] = {}

    def advance(self, deadline: float | None) -> tuple[set[str], float]:
        """Search until the deadline, newest files first. Returns all episodes found, and the share of files left."""
        self._catalog.refresh()
        holders = {number: holder for table in SEARCHED for number, holder in self._catalog.holders(table).items()}
        files: list[tuple[int, Path]] = []
        moved = False  # a file has vanished, so its rows are in one that the catalog has not listed yet
        for number, holder in holders.items():
            if isinstance(holder, JournalTail):
                try:
                    self._search_journal(number, holder.path)
                except FileNotFoundError:
                    moved = True
            elif number not in self._in_files:
                files.append((number, holder))

        # They are taken from the end: the small tables first, then the newest calls.
        files.sort(key=lambda file: (file[1].parent.name != "calls", file[1].name))
        with readers() as pool:
            while files and (deadline is None or time.monotonic() < deadline):
                batch = dict(files[-2 * THREADS :])
                del files[-2 * THREADS :]
                for number, hits in zip(batch, pool.map(self._in_file, batch.values()), strict=True):
                    if hits is None:
                        moved = True
                    else:
                        self._in_files[number] = hits
        if moved and not files:
            return self.advance(deadline)
        self._in_files = {number: hits for number, hits in self._in_files.items() if number in holders}
        self._in_journals = {number: read for number, read in self._in_journals.items() if number in holders}
        in_journals = (found for _, found in self._in_journals.values())
        return set().union(*self._in_files.values(), *in_journals), len(files) / max(1, len(holders))

    def _search_journal(self, number: int, path: Path) -> None:
        tail, found = self._in_journals.setdefault(number, (JournalTail(path), set()))
        for table, data in tail.new_rows(self._catalog.problems).items():
            found |= self._in(data.select(["episode_id", *SEARCHED[table]]))

    def _in_file(self, path: Path) -> set[str] | None:
        with suppress(FileNotFoundError):
            pieces = group_columns(path, ["episode_id", *SEARCHED[path.parent.name]], self._catalog.problems)
            return set().union(*map(self._in, pieces))
        return None

    def _in(self, data: Any) -> set[str]:
        found: set[str] = set()
        for batch in data.to_batches():
            columns = [batch[name] for name in batch.schema.names if name not in self._skipped]
            hits = [rows for column in columns for rows in self._rows(column, np.arange(len(batch)))]
            keys = batch["episode_id"].to_pylist()
            found.update(keys[row] for rows in hits for row in rows.tolist())
        return found

    def _rows(self, array: Any, rows: Any) -> Iterator[Any]:
        """Yield the rows in which an array's strings match, at any depth. `rows` has the row of each item."""
        if pa.types.is_string(array.type):
            yield rows[self._matching(array)]
        elif pa.types.is_list(array.type):
            items = array.flatten()
            if len(items):
                parents = np.from_dlpack(pc.list_parent_indices(array))
                yield from self._rows(items, rows[parents])
        elif pa.types.is_struct(array.type):
            for field, values in zip(array.type, array.flatten(), strict=True):
                if field.name not in LABELS:
                    yield from self._rows(values, rows)
