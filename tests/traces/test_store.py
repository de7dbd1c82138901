import asyncio
import io
import os
import sys
from datetime import UTC, datetime

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import inspect
from msgspec.structs import replace

from processes import run
from rolltap.core.errors import RolltapError
from rolltap.traces.rewards import reward, reward_of
from rolltap.traces.samples import samples
from rolltap.traces.store.check import check
from rolltap.traces.store.journal import HEADER, Scan, encode_commit, read_row
from rolltap.traces.store.journal_to_parquet import roll_journals
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.store.writer import FOLDERS, RecordError, TraceWriter
from rolltap.traces.types import Call, Episode, Message, Row, Sampling, Score, Tool, ToolCall, Trace
from scripted import until

FIRST = Call(
    call_id="a",
    episode_id="e",
    new_chain="first",
    prompt_ids=(1, 2),
    sampled_ids=(3,),
    logprobs=(-0.5,),
    messages=(Message("user", "line\nbreak \0 🦩"),),
    tools=(Tool("f", None, "{}"),),
    reply=Message("assistant", tool_calls=(ToolCall("1", "f", "{}"),)),
    sampling=Sampling(temperature=0.6, stop=("x",)),
)
SECOND = Call(
    call_id="b", episode_id="e", parent_id="a", shared_tokens=3, prompt_ids=(4,), sampled_ids=(5,), logprobs=(-0.25,)
)
ROWS = [Episode(episode_id="e", task_id="t"), FIRST, SECOND, Score(episode_id="e", value=1.0)]


async def written(folder, rows=ROWS):
    writer = TraceWriter(folder)
    for row in rows:
        await writer.append([row])
    return writer


def scanned(journal, scan):
    file = io.BytesIO(journal)
    file.name = "j"
    return [read_row(file, entry) for entry in list(scan.advance(file))]


async def test_rows_read_the_same_from_the_journal_and_from_parquet(tmp_path):
    writer = await written(tmp_path)
    [live] = TraceReader(tmp_path)
    assert roll_journals(tmp_path) == 0  # its writer is alive
    await writer.close()
    assert list(TraceReader(tmp_path)) == [live] and not list(tmp_path.glob("journal/*"))
    assert replace(live.calls[0], recorded_at=FIRST.recorded_at) == FIRST


