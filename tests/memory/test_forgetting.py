"""Forgetting a text: whole words, one namespace, and only after asking."""

import asyncio
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import scripted
from folders import played, write
from rolltap import RolltapError
from rolltap.cli import app
from rolltap.memory.episodes import observe
from rolltap.memory.store.phrases import Phrases
from rolltap.memory.types import EpisodeMemory
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import MemoryGrant, Message

OTHERS = ["I am planning a trip.", "I cannot swim."]
TEXTS = ["My sister is called Ann.", *OTHERS]


def texts(memory):
    return [record.text for record in memory.records("home")]


def forget(memory_file, *arguments, answer=None):
    line = ["memory", "forget", memory_file.db.path, "home", *arguments]
    return CliRunner().invoke(app, list(map(str, line)), input=answer, catch_exceptions=False)


@pytest.fixture
def home(memory):
    for text in TEXTS:
        memory.write("home", text)
    return memory


@pytest.fixture
def folder(tmp_path):
    ours, theirs = MemoryGrant("home"), MemoryGrant("work")
    episodes = [
        played("named", asked="Call ANN, please.", memory=ours),
        played("ann-1", asked="Fix the scanner.", memory=ours, task_id="ann"),
        played("theirs", asked="Call Ann.", memory=theirs),
        played("plain", asked="Call Ann."),
    ]
    return asyncio.run(write(tmp_path / "traces", *episodes))


@pytest.mark.parametrize(
    ("phrase", "holding", "lacking"),
    [
        ("Ann", ["ann", "Ann's", "(ANN)", "_Ann_", "我叫Ann。", r'{"to": "Hi,\nAnn"}'], ["planning", "Anna", "Joann"]),
        ("Don", ["Don\u2019s hat"], ["I don't", "I don\u2019t"]),
        ("Jose", ["jose."], ["José", "Jose\u0301"]),
        ("José", ["JOSE\u0301", r'"Jos\u00e9"'], ["Joséphine"]),
        ("Tom", [r"C:\Users\tom"], ["atom"]),
        ("राम", ["मैं राम हूँ"], ["रामायण"]),
        ("田中", ["私は田中です"], ["中田"]),
        ("4711", ["PIN: 4711."], ["47110"]),
        ("C++", ["I like c++."], ["C", "ObjC++"]),
        ("New  York", ["in new\nyork"], ["New Yorker", "York New"]),
    ],
)
def test_a_phrase_is_found_as_whole_words(phrase, holding, lacking):
    for phrases in (Phrases([phrase]), Phrases([phrase, *(f"other{number}" for number in range(50))])):
        assert [text for text in holding + lacking if phrases.found_in(text)] == holding


def test_the_method_erases_whole_words_and_a_dry_run_nothing(home):
    planned = home.forget("home", text="Ann", dry_run=True)
    assert planned.texts == (TEXTS[0],) and texts(home) == TEXTS
    assert home.forget("home", text="Ann") == planned
    assert texts(home) == OTHERS


def test_the_other_sentences_of_a_message_stay(memory_file, memory):
    observe(
        memory_file,
        EpisodeMemory(namespace="home", episode_id="e"),
        [Message("user", " ".join([OTHERS[0], TEXTS[0], OTHERS[1]]))],
        "Noted.",
    )
    memory.dream("home")
    memory.forget("home", text="Ann")
    assert texts(memory) == [" ".join(OTHERS)]
    assert memory.search("home", "Am I a good swimmer?")[0].text == " ".join(OTHERS)
    memory.forget("home", text="trip")
    assert texts(memory) == OTHERS[1:]


def test_with_no_terminal_the_command_needs_yes(memory_file, home, folder):
    arguments = "--text", "Ann", "--traces", folder, "--delete-traces"
    with pytest.raises(RolltapError, match="add --yes"):
        forget(memory_file, *arguments)
    assert TEXTS[0] in forget(memory_file, *arguments, "--dry-run").stdout
    assert texts(home) == TEXTS and len(TraceReader(folder).episode_ids()) == 4
    forget(memory_file, *arguments, "--yes")
    assert texts(home) == OTHERS
    assert sorted(TraceReader(folder).episode_ids()) == ["ann-1", "plain", "theirs"]


@pytest.mark.parametrize(("answer", "left", "episodes"), [("n\n", TEXTS, 4), ("y\n", OTHERS, 3)])
def test_on_a_terminal_it_shows_what_will_go_and_asks(memory_file, home, folder, monkeypatch, answer, left, episodes):
    monkeypatch.setattr("rolltap.commands.memory.sys", SimpleNamespace(stdin=SimpleNamespace(isatty=lambda: True)))
    said = forget(memory_file, "--text", "Ann", "--traces", folder, "--delete-traces", answer=answer).stdout
    assert f"record: {TEXTS[0]}" in said and "traced episode: named" in said and "planning" not in said
    assert texts(home) == left and len(TraceReader(folder).episode_ids()) == episodes


async def test_the_route_erases_whole_words_and_names_its_own_episodes(memory_file, home, codec_for, folder):
    async with scripted.running(codec_for("smollm2"), folder, memory_file=memory_file) as rig:
        for dry_run, left in ((True, TEXTS), (False, OTHERS)):
            body = {"text": "Ann", "dry_run": dry_run}
            async with rig.http.post(f"{rig.url}/memory/home/forget", json=body) as response:
                answer = await response.json()
            assert (answer["records"], answer["episode_ids"], answer["unsearched"]) == ([1], ["named"], 0)
            assert texts(home) == left


def test_all_of_70_texts_are_found_in_the_traces(memory_file, memory, tmp_path):
    notes = [f"My locker is number {number}" for number in range(70)]
    for note in notes:
        memory.write("home", note)
    episodes = [played(f"e{number}", asked=f"Repeat: {note}.") for number, note in enumerate(notes)]
    folder = asyncio.run(write(tmp_path / "traces", *episodes, played("other", asked="My locker is number 700.")))
    forget(memory_file, "--all", "--traces", folder, "--delete-traces")
    assert TraceReader(folder).episode_ids() == ["other"]
