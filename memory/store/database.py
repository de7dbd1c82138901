"""The SQLite file: its tables, its version, and transactions that are on disk when they end."""

import json
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rolltap.core.errors import RolltapError
from rolltap.core.versioned import require_format

MEMORY_FORMAT = 2
AMONG = "IN (SELECT value FROM json_each(?))"

_APPLICATION = 0x524C544D  # "RLTM"
_SCHEMA = """
CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE namespaces (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE);

CREATE TABLE events (id INTEGER PRIMARY KEY AUTOINCREMENT, space INTEGER NOT NULL, role TEXT NOT NULL,
    text TEXT NOT NULL, at REAL NOT NULL, expires REAL, episode TEXT, answers INTEGER);
CREATE INDEX events_by_episode ON events (space, episode);
CREATE INDEX events_by_answered ON events (answers) WHERE answers IS NOT NULL;
CREATE INDEX events_by_expiry ON events (space, expires) WHERE expires IS NOT NULL;
CREATE TRIGGER events_stay BEFORE UPDATE ON events BEGIN SELECT RAISE(ABORT, 'events are never edited'); END;

CREATE TABLE records (id INTEGER PRIMARY KEY AUTOINCREMENT, space INTEGER NOT NULL, kind TEXT NOT NULL,
    role TEXT NOT NULL, text TEXT NOT NULL, at REAL NOT NULL, expires REAL, episode TEXT, task TEXT, reward REAL,
    vector BLOB NOT NULL);
CREATE INDEX records_by_space ON records (space);
CREATE INDEX records_by_episode ON records (space, episode) WHERE episode IS NOT NULL;
CREATE INDEX records_by_task ON records (space, task) WHERE task IS NOT NULL;
CREATE INDEX records_by_expiry ON records (space, expires) WHERE expires IS NOT NULL;
CREATE VIRTUAL TABLE words USING fts5 (text, content='', columnsize=0, tokenize='porter unicode61');

CREATE TABLE standings (version INTEGER PRIMARY KEY AUTOINCREMENT, space INTEGER NOT NULL, record INTEGER NOT NULL,
    state TEXT NOT NULL, successor INTEGER, shelved INTEGER NOT NULL, merged INTEGER NOT NULL, correction TEXT);
CREATE INDEX standings_by_space ON standings (space);
CREATE INDEX standings_by_record ON standings (record);
CREATE INDEX standings_by_successor ON standings (successor) WHERE successor IS NOT NULL;

CREATE TABLE sources (record INTEGER, event INTEGER, PRIMARY KEY (record, event)) WITHOUT ROWID;
CREATE INDEX sources_by_event ON sources (event);
CREATE TABLE chores (chore TEXT, space INTEGER, item INTEGER, PRIMARY KEY (chore, space, item)) WITHOUT ROWID;
CREATE TABLE snapshots (space INTEGER, group_id TEXT, version INTEGER NOT NULL, last_record INTEGER NOT NULL,
    PRIMARY KEY (space, group_id)) WITHOUT ROWID;

CREATE TABLE uses (space INTEGER, episode TEXT, record INTEGER, PRIMARY KEY (space, episode, record)) WITHOUT ROWID;
CREATE INDEX uses_by_record ON uses (record);
CREATE TABLE choices (id INTEGER PRIMARY KEY, space INTEGER NOT NULL, episode TEXT NOT NULL, group_id TEXT,
    situation TEXT NOT NULL, action TEXT NOT NULL, tokens INTEGER NOT NULL);
CREATE INDEX choices_by_episode ON choices (space, episode);
CREATE INDEX choices_by_group ON choices (space, group_id) WHERE group_id IS NOT NULL;
CREATE TABLE forgotten (space INTEGER, episode TEXT, PRIMARY KEY (space, episode)) WITHOUT ROWID;
CREATE TABLE outcomes (space INTEGER, episode TEXT, reward REAL NOT NULL, PRIMARY KEY (space, episode)) WITHOUT ROWID;
CREATE TABLE arms (space INTEGER, situation TEXT, action TEXT, value REAL NOT NULL, tries INTEGER NOT NULL,
    PRIMARY KEY (space, situation, action)) WITHOUT ROWID
"""


class Database:
    """Threads take turns. Other processes may have the file open too."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = threading.RLock()
        self._writing = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():  # closing a file would drop the locks that this process holds on it
                path.touch(0o600)
            self._sql = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
        except (OSError, sqlite3.Error) as error:
            raise RolltapError(f"{path} cannot be opened as a memory: {error}") from error
        try:
            self._prepare()
        except BaseException:
            self._sql.close()
            raise

    def _prepare(self) -> None:
        self._is_new()  # before any pragma changes a file that is not ours
        for pragma in ("journal_mode = WAL", "synchronous = FULL", "secure_delete = ON", "temp_store = MEMORY"):
            self.run(f"PRAGMA {pragma}")
        if self._is_new():
            with self.writing():
                if self._is_new():
                    for statement in _SCHEMA.split(";\n"):
                        self.run(statement)
                    self.run(f"PRAGMA application_id = {_APPLICATION}")
                    self.run(f"PRAGMA user_version = {MEMORY_FORMAT}")

    def _is_new(self) -> bool:
        application, version, tables = self.run(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )[0]
        if not (application or tables):
            return True
        if application != _APPLICATION:
            raise RolltapError(f"{self.path} is a SQLite file, but not a memory of rolltap's")
        if version != 1:  # which `migrate` brings up to date
            require_format(self.path, version, MEMORY_FORMAT)
        return False

    def close(self) -> None:
        with self.lock:
            self._sql.close()

    def run(self, statement: str, *values: object) -> list[Any]:
        try:
            with self.lock:
                return self._sql.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise RolltapError(f"memory {os.fspath(self.path)}: {error}") from error

    def column(self, statement: str, *values: object) -> list[Any]:
        return [row[0] for row in self.run(statement, *values)]

    def value(self, statement: str, *values: object) -> Any:
        return next(iter(self.column(statement, *values)), None)

    def insert(self, table: str, *values: object) -> int:
        with self.lock:
            self.run(f"INSERT INTO {table} VALUES ({', '.join('?' * len(values))})", *values)
            return int(self.value("SELECT last_insert_rowid()"))

    def note(self, name: str) -> str | None:
        return next(iter(self.column("SELECT value FROM notes WHERE name = ?", name)), None)

    def set_note(self, name: str, value: str) -> None:
        self.run("INSERT OR REPLACE INTO notes VALUES (?, ?)", name, value)

    @contextmanager
    def unsynced(self) -> Iterator[None]:
        """What is written here outlives a kill at once, and a power cut once any later write has been synced."""
        with self.lock:
            self.run("PRAGMA synchronous = NORMAL")
            try:
                yield
            finally:
                self.run("PRAGMA synchronous = FULL")

    @contextmanager
    def writing(self, dry_run: bool = False) -> Iterator[None]:
        """Write all or nothing. Inside another transaction, it is part of that one. A dry run is rolled back."""
        with self.lock:
            if self._writing:
                yield
                return
            self.run("BEGIN IMMEDIATE")
            self._writing = True
            try:
                yield
                self.run("ROLLBACK" if dry_run else "COMMIT")
            except BaseException:
                self._sql.rollback()
                raise
            finally:
                self._writing = False


def listed(items: Iterable[int | str]) -> str:
    """The value for `AMONG`, which holds any number of items."""
    return json.dumps(list(items))
