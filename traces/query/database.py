"""DuckDB as rolltap uses it: in memory unless a file is named, in UTC, and never fetching an extension."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import duckdb


class Database:
    def __init__(self, path: Path | None = None) -> None:
        self._spill = tempfile.TemporaryDirectory(prefix="rolltap-")  # by default it would spill into the user's folder
        options = {"autoinstall_known_extensions": False, "python_enable_replacements": False}
        self.connection = duckdb.connect(path or ":memory:", config={**options, "temp_directory": self._spill.name})
        self._borrowed: list[str] = []
        self.run("SET TimeZone = 'UTC'; SET enable_progress_bar = false")

    def close(self) -> None:
        self.connection.close()
        self._spill.cleanup()

    def run(self, sql: str, *values: object) -> None:
        self.connection.execute(sql, values or None)

    def rows(self, sql: str, *values: object) -> list[tuple[Any, ...]]:
        return self.connection.execute(sql, values or None).fetchall()

    def table(self, sql: str, *values: object) -> Any:
        return self.connection.sql(sql, params=list(values) or None).to_arrow_table()

    def save(self, path: Path, tables: Iterable[str]) -> None:
        """Write tables to a new file. A second database does it, since a failed write would disable this one."""
        with closing(Database(path)) as saved:
            for table in tables:
                with saved.holding("arriving", self.table(f"FROM {table}")):
                    saved.run(f"CREATE TABLE {table} AS FROM arriving")
            saved.run("CHECKPOINT")

    def borrow(self, path: Path, tables: Iterable[str]) -> None:
        """Let a file's tables stand in for the empty ones of the same names. They are read-only until `own`."""
        quoted = str(path.absolute()).replace("'", "''")
        self.run(f"ATTACH '{quoted}' AS saved (TYPE duckdb, READ_ONLY)")
        self._borrowed = list(tables)
        for table in self._borrowed:
            self.run(f"ALTER TABLE {table} RENAME TO empty_{table}; CREATE VIEW {table} AS FROM saved.{table}")

    def own(self) -> None:
        """Copy any borrowed tables into memory, so that they can change."""
        if not self._borrowed:
            return
        for table in self._borrowed:
            self.run(f"INSERT INTO empty_{table} FROM saved.{table}")
            self.run(f"DROP VIEW {table}; ALTER TABLE empty_{table} RENAME TO {table}")
        self.run("DETACH saved")
        self._borrowed = []

    @contextmanager
    def holding(self, name: str, data: Any) -> Iterator[None]:
        self.connection.register(name, data)
        try:
            yield
        finally:
            self.connection.unregister(name)
