"""`rolltap.Memory`: a memory file, from Python. The routes and the command line call the same methods."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Self, get_args

from msgspec.structs import replace

from rolltap.core.settings import validated
from rolltap.memory.consolidation.dreaming import lookalikes, merge_repeats, steps
from rolltap.memory.recall.question import question
from rolltap.memory.recall.search import search
from rolltap.memory.settings import MemorySettings
from rolltap.memory.store.file import MemoryFile
from rolltap.memory.store.forget import expire, forget, scrub
from rolltap.memory.store.namespace import LATEST, Namespace
from rolltap.memory.types import BadInput, Erased, Event, Record, Snapshot, Unknown, View, When, checked_text, seconds
from rolltap.traces.types import Role

MAX_K = 1000


class Memory:
    """Safe to share among threads, and to open beside a running gateway. A write is on disk when it returns."""

    def __init__(
        self,
        file: str | Path,
        *,
        embedder: str | None = None,
        judge_url: str | None = None,
        judge_model: str | None = None,
    ) -> None:
        given = {"file": file, "embedder": embedder, "judge_url": judge_url, "judge_model": judge_model}
        self._file = MemoryFile(validated(MemorySettings, given, "memory"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def write(
        self, namespace: str, text: str, role: Role = "user", at: When | None = None, expires: When | None = None
    ) -> Record:
        """Store the text as one record."""
        event = self._event(text, role, at, expires)
        stored = self._file.namespace(namespace, create=True)
        vectors = self._file.models.embed_passage(event.text)
        alike_ids = lookalikes(self._file, stored, vectors)
        with stored.db.writing():
            event = replace(event, id=stored.add_event(event))
            record_id = stored.add_record("fact", event.text, vectors, event)
            merge_repeats(stored, record_id, alike_ids)
            return _existing(stored, record_id)

    def update(
        self, namespace: str, record_id: int, text: str, at: When | None = None, expires: When | None = None
    ) -> Record:
        """Supersede a record with a new one. By default it expires as the old one would."""
        stored = self._file.namespace(namespace)
        old = _existing(stored, record_id)
        if not expires:
            expires = None if self._file.settings.keep_days else old.expires
        event = self._event(text, old.role, at, expires)
        vectors = self._file.models.embed_passage(event.text)
        with stored.db.writing():
            old = _existing(stored, record_id)  # another writer may have superseded it meanwhile
            if old.successor:
                raise BadInput(f"record {record_id} is no longer current: record {old.successor} follows it")
            if event.at < old.at.timestamp():
                raise BadInput(f"at must not be before the record's own time, {old.at.isoformat()}")
            event = replace(event, id=stored.add_event(event))
            new_id = stored.add_record("fact", event.text, vectors, event)
            stored.stand(replace(old, state="superseded", successor=new_id))
            return _existing(stored, new_id)

    def search(self, namespace: str, query: str, k: int = 5, view: View | None = None) -> list[Record]:
        """Find up to `k` records, best first. Unless `view` is given, the query's wording chooses it."""
        return found(self._file, namespace, query, k, view)

    def records(self, namespace: str) -> list[Record]:
        """List all records in the order written, with the replaced, merged and shelved ones."""
        stored = self._file.namespace(namespace)
        expire(stored)
        records = stored.get(stored.ids())
        return sorted(records.values(), key=lambda record: record.id)

    def namespaces(self) -> list[str]:
        """List the namespaces that hold anything."""
        return self._file.db.column(
            "SELECT name FROM namespaces n WHERE EXISTS (SELECT 1 FROM records WHERE space = n.id)"
            " OR EXISTS (SELECT 1 FROM events WHERE space = n.id) ORDER BY name"
        )

    def dream(self, namespace: str) -> int:
        """Consolidate all that is waiting. Returns the number of steps that it took."""
        stored = self._file.namespace(namespace)
        expire(stored)
        done = 0
        for step in steps(self._file, stored):
            step()
            done += 1
        scrub(self._file.db)
        return done

    def restore(self, namespace: str, record_id: int) -> Record:
        """Bring back a record that the controller shelved, or that was superseded."""
        stored = self._file.namespace(namespace)
        with stored.db.writing():
            record = replace(_existing(stored, record_id), state="current", successor=None, shelved=False, merged=False)
            stored.stand(record)
        return record

    def forget(
        self,
        namespace: str,
        *,
        ids: Iterable[int] = (),
        text: str | None = None,
        everything: bool = False,
        dry_run: bool = False,
    ) -> Erased:
        """Erase for good these records, or all that holds this text as whole words, or the whole namespace.

        What was made of them goes too. With `dry_run`, it only returns what would go.
        """
        if not isinstance(ids, Iterable):
            raise BadInput(f"ids must be a list of record ids; not {type(ids).__name__}")
        ids = list(ids)
        if sum([bool(ids), text is not None, everything]) != 1:
            raise BadInput("forget takes one of: record ids, a text, or everything")
        stored = self._file.namespace(namespace)
        for record_id in ids:
            _existing(stored, record_id)
        if text is not None:
            text = checked_text(text, "text")
        return forget(stored, ids=ids, text=text, everything=everything, dry_run=dry_run)

    def _event(self, text: str, role: Role, at: When | None, expires: When | None) -> Event:
        if role not in get_args(Role):
            raise BadInput(f"role must be one of {', '.join(get_args(Role))}; not {str(role)[:60]!r}")
        now = time.time()
        expiry = self._file.expiry(now) if expires is None else seconds(expires, "expires")
        return Event(
            role=role,
            text=checked_text(text, "text"),
            at=seconds(now if at is None else at, "at"),
            expires=expiry,
        )


def over(memory_file: MemoryFile) -> Memory:
    """Wrap an open memory file, for a gateway, which has more settings than the constructor takes."""
    memory = Memory.__new__(Memory)
    memory._file = memory_file
    return memory


def has_namespace(memory: Memory, namespace: str) -> bool:
    """Tell whether the namespace was ever written to, even if it is empty now."""
    return bool(memory._file.namespace(namespace).number)


def found(
    memory_file: MemoryFile, namespace: str, query: str, k: int, view: View | None, seen: Snapshot = LATEST
) -> list[Record]:
    """Check a search's arguments and run it on the records of the snapshot `seen`."""
    if not (isinstance(k, int) and 1 <= k <= MAX_K):
        raise BadInput(f"k must be from 1 to {MAX_K}; not {k}")
    if view not in (None, *get_args(View)):
        raise BadInput(f"view must be one of {', '.join(get_args(View))}; not {str(view)[:60]!r}")
    stored = memory_file.namespace(namespace)
    asked = question(memory_file, checked_text(query, "query"), view)
    hits = search(memory_file, stored, asked, k, seen)
    return [hit.record for hit in hits[:k]]


def _existing(namespace: Namespace, record_id: int) -> Record:
    record = namespace.one(record_id)
    if not record:
        raise Unknown(f"this namespace has no record {record_id}")
    return record
