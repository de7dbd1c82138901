"""What memory holds, and what it hands back."""

import re
from datetime import UTC, date, datetime
from typing import Literal

from msgspec import Struct

from rolltap.core.errors import RolltapError
from rolltap.traces.types import Role

Kind = Literal[
    "fact",  # written directly
    "message",  # a passage of what the user said in a conversation, or of a tool's output
    "reply",  # a passage of what the assistant answered
    "lesson",
    "preference",  # this and the next two are only in files that began as format 1
    "claim",
    "summary",
]
State = Literal[
    "current",
    "superseded",  # a later record replaces it
    "transition",  # only in a snapshot that was taken in format 1
]
View = Literal["present", "past", "change"]  # what a question asks about
Action = Literal["fill", "recall_1", "recall_2", "recall_4", "recall_8", "plan", "again", "dream", "shelve", "nothing"]
When = datetime | date | str | float

STATEMENTS: tuple[Kind, ...] = ("fact", "message", "preference", "claim")  # the model had a hand in the other kinds
MAX_TEXT = 16_000  # characters

_NAMESPACE = re.compile(r"\w[\w.:@+=-]{0,199}", re.ASCII)


class BadInput(RolltapError):
    """The caller's fault, and not the store's."""


class Unknown(BadInput):
    """There is no such record in this namespace."""


class Record(Struct, frozen=True, kw_only=True):
    id: int
    text: str
    state: State
    at: datetime
    kind: Kind
    role: Role  # who said it
    successor: int | None = None  # the record that replaced it
    correction: str | None = None  # what the assistant said against it. Only records from format 1 have one
    reward: float | None = None  # a lesson's
    expires: datetime | None = None
    episode_id: str | None = None
    shelved: bool = False  # the controller has set it aside
    merged: bool = False  # its successor says the same, and is shown in its place


class Event(Struct, frozen=True, kw_only=True):
    """Something that was said. It is never edited."""

    id: int = 0
    role: Role
    text: str
    at: float
    expires: float | None = None
    episode_id: str | None = None
    answers: int | None = None  # the event that it replies to


class Snapshot(Struct, frozen=True):
    """A namespace as it once was. Only erasing changes what it shows."""

    version: int
    last_record: int


class EpisodeMemory(Struct, frozen=True, kw_only=True):
    """An episode's use of a namespace."""

    namespace: str
    episode_id: str
    group_id: str | None = None
    task_id: str | None = None
    writes: bool = True
    explores: bool = False  # a reward is expected, so the controller may try an action out


class Erased(Struct, frozen=True):
    records: tuple[int, ...]
    events: int
    texts: tuple[str, ...]  # of the records, so that traces can be searched for them
    episode_ids: tuple[str, ...]  # those that said it, or were shown it
    messages: tuple[str, ...] = ()  # the texts of the events


def order_of(record: Record) -> tuple[datetime, int]:
    return record.at, record.id


def checked_namespace(name: str) -> str:
    if not isinstance(name, str):
        raise BadInput(f"a namespace is a text; not {type(name).__name__}")
    if not _NAMESPACE.fullmatch(name):
        raise BadInput(f"a namespace is 1 to 200 letters, digits or _, with .:@+=- after the first; not {name[:60]!r}")
    return name


def storable(text: str) -> str:
    """SQLite ends a text at a NUL, and takes no half of a surrogate pair."""
    return re.sub("[\0\ud800-\udfff]", "\ufffd", text).strip()


def checked_text(text: str, name: str) -> str:
    if not isinstance(text, str):
        raise BadInput(f"{name} must be a text; not {type(text).__name__}")
    if not (text := storable(text)):
        raise BadInput(f"{name} is empty")
    if len(text) > MAX_TEXT:
        raise BadInput(f"{name} has {len(text):,} characters, and the most is {MAX_TEXT:,}")
    return text


def seconds(when: When, name: str) -> float:
    """Since 1970. A time without a zone is in UTC."""
    try:
        if isinstance(when, str) and re.fullmatch(r"\d{9,}(\.\d+)?", when):  # eight digits are a date
            when = float(when)
        moment = moment_of(when) if isinstance(when, int | float) else datetime.fromisoformat(str(when).strip())
        return moment_of(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()).timestamp()
    except (ValueError, OverflowError, OSError):
        example = "a date such as 2026-03-01, a time such as 2026-03-01T09:30:00Z, or seconds since 1970"
        raise BadInput(f"{name} must be {example}; not {str(when)[:60]!r}") from None


def moment_of(at: float) -> datetime:
    return datetime.fromtimestamp(at, UTC)
