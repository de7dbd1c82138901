"""`rolltap.Memory`: a memory file, from Python. The routes and the command line call the same methods."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self, get_args

from msgspec.structs import replace

from rolltap.core.chat_client import NoReply
from rolltap.core.settings import validated
from rolltap.memory.consolidation.dreaming import correct, corrections_of, steps
from rolltap.memory.consolidation.linking import link
from rolltap.memory.recall.search import question, search
from rolltap.memory.settings import MemorySettings
from rolltap.memory.store import forget as erasing
from rolltap.memory.store.file import MemoryFile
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
        self._bank = MemoryFile(validated(MemorySettings, given, "memory"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._bank.close()

    def write(
        self, namespace: str, text: str, role: Role = "user", at: When | None = None, expires: When | None = None
    ) -> Record:
        """The text becomes one record. An assistant's is the reply to a user's that was written just before."""
        bank, event = self._bank, self._event(text, role, at, expires)
        space = bank.space(namespace, create=True)
        kind, vector = bank.models.statement(event.text)
        said = _unanswered(space, event) if role == "assistant" else None
        correction = corrections_of(bank, [said[1].text], event.text)[0] if said else None
        with space.db.writing():
            event = replace(event, answers=said[0] if said else None)
            event = replace(event, id=space.add_event(event))
            space.assign("link", key := space.add_record(kind, event.text, vector, event))
            if said and correction:
                correct(space, said[1].id, correction, event.id)
        return self._linked(space, key)

    def update(
        self, namespace: str, record_id: int, text: str, at: When | None = None, expires: When | None = None
    ) -> Record:
        """A new record, which supersedes that one whatever a judge would say. Unless told, it expires as that would."""
        space = self._bank.space(namespace)
        old = _existing(space, record_id)
        event = self._event(text, old.role, at, expires or (None if self._bank.settings.keep_days else old.expires))
        kind, vector = self._bank.models.statement(event.text)
        with space.db.writing():
            if (old := _existing(space, record_id)).successor:
                raise BadInput(f"record {record_id} is no longer current: record {old.successor} follows it")
            if event.at < old.at.timestamp():
                raise BadInput(f"at must not be before the record's own time, {old.at.isoformat()}")
            key = space.add_record(kind, event.text, vector, replace(event, id=space.add_event(event)))
            space.stand(replace(old, state="superseded", successor=key))
            return _existing(space, key)

    def search(self, namespace: str, query: str, k: int = 5, view: View | None = None) -> list[Record]:
        """Best first. Unless `view` is given, the query's wording chooses it."""
        return found(self._bank, namespace, query, k, view)

    def records(self, namespace: str) -> list[Record]:
        """In the order written, with the replaced, merged and shelved ones."""
        erasing.expire(space := self._bank.space(namespace))
        return sorted(space.get(space.ids()).values(), key=lambda record: record.id)

    def namespaces(self) -> list[str]:
        """Those that hold anything."""
        holds = "EXISTS (SELECT 1 FROM {} WHERE space = n.id)".format
        return self._bank.db.column(
            f"SELECT name FROM namespaces n WHERE {holds('records')} OR {holds('events')} ORDER BY name"
        )

    def dream(self, namespace: str) -> int:
        """Consolidate all that is waiting. Gives the number of steps that it took."""
        erasing.expire(space := self._bank.space(namespace))
        done = sum(1 for step in steps(self._bank, space) if step() is None)
        erasing.scrub(self._bank.db)
        return done

    def restore(self, namespace: str, record_id: int) -> Record:
        """Bring back a record that the controller shelved, or that a judge wrongly took for replaced."""
        space = self._bank.space(namespace)
        with space.db.writing():
            record = replace(_existing(space, record_id), state="current", successor=None, shelved=False, merged=False)
            space.stand(record)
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
        if bool(ids := list(ids)) + (text is not None) + everything != 1:
            raise BadInput("forget takes one of: record ids, a text, or everything")
        space = self._bank.space(namespace)
        for record_id in ids:
            _existing(space, record_id)
        if text is not None:
            text = checked_text(text, "text")
        return erasing.forget(space, ids=ids, text=text, everything=everything, dry_run=dry_run)

    def _event(self, text: str, role: Role, at: When | None, expires: When | None) -> Event:
        if role not in get_args(Role):
            raise BadInput(f"role must be one of {', '.join(get_args(Role))}; not {str(role)[:60]!r}")
        now = time.time()
        end = self._bank.expiry(now) if expires is None else seconds(expires, "expires")
        return Event(
            role=role, text=checked_text(text, "text"), at=seconds(now if at is None else at, "at"), expires=end
        )

    def _linked(self, space: Namespace, record_id: int) -> Record:
        """The record is on disk. If the judge cannot be reached, a dream links it later."""
        with suppress(NoReply):
            link(self._bank, space, record_id)
        return _existing(space, record_id)


def over(bank: MemoryFile) -> Memory:
    """For a gateway, which has more settings than the constructor takes."""
    memory = Memory.__new__(Memory)
    memory._bank = bank
    return memory


def has_namespace(memory: Memory, namespace: str) -> bool:
    """Even one that is empty now."""
    return bool(memory._bank.space(namespace).number)


def found(
    bank: MemoryFile, namespace: str, query: str, k: int, view: View | None, seen: Snapshot = LATEST
) -> list[Record]:
    if not (isinstance(k, int) and 1 <= k <= MAX_K):
        raise BadInput(f"k must be from 1 to {MAX_K}; not {k}")
    if view not in (None, *get_args(View)):
        raise BadInput(f"view must be one of {', '.join(get_args(View))}; not {str(view)[:60]!r}")
    space, asked = bank.space(namespace), question(bank, checked_text(query, "query"), view)
    return [hit.record for hit in search(bank, space, asked, k, seen)[:k]]


def _existing(space: Namespace, record_id: int) -> Record:
    if not (record := space.one(record_id)):
        raise Unknown(f"this namespace has no record {record_id}")
    return record


def _unanswered(space: Namespace, reply: Event) -> tuple[int, Record] | None:
    """The last event that was written outright, and its record, if it is the user's."""
    last = "id = (SELECT max(id) FROM events WHERE space = ? AND episode IS NULL) AND role = 'user' AND at <= ?"
    for event in space.events(last, space.number, reply.at):
        if record := space.one(space.db.value("SELECT record FROM sources WHERE event = ?", event.id) or 0):
            return event.id, record
    return None
