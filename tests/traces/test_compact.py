import asyncio
import os
import sys

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from processes import run
from rolltap.traces.store import compact, index, reader
from rolltap.traces.store.compact import FAN_IN, Compactor
from rolltap.traces.store.journal import HEADER, encode_commit
from rolltap.traces.store.journal_to_parquet import roll_journals
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.store.writer import FOLDERS, TraceWriter
from rolltap.traces.types import Call, Episode, Message, Score


def journal(number, size=10):
    said = (Message("user", os.urandom(size).hex()),)
    call = Call(call_id=f"c{number:03}", episode_id=f"e{number % 3}", new_chain="first", messages=said)
    return HEADER + encode_commit([Episode(episode_id=call.episode_id), call, Score(episode_id=call.episode_id)])


def fill(folder, numbers, size=10):
    """A file in each table for each number."""
    for name in FOLDERS:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number in numbers:
        (folder / f"journal/{number:03}.journal").write_bytes(journal(number, size))
    roll_journals(folder)


def plain_ids(folder):
    return [key for (key,) in duckdb.sql(f"select call_id from '{folder}/calls/*.parquet' order by 1").fetchall()]


def ids(count):
    return [f"c{number:03}" for number in range(count)]


def test_the_command_merges_each_table_and_changes_no_row(tmp_path, cli):
    fill(tmp_path / "t", range(5))
    (tmp_path / "t/journal/005.journal").write_bytes(journal(5))
    before = list(old_reader := TraceReader(tmp_path / "t"))
    assert cli("traces", "compact", "t").stdout == "18 files before, 3 after\n"
    assert list(old_reader) == list(TraceReader(tmp_path / "t")) == before and not old_reader.problems
    assert plain_ids(tmp_path / "t") == ids(6) and not os.listdir(tmp_path / "t/journal")
    assert "not a trace folder" in cli("traces", "compact", ".", ok=False).stderr


def test_damaged_and_foreign_files_are_left_alone_and_named(tmp_path, cli):
    fill(folder := tmp_path / "t", range(5), size=2000)
    flipped = bytearray((folder / "calls/001.parquet").read_bytes())
    flipped[1500] ^= 1  # in a page, so that it shows only once the merge has begun
    (folder / "calls/001.parquet").write_bytes(flipped)
    (folder / "calls/torn.parquet").write_bytes(b"PAR1")
    (folder / "calls/folder.parquet").mkdir()
    pq.write_table(pa.table({"x": [1]}), folder / "calls/foreign.parquet")
    for name, version in (("columns", "1"), ("later", "2")):
        pq.write_table(pa.table({"x": [1]}, metadata={"rolltap.format": version}), folder / f"calls/{name}.parquet")
    bad = [f"{name}.parquet" for name in ("001", "torn", "folder", "foreign", "columns", "later")]
    warnings = cli("traces", "compact", "t").stderr
    assert all(f"{name} is left alone" in warnings for name in bad)
    [merged] = set(os.listdir(folder / "calls")) - set(bad)
    assert pq.read_table(folder / "calls" / merged).num_rows == 4 and len(os.listdir(folder / "calls")) == 7
    assert (folder / "calls/001.parquet").read_bytes() == flipped


async def test_a_writer_merges_as_it_goes(tmp_path):
    for number in range(3 * FAN_IN):
        writer = TraceWriter(tmp_path)
        await writer.append([Call(call_id=f"c{number:03}", episode_id="e")])
        await writer.close()
        assert len(os.listdir(tmp_path / "calls")) < FAN_IN
    assert plain_ids(tmp_path) == ids(3 * FAN_IN)


def test_a_row_is_merged_once_for_each_tier_and_large_files_never(tmp_path, monkeypatch):
    merged, runs = [], compact._sorted_runs
    monkeypatch.setattr(compact, "_sorted_runs", lambda paths: merged.extend(paths) or runs(paths))
    rewritten = 0
    for number in range(FAN_IN**2 + 1):
        fill(tmp_path, [number], size=35_000)
        rows = {path: pq.read_metadata(path).num_rows for path in tmp_path.glob("calls/*")}
        Compactor(tmp_path).tidy()
        rewritten += sum(rows.get(path, FAN_IN) for path in merged if path.parent.name == "calls")
        merged.clear()
    assert rewritten == 2 * FAN_IN**2
    large = max(tmp_path.glob("calls/*"), key=os.path.getsize)
    Compactor(tmp_path).compact()
    assert large.exists() and pq.read_metadata(large).num_row_groups > 2 and plain_ids(tmp_path) == ids(FAN_IN**2 + 1)


