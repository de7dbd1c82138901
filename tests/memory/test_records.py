"""`rolltap.Memory`, on its real models."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import permutations

import pytest

from rolltap import Memory, RolltapError
from rolltap.memory.recall.question import view_of
from rolltap.memory.store.database import MEMORY_FORMAT
from rolltap.memory.types import Event

MOVE = {"2024-01-01": "I live in New York.", "2025-03-01": "I moved to London.", "2025-06-01": "I live in London."}


def states(records):
    return {record.text: record.state for record in records}


@pytest.mark.parametrize("order", list(permutations(MOVE)))
def test_a_move_answers_now_and_before_in_whatever_order_it_was_written(memory, order):
    for at in order:
        memory.write("ann", MOVE[at], at=at)
    assert states(memory.records("ann")) == dict.fromkeys(MOVE.values(), "current")
    assert memory.search("ann", "Where do I live now?")[0].text.endswith("London.")
    assert memory.search("ann", "Where did I live before?")[0].text == "I live in New York."
    assert memory.search("ann", "When did I move?")[0].text == "I moved to London."
    assert memory.search("ann", "Where do I live?", view="past")[0].at.year == 2024


@pytest.mark.parametrize(
    ("first", "second", "asked"),
    [
        ("I have a dog called Rex.", "I have a cat called Tom.", "What is my dog called?"),
        ("My sister lives in Rome.", "I live in Oslo.", "Where does my sister live?"),
        ("Amara lives in Lisbon.", "Umar lives in Porto.", "Where does Amara live?"),
    ],
)
def test_a_later_fact_that_is_only_alike_does_not_come_first(memory, first, second, asked):
    for text in (first, second):
        memory.write("ann", text)
    assert memory.search("ann", asked)[0].text == first


def test_no_one_replaces_what_another_has_said(memory):
    memory.write("ann", "I live in Oslo.")
    memory.write("ann", "I live in Rome.", role="tool")
    assert [record.role for record in memory.search("ann", "Where do I live?")] == ["user", "tool"]


@pytest.mark.parametrize(
    ("asked", "view"),
    [
        ("Where did I live before?", "past"),
        ("Which editor did I use to like?", "past"),
        ("What is my old address?", "past"),
        ("What was my best time in the 5K?", "present"),
        ("What must run before a release?", "present"),
        ("Which tool is used to lint?", "present"),
        ("Which tool do we use to lint?", "present"),
        ("Which port did I mention earlier?", "present"),
        ("How old is my dog?", "present"),
    ],
)
def test_only_a_question_that_says_so_is_about_the_past(asked, view):
    assert view_of(asked) == view


def test_words_find_what_meaning_does_not(memory, memory_file):
    namespace, vector = memory_file.namespace("ann", create=True), memory_file.models.embed(["A ticket is open."])[0]
    for number in range(60):
        namespace.add_record("fact", f"Ticket QX{7000 + number} is open.", vector, Event(role="user", text="", at=0))
    assert memory.search("ann", "qx7053")[0].text == "Ticket QX7053 is open."


def test_update_supersedes_and_restore_undoes_it(memory):
    old = memory.write("ann", "My desk is by the window.", at="2025-01-01")
    with pytest.raises(RolltapError, match="before the record's own time"):
        memory.update("ann", old.id, "x", at="2024-01-01")
    new = memory.update("ann", old.id, "Bananas are on the list.")
    assert [(r.state, r.successor) for r in memory.records("ann")] == [("superseded", new.id), ("current", None)]
    with pytest.raises(RolltapError, match="no longer current"):
        memory.update("ann", old.id, "x")
    assert memory.restore("ann", old.id) == old


def test_no_namespace_reaches_anothers_records(memory):
    secret = memory.write("ann", "My PIN is 4711.")
    memory.write("bob", "My PIN is 1234.")
    assert [r.text for r in memory.search("bob", "PIN 4711", 100)] == ["My PIN is 1234."]
    assert memory.search("eve", "PIN") == memory.records("eve") == []
    for act in (memory.restore, lambda *at: memory.update(*at, "x"), lambda name, key: memory.forget(name, ids=[key])):
        with pytest.raises(RolltapError, match="has no record"):
            act("bob", secret.id)
    memory.forget("bob", text="pin")
    assert (memory.records("ann"), memory.namespaces()) == ([secret], ["ann"])


def test_what_has_expired_is_gone_from_the_file(memory, memory_file, monkeypatch):
    memory.write("ann", "The voucher code is zebrafish.", expires=time.time() + 1000)
    assert memory.search("ann", "voucher")
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 2000)
    assert memory.search("ann", "voucher") == []
    memory.dream("ann")
    assert not any(b"zebrafish" in path.read_bytes() for path in memory_file.db.path.parent.iterdir())


@pytest.mark.parametrize(
    "text", ['"; DROP TABLE records; --', "NEAR(a b) OR * ^ col:x", "ß İ 日本語 🙂", "a\0b \ud800"]
)
def test_any_text_stays_text(memory, text):
    record = memory.write("ann", text)
    assert memory.search("ann", text) == [record]
    assert memory.forget("ann", text=text).records == (record.id,)


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (lambda m: m.write("../x", "a"), "a namespace is"),
        (lambda m: m.write("a", " "), "text is empty"),
        (lambda m: m.write("a", "x" * 20_000), "the most is 16,000"),
        (lambda m: m.write("a", "x", role="boss"), "role must be"),
        (lambda m: m.write("a", "x", at="last week"), "at must be a date"),
        (lambda m: m.write("a", "x", at=float("nan")), "at must be a date"),
        (lambda m: m.search("a", "x", k=0), "k must be"),
        (lambda m: m.forget("a"), "forget takes one of"),
    ],
)
def test_bad_input_is_named_and_stores_nothing(memory, act, cause):
    with pytest.raises(RolltapError, match=cause):
        act(memory)
    assert memory.namespaces() == []


def test_a_file_that_is_not_ours_or_is_newer_is_refused_and_left_alone(tmp_path):
    (tmp_path / "notes").write_text("some notes, which are no database at all" * 9)
    Memory(tmp_path / "newer").close()
    for name, change in (("other", "CREATE TABLE t (a)"), ("newer", f"PRAGMA user_version = {MEMORY_FORMAT + 1}")):
        with closing(sqlite3.connect(tmp_path / name)) as db:
            db.execute(change)
    for name, cause in (("notes", "not a database"), ("other", "not a memory"), ("newer", "has format 3")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(RolltapError, match=cause):
            Memory(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


def test_events_cannot_be_edited(memory, memory_file):
    memory.write("ann", "I live in Oslo.")
    with pytest.raises(RolltapError, match="never edited"):
        memory_file.db.run("UPDATE events SET text = 'x'")


def test_two_programs_and_their_threads_share_a_file(memory, memory_file):
    with Memory(memory_file.db.path) as other, ThreadPoolExecutor(4) as pool:
        written = list(pool.map(lambda at: (memory, other)[at % 2].write(f"n{at}", f"Note {at}."), range(12)))
        assert [memory.search(f"n{at}", "note") for at in range(12)] == [[record] for record in written]
        other.forget("n0", everything=True)
        assert memory.search("n0", "note") == []


def test_another_embedder_embeds_all_again(memory, memory_file, tiny_model, tmp_path):
    record, folder = memory.write("ann", "I live in Oslo."), tmp_path / "embedder"
    tiny_model("bert", vocab_size=30522).save_pretrained(folder)
    (folder / "tokenizer.json").symlink_to(memory_file.models.embed.network.folder / "tokenizer.json")
    with Memory(memory_file.db.path, embedder=str(folder)) as other:
        assert other.search("ann", "Oslo") == [record]
    assert memory_file.db.value("SELECT length(vector) FROM records") == 2 * 32
    with pytest.raises(RolltapError, match="has changed the embedder"):
        memory.search("ann", "Oslo")
