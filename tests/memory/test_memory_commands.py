"""`rolltap memory`, the bench, the chat judge, and memory in a served gateway and a run."""

import asyncio
import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from urllib.request import Request, urlopen

import pytest
from typer.testing import CliRunner

import scripted
from processes import serving
from rolltap import Memory, RolltapError
from rolltap.cli import app
from rolltap.memory.bench.cases import CASES, read_cases
from rolltap.memory.bench.mixed_tasks import material
from rolltap.traces.store.reader import TraceReader

ENGINE = f"{scripted.__file__}:open_engine"
CASE = {
    "history": [{"user": f"I live in {town}.", "assistant": "Noted."} for town in ("Oslo", "Rome")],
    "questions": [
        {"kind": "now", "ask": "Where do I live?", "right": ["Rome"], "wrong": ["Oslo"], "turns": [0, 1]},
        {"kind": "past", "ask": "Where did I live before?", "right": ["Oslo"], "wrong": ["Rome"], "turns": [0, 1]},
    ],
}


def command(*arguments):
    return CliRunner().invoke(app, ["memory", *map(str, arguments)], catch_exceptions=False).stdout


def test_the_commands_match_the_routes(memory_file):
    file = memory_file.db.path
    command("write", file, "ann", "I live in Oslo.", "--at", "2024-05-01")
    command("update", file, "ann", 1, "I live in \x1b[31mRome.")
    assert command("ls", file) == "ann\n" and "\x1b" not in command("ls", file, "ann")
    found = json.loads(command("search", file, "ann", "Where did I use to live?", "-k", 1, "--json"))
    assert (found["text"], found["state"], found["at"]) == ("I live in Oslo.", "superseded", "2024-05-01T00:00:00Z")
    assert "current" in command("restore", file, "ann", 1) and command("dream", file, "ann") == "0 steps\n"
    with pytest.raises(RolltapError, match="does not exist"):
        command("ls", file.with_name("typo.db"))


async def test_forget_offers_to_delete_the_traced_episodes(memory_file, codec_for, tmp_path):
    async with scripted.running(codec_for("smollm2"), folder := tmp_path / "traces", memory_file=memory_file) as rig:
        await rig.ask([scripted.user("My password is zanzibar.")], "told/m/ann")
        await rig.ask([scripted.user("Hello.")], "other/m/ann")
    forget = "forget", memory_file.db.path, "ann", "--text", "ZANZIBAR", "--traces", folder, "--yes"
    assert f"rolltap traces prune {folder} --episode=told\n" in command(*forget)
    assert "deleted 1 episode" in await asyncio.to_thread(command, *forget, "--delete-traces")
    assert TraceReader(folder).episode_ids() == ["other"]


async def test_any_chat_endpoint_can_judge_and_its_absence_loses_nothing(memory_file, rig):
    rig.engine.default = "<think>apart?</think> REPLACES"
    with Memory(memory_file.db.path, judge_url=f"{rig.url}/nowhere", judge_model="any") as memory:
        for text in ("I like tea.", "I like coffee."):
            await asyncio.to_thread(memory.write, "ann", text)
        found = await asyncio.to_thread(memory.search, "ann", "Do I like tea?")
        assert [record.text for record in found] == ["I like tea.", "I like coffee."]
    with Memory(memory_file.db.path, judge_url=f"{rig.url}/v1", judge_model="any") as memory:
        found = await asyncio.to_thread(memory.search, "ann", "Do I like tea?")
        assert [record.text for record in found] == ["I like coffee.", "I like tea."]


async def test_the_bench_reports_what_the_reader_said(memory_file, rig, tmp_path):
    rig.engine.default = "In Rome, not Oslo."
    (cases := tmp_path / "cases.gz").write_bytes(gzip.compress(f"\ufeff\r\n{json.dumps(CASE)}\r\n".encode()))
    await asyncio.to_thread(command, "bench", "--url", f"{rig.url}/v1", "--cases", cases, "--out", tmp_path / "out")
    tables = json.loads((tmp_path / "out").read_text())["tables"]
    for table, expected in (("Right answers", [1, 0]), ("The right record ranks first", [1, 1])):
        assert [tables[table]["rolltap"][f"changed: {when}"]["value"] for when in ("now", "before")] == expected
    asked = [text for text in map(rig.prompt_text, range(len(rig.engine.seen))) if "Where do I live?" in text]
    assert [("Oslo" in text, "Rome" in text) for text in asked] == [(0, 0), (1, 1), (1, 1), (1, 1)]


def test_the_benchs_cases_load_and_a_bad_one_is_placed(tmp_path):
    assert len(read_cases([CASES]).own) == 13
    assert not {task.ask for task in material("train").tasks} & {task.ask for task in material("test").tasks}
    (path := tmp_path / "cases.jsonl").write_text(
        f"{json.dumps(CASE)}\n" + json.dumps(CASE).replace("[0, 1]", "[0, 2]")
    )
    with pytest.raises(RolltapError, match=r"cases.jsonl:2: questions\[0\].turns"):
        read_cases([path])


@pytest.mark.model
def test_kill_9_loses_no_acknowledged_write(tmp_path):
    acknowledged, numbers = [], count()

    def write():
        with suppress(OSError):
            for number in numbers:
                body = json.dumps({"text": f"Note {number}."}).encode()
                with urlopen(Request(f"{url}/memory/n{number}/records", body)):
                    acknowledged.append(f"n{number}")
                if len(acknowledged) >= 20:
                    process.kill()

    options = "--model", scripted.MODEL, "--engine-kind", ENGINE, "--memory", "m.db", "--memory-option", "keep_days=1"
    with serving(*options, cwd=tmp_path) as (process, url), ThreadPoolExecutor(4) as pool:
        [pool.submit(write) for _ in range(4)]
    with Memory(tmp_path / "m.db") as memory:
        assert len(acknowledged) >= 20 and set(acknowledged) <= set(memory.namespaces())
        assert memory.records("n0")[0].expires


@pytest.mark.model
def test_in_a_run_only_training_tasks_write(cli, tmp_path):
    rows = [{"instruction": f"My {split} city is Oslo.", "split": split} for split in ("train", "heldout")]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "mine.py").write_text("def reward(attempt):\n    return 1")
    options = f"engine.kind={ENGINE}", "tasks.source=tasks.jsonl", "tasks.reward=mine.py:reward", "memory.file=m.db"
    assert "m.db is new" in cli("rollout", "smoke", *options, "rollout.group_size=2").stdout
    assert "is new" not in cli("eval", "smoke", *options).stdout
    (group, (heldout,)) = (list(TraceReader(tmp_path / f"runs/smoke-{run}/traces")) for run in ("rollout", "eval"))
    assert [call.memory.records for trace in group for call in trace.calls[:1]] == [(), ()]
    assert heldout.calls[0].memory.records and not heldout.episode.memory.write
    assert b"heldout city" not in b"".join(path.read_bytes() for path in tmp_path.glob("m.db*"))