def values(kind):
    """Any value of a row's type that its column can hold."""
    match kind:
        case inspect.Metadata(extra={"arrow": alias}):
            return st.integers(0, (1 << 31) - 1) if alias == "int32" else st.floats(width=32, allow_nan=False)
        case inspect.StructType(cls=cls, fields=fields):
            return st.builds(cls, **{field.name: values(field.type) for field in fields})
        case inspect.UnionType(types=types):
            return st.one_of(*map(values, types))
        case inspect.VarTupleType(item_type=item):
            return st.lists(values(item), max_size=2).map(tuple)
        case inspect.LiteralType(values=choices):
            return st.sampled_from(choices)
    return {
        inspect.NoneType: st.none(),
        inspect.BoolType: st.booleans(),
        inspect.StrType: st.text(max_size=5) | st.just('\t \n"2026-01-01"'),
        inspect.IntType: st.integers(-(1 << 63), (1 << 63) - 1),
        inspect.FloatType: st.floats(allow_nan=False, allow_infinity=False),
        inspect.DateTimeType: st.datetimes(datetime(2000, 1, 1), datetime(2100, 1, 1), timezones=st.just(UTC)),
    }[type(kind)]


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(st.lists(values(inspect.type_info(Row)), min_size=1, max_size=5, unique_by=lambda row: row.episode_id))
def test_any_row_comes_back_from_parquet_as_it_went_into_the_journal(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("traces")
    for name in FOLDERS:
        (folder / name).mkdir()
    (folder / "journal/s.journal").write_bytes(HEADER + encode_commit(rows))
    assert roll_journals(folder) == 1
    traces = TraceReader(folder).read([row.episode_id for row in rows])
    assert [(*t.calls, *t.scores, *t.findings, *t.confessions, t.attempt or t.episode)[0] for t in traces] == rows


async def test_other_tools_read_the_tables_and_the_export(tmp_path, cli):
    import datasets

    await (await written(tmp_path / "t")).close()
    files = str(tmp_path / "t/calls/*.parquet")
    assert pd.read_parquet(tmp_path / "t/calls").sampled_ids.map(list).tolist() == [[3], [5]]
    assert duckdb.sql(f"select reply.tool_calls[1].name from '{files}' limit 1").fetchall() == [("f",)]
    assert datasets.Dataset.from_parquet(files, cache_dir=tmp_path / "cache")["call_id"] == ["a", "b"]

    assert not cli("traces", "export", "t", "--format", "samples", "--out", "out.parquet").stderr
    [row] = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert (row["episode_id"], row["reward"], row["input_ids"]) == ("e", 1.0, [1, 2, 3, 4, 5])
    assert (row["loss_mask"], row["logprobs"]) == ([0, 0, 1, 0, 1], [0, 0, -0.5, 0, -0.25])


async def test_the_latest_row_wins(tmp_path):
    await (await written(tmp_path)).close()
    await (await written(tmp_path, [replace(SECOND, status="undelivered"), Score(episode_id="e", value=0.0)])).close()
    [trace] = TraceReader(tmp_path)
    assert (reward(trace), [s.input_ids for s in samples(trace)]) == (0.0, [(1, 2, 3)])


async def test_concurrent_rows_share_an_fsync_and_none_is_missed_while_rolling(tmp_path, monkeypatch):
    writer, commits = TraceWriter(tmp_path, roll_bytes=2000), []
    write = writer._write
    monkeypatch.setattr(writer, "_write", lambda data: commits.append(1) or write(data))
    reader = TraceReader(tmp_path)
    for batch in range(10):
        await asyncio.gather(*(writer.append([Episode(episode_id=f"{batch}-{i}")]) for i in range(20)))
        assert len(reader.episode_ids()) == 20 * (batch + 1)
    await writer.close()
    assert len(commits) == 10 and len(pd.read_parquet(tmp_path / "episodes")) == 200


@given(st.data())
def test_a_journal_cut_anywhere_gives_its_whole_commits(data):
    journal = HEADER + b"".join(encode_commit([row]) for row in ROWS)
    cut, scan = journal[: data.draw(st.integers(0, len(journal)))], Scan()
    whole = max(0, cut.count(b"\n") - 1)
    assert scanned(cut, scan) == ROWS[:whole]
    assert (scanned(journal, scan), scan.damaged_lines) == (ROWS[whole:], [])


@given(st.data())
def test_a_changed_byte_costs_only_its_own_commit(data):
    lines = [bytearray(encode_commit([row, row])) for row in ROWS]
    hit = data.draw(st.integers(0, len(ROWS) - 1))
    lines[hit][data.draw(st.integers(0, len(lines[hit]) - 2))] ^= data.draw(st.integers(1, 255))
    rows = scanned(HEADER + b"".join(lines), scan := Scan())
    assert rows == [row for row in ROWS[:hit] + ROWS[hit + 1 :] for _ in range(2)]
    assert scan.damaged_lines[0] == hit + 2


async def test_a_crash_while_rolling_doubles_nothing(tmp_path):
    await TraceWriter(tmp_path).close()
    journal = tmp_path / "journal/s.journal"
    journal.write_bytes(data := HEADER + encode_commit(ROWS) + b"0000 torn")
    roll_journals(tmp_path)
    journal.write_bytes(data)
    (tmp_path / "scores/s.parquet").rename(tmp_path / "journal/.s.parquet.partial")
    assert check(TraceReader(tmp_path)).calls == 2
    await TraceWriter(tmp_path).close()
    assert len(pd.read_parquet(tmp_path / "calls")) == 2 and check(TraceReader(tmp_path)).problems == []
    assert reward(TraceReader(tmp_path).find("e")) == 1 and not list(tmp_path.glob("journal/*"))


async def test_damage_is_named_and_the_rest_still_opens(tmp_path):
    await (await written(tmp_path)).close()
    flipped = encode_commit([Episode(episode_id="lost")]).replace(b"lost", b"last")
    (tmp_path / "journal/s.journal").write_bytes(HEADER + flipped + encode_commit([Episode(episode_id="kept")]))
    (tmp_path / "calls/torn.parquet").write_bytes(b"PAR1")
    pq.write_table(pa.table({"x": [1]}), tmp_path / "scores/foreign.parquet")
    for journal in ("s.journal: damaged at line 2", "s.damaged"):
        result = check(TraceReader(tmp_path))
        assert (result.episodes, result.calls, len(result.problems)) == (2, 2, 3)
        assert all(name in " ".join(result.problems) for name in (journal, "torn.parquet", "foreign.parquet"))
        roll_journals(tmp_path)


async def test_an_export_leaves_out_an_episode_that_lost_a_call_and_names_the_damage(tmp_path, cli):
    orphan = replace(SECOND, episode_id="orphan", parent_id="gone")
    await (await written(tmp_path / "t", [*ROWS, orphan])).close()
    (tmp_path / "t/journal/old.damaged").touch()
    warnings = cli("traces", "export", "t", "--out", "out.parquet", ok=False).stderr
    assert "episode orphan is left out" in warnings and "old.damaged" in warnings
    assert pd.read_parquet(tmp_path / "out.parquet").episode_id.tolist() == ["e"]


@pytest.mark.parametrize(
    "facts",
    [
        {"prompt_ids": (1 << 40,)},
        {"error": "\ud800"},
        {"sampling": Sampling(seed=1 << 63)},
        {"prompt_tokens": 1 << 63},
        {"prompt_tokens": 1.5},
        {"finish_reason": "filtered"},
        {"started_at": datetime(2026, 1, 1)},
    ],
)
async def test_a_row_that_cannot_be_stored_fails_with_its_commit_and_no_other(tmp_path, facts):
    writer = TraceWriter(tmp_path)
    bad, good = writer.append([ROWS[0], replace(SECOND, **facts)]), writer.append([FIRST])
    await writer.close()
    assert isinstance(bad.exception(), RecordError) and good.exception() is None
    [trace] = TraceReader(tmp_path)
    assert (trace.episode.task_id, [call.call_id for call in trace.calls]) == (None, ["a"])
    with pytest.raises(RecordError, match="closed"):
        await writer.append([FIRST])


async def test_a_commit_that_a_reader_saw_before_it_failed_is_gone_afterwards(tmp_path, monkeypatch):
    writer, reader = await written(tmp_path, [FIRST]), TraceReader(tmp_path)

    def fail(_):
        assert len(reader.read(["e"])[0].calls) == 2
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch, pytest.raises(RecordError, match="Input/output"):
        patch.setattr(os, "fsync", fail)
        await writer.append([SECOND])
    await writer.append([replace(SECOND, call_id="c")])
    assert [call.call_id for call in reader.read(["e"])[0].calls] == ["a", "c"]
    await writer.close()
    assert pd.read_parquet(tmp_path / "calls").call_id.tolist() == ["a", "c"]


async def test_an_idle_writer_rolls_its_journal(tmp_path):
    writer = TraceWriter(tmp_path, roll_seconds=0.01)
    await writer.append([FIRST])
    await until(lambda: list(tmp_path.glob("calls/*.parquet")))
    await writer.close()


def test_writing_merging_and_reading_do_not_import_pandas(tmp_path):
    program = """
import asyncio, sys
from pathlib import Path
from rolltap.traces.store.compact import Compactor
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import Call
from rolltap.traces.store.writer import TraceWriter

async def write(call_id):
    writer = TraceWriter(Path())
    await writer.append([Call(call_id=call_id, episode_id="e", sampled_ids=(1,))])
    await writer.close()

for call_id in "ab":
    asyncio.run(write(call_id))
Compactor(Path()).compact()
print(len(TraceReader(Path()).find(None).calls), "pandas" in sys.modules)
"""
    assert run(sys.executable, "-c", program, cwd=tmp_path).stdout == "2 False\n"


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (replace(SECOND, parent_id="gone"), "parent gone is missing"),
        (replace(SECOND, shared_tokens=9), "more than its parent"),
        (replace(SECOND, shared_tokens=1), "does not say why"),
        (replace(SECOND, logprobs=()), "0 log-probabilities"),
        (replace(SECOND, logprobs=(0.5,)), "positive"),
        (replace(SECOND, shared_messages=3), "shares 3 messages"),
        (replace(SECOND, trainable=False), "not trainable"),
        (replace(SECOND, prompt_tokens=1), "prompt_tokens is 1"),
        (replace(SECOND, completion_tokens=2), "completion_tokens is 2"),
    ],
)
async def test_check_finds_a_broken_call(tmp_path, call, problem):
    await (await written(tmp_path, [FIRST, call])).close()
    [found] = check(TraceReader(tmp_path)).problems
    assert problem in found


def test_another_folder_is_refused_by_name(tmp_path):
    with pytest.raises(RolltapError, match="not a trace folder"):
        TraceReader(tmp_path)


def test_the_highest_tier_decides_and_a_broken_verifier_is_not_a_zero():
    judge = Score(name="j", tier="judge", value=1.0)
    assert reward_of([judge, Score(tier="tests", value=0.0)]) == 0.0
    assert reward_of([judge, Score(tier="tests", value=None)]) is None
    assert reward_of([replace(judge, value=None), Score(tier="formal", value=1.0)]) == 1.0
    assert reward_of([]) is None
    assert reward(Trace(Episode(episode_id="e", status="error"), (), (judge,))) is None


async def test_show_spells_out_what_the_terminal_cannot_take(tmp_path, cli, monkeypatch):
    await (await written(tmp_path / "t")).close()
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert r"break \x00 \U0001f9a9" in cli("traces", "show", "t").stdout
