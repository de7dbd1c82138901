"""DuckDB as rolltap uses it: in memory, in UTC, and never fetching an extension."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import duckdb


class Database:
    def __init__(self) -> None:
        self._spill = tempfile.TemporaryDirectory(prefix="rolltap-")  # by default it would spill into the user's folder
        options = {"autoinstall_known_extensions": False, "python_enable_replacements": False}
        self.connection = duckdb.connect(config={**options, "temp_directory": self._spill.name})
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

    @contextmanager
    def holding(self, name: str, data: Any) -> Iterator[None]:
        self.connection.register(name, data)
        try:
            yield
        finally:
            self.connection.unregister(name)
