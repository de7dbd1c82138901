"""A memory file with its models, and each namespace's index."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from rolltap.core.errors import RolltapError, require_extra
from rolltap.memory.consolidation.lessons import embedded_part
from rolltap.memory.settings import EMBEDDER, MemorySettings
from rolltap.memory.store.database import Database
from rolltap.memory.store.index import Index
from rolltap.memory.store.migrate import migrate
from rolltap.memory.store.namespace import Namespace, packed
from rolltap.memory.types import checked_namespace

if TYPE_CHECKING:
    from rolltap.memory.models.decisions import Models

MAX_INDEXED = 500_000  # vectors in RAM, over all namespaces: about 400 MB

_INDEX_COST = 20  # of an empty index, in vectors


class MemoryFile:
    def __init__(self, settings: MemorySettings) -> None:
        self.settings = settings
        self.db = Database(settings.file)
        migrate(self.db)
        self._indexes: OrderedDict[int, Index] = OrderedDict()  # least recently used first
        self._indexed = 0
        self.behind_until = 0.0  # on the monotonic clock: till then, no call waits for dreaming
        self._loading = threading.Lock()
        self._turns = [threading.RLock() for _ in range(64)]
        self._models: Models | None = None

    def close(self) -> None:
        self.db.close()

    def namespace(self, name: str, create: bool = False) -> Namespace:
        """One that was never written to has the number 0, and so no rows."""
        query = "SELECT id FROM namespaces WHERE name = ?"
        if not (number := self.db.value(query, checked_namespace(name))) and create:
            self.db.run("INSERT OR IGNORE INTO namespaces (name) VALUES (?)", name)
            number = self.db.value(query, name)
        return Namespace(self.db, number or 0)

    def turn(self, namespace: Namespace) -> threading.RLock:
        """Held while a call does waiting jobs, so that calls side by side do not each do the same ones."""
        return self._turns[namespace.number % len(self._turns)]

    def expiry(self, written: float) -> float | None:
        return written + self.settings.keep_days * 86400 if self.settings.keep_days else None

    @cached_property
    def embedder(self) -> str:
        return self.settings.embedder or self.db.note("embedder") or EMBEDDER

    @property
    def models(self) -> "Models":
        """Loaded when first needed: listing and forgetting need none."""
        with self._loading:
            if not self._models:
                require_extra("memory", "torch", "transformers")
                from rolltap.memory.models.decisions import Models

                self._embed_again(models := Models(self.embedder, self.settings))
                self._models = models
        if (stored := self.db.note("embedder")) != self.embedder:
            raise RolltapError(f"another program has changed the embedder of {self.db.path} to {stored}. Start again")
        return self._models

    @contextmanager
    def index(self, namespace: Namespace) -> Iterator[Index]:
        """In step with the file. Not inside a transaction, which might be rolled back."""
        width = self.models.width
        with self.db.lock:
            if index := self._indexes.pop(namespace.number, None):
                self._indexed -= index.size + _INDEX_COST
            (index := index or Index(namespace, width)).sync()
            self._indexes[namespace.number] = index
            self._indexed += index.size + _INDEX_COST
            while self._indexed > MAX_INDEXED and len(self._indexes) > 1:
                self._indexed -= self._indexes.popitem(last=False)[1].size + _INDEX_COST
            yield index

    def _embed_again(self, models: "Models") -> None:
        """Two models' vectors cannot be compared, so all change or none."""
        if self.db.note("embedder") == self.embedder:
            return
        with self.db.writing():
            last = 0
            while rows := self.db.run("SELECT id, kind, text FROM records WHERE id > ? ORDER BY id LIMIT 512", last):
                for last, kind, text in rows:
                    vectors = models.embed_passage(embedded_part(kind, text))
                    self.db.run("UPDATE records SET vector = ? WHERE id = ?", packed(vectors), last)
            self.db.set_note("embedder", self.embedder)
