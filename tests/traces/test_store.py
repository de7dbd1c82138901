import asyncio
import shutil

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from rolltap.traces.check import check
from rolltap.traces.errors import RolltapError
from rolltap.traces.export import export
from rolltap.traces.journal import HEADER, decode_journal, encode_commit
from rolltap.traces.parquet import write_segment
from rolltap.traces.reader import TraceReader
from rolltap.traces.samples import reward, reward_of, samples
from rolltap.traces.types import Call, Episode, Message, Sampling, Score, Tool, ToolCall, Trace
from rolltap.traces.writer import TraceWriter, roll_journals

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


async def test_rows_read_the_same_from_the_journal_and_from_parquet(tmp_path):
    writer = await written(tmp_path)
    [live] = TraceReader(tmp_path)
    assert roll_journals(tmp_path) == 0  # its writer is alive
    await writer.close()
    assert list(TraceReader(tmp_path)) == [live] and not list(tmp_path.glob("journal/*"))
    assert replace(live.calls[0], recorded_at=FIRST.recorded_at) == FIRST


async def test_other_tools_read_the_tables_and_the_export(tmp_path):
    import datasets

    await (await written(tmp_path / "t")).close()
    files = str(tmp_path / "t/calls/*.parquet")
    assert pd.read_parquet(tmp_path / "t/calls").sampled_ids.map(list).tolist() == [[3], [5]]
    assert duckdb.sql(f"select reply.tool_calls[1].name from '{files}' limit 1").fetchall() == [("f",)]
    assert datasets.Dataset.from_parquet(files, cache_dir=tmp_path / "cache")["call_id"] == ["a", "b"]

    assert export(TraceReader(tmp_path / "t"), "samples", tmp_path / "out.parquet", pytest.fail) == 1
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
    cut = journal[: data.draw(st.integers(0, len(journal)))]
    contents = decode_journal(cut, "j")
    assert (contents.rows, contents.damaged_lines) == (ROWS[: max(0, cut.count(b"\n") - 1)], [])


async def test_a_crash_while_rolling_doubles_nothing(tmp_path):
    await TraceWriter(tmp_path).close()
    (tmp_path / "journal/s.journal").write_bytes(HEADER + encode_commit(ROWS) + b"0000 torn")
    write_segment(tmp_path, "s", ROWS[:2])
    assert check(TraceReader(tmp_path)).calls == 2
    await TraceWriter(tmp_path).close()
    assert len(pd.read_parquet(tmp_path / "calls")) == 2 and check(TraceReader(tmp_path)).problems == []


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
    warnings = cli("traces", "export", "t", "--out", "out.parquet").stderr
    assert "episode orphan is left out" in warnings and "old.damaged" in warnings
    assert pd.read_parquet(tmp_path / "out.parquet").episode_id.tolist() == ["e"]


@given(st.data())
def test_going_on_from_an_earlier_reading_equals_reading_afresh(data):
    lines = st.lists(st.sampled_from([*(encode_commit([row]) for row in ROWS), b"damage\n"]), max_size=4)
    before = HEADER + b"".join(data.draw(lines))
    after = before[: data.draw(st.integers(0, len(before)))] + b"".join(data.draw(lines))
    earlier = decode_journal(before[: data.draw(st.integers(0, len(before)))], "j")
    assert decode_journal(after, "j", earlier) == decode_journal(after, "j")


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (replace(SECOND, parent_id="gone"), "parent gone is missing"),
        (replace(SECOND, shared_tokens=9), "more than its parent"),
        (replace(SECOND, shared_tokens=1), "does not say why"),
        (replace(SECOND, logprobs=()), "0 log-probabilities"),
        (replace(SECOND, logprobs=(0.5,)), "positive"),
    ],
)
async def test_check_finds_a_broken_call(tmp_path, call, problem):
    await (await written(tmp_path, [FIRST, call])).close()
    [found] = check(TraceReader(tmp_path)).problems
    assert problem in found


async def test_a_later_format_is_refused_by_name(tmp_path):
    await TraceWriter(tmp_path).close()
    (tmp_path / "journal/s.journal").write_bytes(b"rolltap-journal 2\n")
    with pytest.raises(RolltapError, match="trace format 2"):
        TraceReader(tmp_path).episode_ids()
    shutil.rmtree(tmp_path)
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
