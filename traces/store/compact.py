"""Merge a table's small Parquet files into larger ones.

A merge first writes its plan to journal/, then makes the merged file appear, and only then deletes its inputs. So every
row is in some file at every moment, and whoever next takes the table's lock can finish a merge that a crash cut short.
"""

import math
import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from rolltap.core.disk import atomic_write, claim, make_private_folders, names_in, partial_path, sync
from rolltap.core.errors import RolltapError
from rolltap.traces.store.parquet import (
    GROUP_BYTES,
    TABLES,
    Damaged,
    read_group,
    reading,
    schema,
    writing,
    written_schema,
)

TIERS = (32 << 10, 256 << 10, 2 << 20)  # the sizes that files stay under. Larger ones are never written again
FAN_IN = 8  # the ratio of the tiers, so that a merge lifts its rows into the next
MERGE_BYTES = 32 << 20
MERGE_FILES = 256
SORT_BYTES = 4 * GROUP_BYTES  # all that a merge holds in memory, twice over


class _Plan(msgspec.Struct):
    merged: str
    inputs: list[str]


@dataclass
class Compactor:
    folder: Path
    problems: dict[Path, str] = field(default_factory=dict)  # files that are left alone, and why

    def tidy(self) -> None:
        """Merge each full tier once. Skips a table that another process is merging."""
        for table in TABLES:
            with self._holding(table, wait=False) as held:
                if not held:
                    continue
                for tier in TIERS:
                    files = self._tiers(table)[tier]
                    if len(files) >= FAN_IN:
                        self._merge(table, files)

    def compact(self) -> None:
        """Merge all small files, give older files today's columns, and note any file that is not ours."""
        for table in TABLES:
            with self._holding(table, wait=True) as held:
                while held:
                    files = sorted(file for tier in self._tiers(table).values() for file in tier)
                    if len(files) <= 1:
                        break
                    self._merge(table, files)
                for path in sorted((self.folder / table).glob("*.parquet")):
                    if self._is_ours(path) and held and not self._is_rolling(path) and _lacks_columns(path):
                        self._replace([path], partial(_sorted_runs, [path]))

    def without(self, path: Path, episode_ids: Set[str], clean: set[Path]) -> bool:
        """Rewrite a file without these episodes, and add the new file to `clean`. False if it must be tried later."""
        table = path.parent.name

        def kept() -> Iterator[Any]:
            with reading(path) as file:
                for group in range(file.num_row_groups):
                    data = read_group(file, group, table)
                    keep = [key not in episode_ids for key in data["episode_id"].to_pylist()]
                    if any(keep):
                        yield data.filter(_mask(keep))

        with self._holding(table, wait=True):
            if self._is_rolling(path):
                return False
            if path.exists() and self._is_ours(path):
                clean.add(self._replace([path], kept))
        return True

    def count_files(self) -> int:
        return sum(name.endswith(".parquet") for table in TABLES for name in names_in(self.folder / table))

    @contextmanager
    def _holding(self, table: str, wait: bool) -> Iterator[bool]:
        """Take a table's lock, and finish any merge that a crash cut short. Yields whether the lock was won."""
        make_private_folders(self.folder, [table, "journal"])
        descriptor = os.open(self.folder / table, os.O_RDONLY)
        try:
            held = claim(descriptor, wait)
            if held:
                self._finish(table)
            yield held
        finally:
            os.close(descriptor)

    def _tiers(self, table: str) -> dict[int, list[tuple[Path, int]]]:
        """Group the mergeable files by tier, with their sizes. One whose journal still exists may yet be rewritten."""
        names = names_in(self.folder / table)
        rolling = {name.removesuffix(".journal") + ".parquet" for name in names_in(self.folder / "journal")}
        tiers = defaultdict(list)
        for name in sorted(names - rolling):
            path = self.folder / table / name
            if not name.endswith(".parquet") or path in self.problems:
                continue
            with suppress(FileNotFoundError):
                size = path.stat().st_size
                for tier in TIERS:
                    if size < tier:
                        tiers[tier].append((path, size))
                        break
        return tiers

    def _merge(self, table: str, files: list[tuple[Path, int]]) -> None:
        inputs: list[Path] = []
        total = 0
        for path, size in files:
            if total < MERGE_BYTES and len(inputs) < MERGE_FILES and self._is_ours(path):
                inputs.append(path)
                total += size
        if len(inputs) > 1:
            self._replace(inputs, lambda: _sorted_runs(inputs))

    def _replace(self, inputs: list[Path], rows: Callable[[], Iterable[Any]]) -> Path:
        """Replace files with one of these rows. It is written even with no rows, as its name marks the work as done."""
        table = inputs[0].parent.name
        timestamp = inputs[0].stem.partition("-")[0]
        merged = self.folder / table / f"{timestamp}-m{secrets.token_hex(8)}.parquet"
        with atomic_write(self._plan_path(table), private=True) as plan:
            plan.write_bytes(msgspec.json.encode(_Plan(merged.name, [path.name for path in inputs])))
        count = 0
        try:
            with writing(merged) as writer:
                for data in rows():
                    count += data.num_rows
                    groups = max(1, round(data.nbytes / GROUP_BYTES))
                    writer.write_table(data, row_group_size=math.ceil(data.num_rows / groups))
        except Damaged as damage:
            self.problems[damage.path] = str(damage)
        finally:
            self._finish(table)
        if not count:
            merged.unlink(missing_ok=True)  # `datasets` cannot read a file with no rows
        return merged

    def _is_rolling(self, path: Path) -> bool:
        """Tell whether the file's journal still exists, so that a roll may write the file again."""
        return (self.folder / "journal" / f"{path.stem}.journal").exists()

    def _is_ours(self, path: Path) -> bool:
        try:
            with reading(path) as file:
                if not file.schema_arrow.equals(written_schema(file, path.parent.name)):
                    self.problems[path] = "its columns are not those that this rolltap writes"
        except Damaged as error:
            self.problems[path] = str(error)
        return path not in self.problems

    def _finish(self, table: str) -> None:
        """Delete the inputs of a merge whose file has appeared, or the remains of one whose file has not."""
        path = self._plan_path(table)
        partial_path(path).unlink(missing_ok=True)
        try:
            plan = msgspec.json.decode(path.read_bytes(), type=_Plan)
        except FileNotFoundError:
            return
        except msgspec.DecodeError as error:
            raise RolltapError(f"{path} is damaged, so {table}/ is not merged. Delete it to continue.") from error
        present = names_in(self.folder / table)  # a plan is only a file: it is not trusted to name any other path
        if plan.merged in present:
            sync(self.folder / table)
            for name in present.intersection(plan.inputs) - {plan.merged}:
                (self.folder / table / name).unlink()
            sync(self.folder / table)
        partial_path(Path(plan.merged), path.parent).unlink(missing_ok=True)
        path.unlink()

    def _plan_path(self, table: str) -> Path:
        return self.folder / "journal" / f"{table}.merge"


def _lacks_columns(path: Path) -> bool:
    with reading(path) as file:
        return not file.schema_arrow.equals(schema(path.parent.name))


def _mask(keep: list[bool]) -> Any:
    """Build an Arrow mask without `pa.array`, which would import pandas."""
    bits = pa.py_buffer(np.packbits(keep, bitorder="little"))
    return pa.Array.from_buffers(pa.bool_(), len(keep), [None, bits])


def _sorted_runs(paths: list[Path]) -> Iterator[Any]:
    """Yield the files' rows, a few megabytes at a time, each piece sorted by episode."""
    held: list[Any] = []
    size = 0
    for path in paths:
        with reading(path) as file:
            for group in range(file.num_row_groups):
                held.append(read_group(file, group, path.parent.name))
                size += held[-1].nbytes
                if size >= SORT_BYTES:
                    yield pa.concat_tables(held).sort_by("episode_id")
                    held, size = [], 0
    if size:
        yield pa.concat_tables(held).sort_by("episode_id")