def test_a_file_whose_roll_was_cut_short_is_not_merged(tmp_path):
    fill(tmp_path, range(3))
    (tmp_path / "journal/002.journal").write_bytes(journal(2))
    Compactor(tmp_path).compact()
    roll_journals(tmp_path)
    assert plain_ids(tmp_path) == ids(3)


def test_a_journal_that_another_process_rolled_meanwhile_is_not_rolled_again(tmp_path, monkeypatch):
    fill(tmp_path, range(2))
    (tmp_path / "journal/002.journal").write_bytes(journal(2))

    def overtaken(descriptor, operation):
        monkeypatch.undo()
        roll_journals(tmp_path)
        Compactor(tmp_path).compact()

    monkeypatch.setattr("fcntl.flock", overtaken)
    assert roll_journals(tmp_path) == 0 and plain_ids(tmp_path) == ids(3)


DYING = """
import os, shutil, sys
from itertools import count
from pathlib import Path
from rolltap.traces.store.compact import Compactor
from rolltap.traces.store.journal_to_parquet import roll_journals
import pyarrow.compute

def die_at(step, folder):
    steps = count()
    def fatal(function):
        return lambda *arguments: os.kill(os.getpid(), 9) if next(steps) == step else function(*arguments)
    os.unlink, os.replace, os.fsync = map(fatal, (os.unlink, os.replace, os.fsync))
    roll_journals(folder)
    Compactor(folder).compact()
    os._exit(0)

for step in count():
    folder = shutil.copytree("start", Path(str(step)))
    if not (pid := os.fork()):
        die_at(step, folder)
    if (status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) != -9:
        sys.exit(print(step) or status)
"""


async def test_a_kill_at_any_step_of_a_roll_or_a_merge_loses_and_doubles_nothing(tmp_path):
    fill(tmp_path / "start", range(2))
    (tmp_path / "start/journal/002.journal").write_bytes(journal(2))
    expected = list(TraceReader(tmp_path / "start"))
    steps, seen_twice = int(run(sys.executable, "-c", DYING, cwd=tmp_path).stdout), 0
    for folder in (tmp_path / str(step) for step in range(steps)):
        assert list(TraceReader(folder)) == expected
        seen_twice += len(plain_ids(folder)) > 3
        await TraceWriter(folder).close()
        assert plain_ids(folder) == ids(3) and not os.listdir(folder / "journal")
        assert [pq.read_table(folder / table).num_rows for table in ("episodes", "scores")] == [3, 3]
    assert seen_twice


def test_a_merge_that_finds_no_room_leaves_the_files_as_they_were(tmp_path):
    fill(tmp_path / "t", range(4), size=20_000)
    before = set(tmp_path.rglob("*"))
    program = (
        "import resource, rolltap.cli; resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000)); rolltap.cli.main()"
    )
    assert "too large" in run(sys.executable, "-Bc", program, "traces", "compact", "t", cwd=tmp_path, ok=False).stderr
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("module", [index, reader])
def test_a_reader_follows_rows_that_are_merged_under_it(tmp_path, monkeypatch, module):
    fill(tmp_path, range(6))
    expected, reading = TraceReader(tmp_path).read(["e1"]), module.reading

    def overtaken(path):
        monkeypatch.undo()
        Compactor(tmp_path).compact()
        return reading(path)

    monkeypatch.setattr(module, "reading", overtaken)
    assert (late := TraceReader(tmp_path)).read(["e1"]) == expected and not late.problems
    assert len(os.listdir(tmp_path / "calls")) == 1


async def test_compactors_that_run_together_double_nothing(tmp_path):
    fill(tmp_path, range(20))
    work = [Compactor(tmp_path).compact, Compactor(tmp_path).compact, Compactor(tmp_path).tidy]
    await asyncio.gather(*map(asyncio.to_thread, work))
    assert plain_ids(tmp_path) == ids(20) and len(os.listdir(tmp_path / "calls")) == 1
