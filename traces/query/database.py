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

    def load(self, path: Path, tables: Iterable[str]) -> None:
        """Add the rows of a file's tables to those of the same names. Checksums are verified on the way."""
        quoted = str(path.absolute()).replace("'", "''")
        self.run(f"ATTACH '{quoted}' AS saved (TYPE duckdb, READ_ONLY)")
        for table in tables:
            self.run(f"INSERT INTO {table} FROM saved.{table}")
        self.run("DETACH saved")

    @contextmanager
    def holding(self, name: str, data: Any) -> Iterator[None]:
        self.connection.register(name, data)
        try:
            yield
        finally:
            self.connection.unregister(name)
