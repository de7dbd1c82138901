"""A memory file of format 1 opens whole, and what its judge hid comes back."""

import pytest
from msgspec.structs import replace

from rolltap import Memory
from rolltap.memory.store.database import MEMORY_FORMAT
from rolltap.memory.types import Event


@pytest.fixture
def old(memory_file):
    """Both formats have the same tables, so this writes format 1's rows into an open file."""
    namespace = memory_file.namespace("ann", create=True)
    memory_file.db.run("PRAGMA user_version = 1")

    def add(text, episode_id=None, kind="fact", follows=None, **standing):
        event = Event(role="user", text=text, at=1e9, episode_id=episode_id)
        event = replace(event, id=namespace.add_event(event))
        key = namespace.add_record(kind, text, memory_file.models.embed([text]), event)
        for earlier in follows or ():
            namespace.stand(replace(namespace.one(earlier), **{"state": "superseded", "successor": key} | standing))
        return key

    return add


def reopened(memory_file):
    with Memory(memory_file.db.path) as memory:
        assert memory_file.db.value("PRAGMA user_version") == MEMORY_FORMAT
        return memory.records("ann")


def test_the_judges_verdicts_are_taken_back(memory_file, old):
    old("Long time no talk!", "b", follows=[old("I gave a talk at the school.", "a")])
    old("I live in London.", follows=[old("I moved to London.")], state="transition")
    old("My locker is 12.", follows=[old("My locker is 21.")], merged=True)
    records = reopened(memory_file)
    assert [(r.state, r.successor, r.merged) for r in records] == [("current", None, False)] * 6


def test_updates_repeats_and_beaten_lessons_stay_as_they_were(memory_file, memory, old):
    middle = old("My code is 2.", follows=[old("My code is 1.")])
    old("My code is 3.", follows=[middle])
    memory.forget("ann", ids=[middle])
    old("My desk is upstairs.", follows=[old("My desk is downstairs.", "a")])
    old("I like tea.", "b", follows=[old("I like tea.", "a")], merged=True)
    old("Task: a\nAnswer: b", "b", "lesson", follows=[old("Task: a\nAnswer: c", "a", "lesson")], merged=True)
    before = memory.records("ann")
    assert reopened(memory_file) == before
    assert sum(record.state == "superseded" for record in before) == 4


def test_turns_that_waited_become_records(memory_file, memory, old):
    namespace = memory_file.namespace("ann")
    for job in ("draw", "summarise"):
        asked = Event(role="user", text=f"To {job}?", at=1e9, episode_id="a")
        asked_id = namespace.add_event(asked)
        namespace.add_event(replace(asked, role="assistant", text=f"Do {job}.", answers=asked_id))
        namespace.db.insert("chores", job, namespace.number, asked_id)
    namespace.db.insert("chores", "link", namespace.number, old("I like tea."))
    reopened(memory_file)
    assert memory.dream("ann") == 4 and not namespace.db.run("SELECT * FROM chores")
    assert [r.text for r in memory.records("ann")[1:]] == ["To draw?", "Do draw.", "To summarise?", "Do summarise."]


def test_forgetting_a_reply_erases_the_correction_that_quotes_it(memory_file, memory, old):
    namespace = memory_file.namespace("ann")
    claim = old("My dog is called Max.", "a")
    namespace.add_event(Event(role="assistant", text="No,\nZbigniew.", at=1e9, episode_id="a", answers=1))
    namespace.stand(replace(namespace.one(claim), correction="No, Zbigniew."))
    memory.forget("ann", ids=[old("Zbigniew is my dog.", "a")])
    assert [record.correction for record in reopened(memory_file)] == ["(forgotten)"]
