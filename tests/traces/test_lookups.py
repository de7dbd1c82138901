import errno
import os
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from rolltap.core import disk
from rolltap.traces.store import index, journal, other_writers, reader
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.store.writer import TraceWriter
from rolltap.traces.types import Call, Episode, Message, Score


def call(episode, name="", text=""):
    name = name or episode
    return Call(call_id=name, episode_id=episode, history_hash=f"h-{name}", reply=Message("assistant", text))


async def write(folder, *rows):
    writer = TraceWriter(folder)
    await writer.append(rows)
    await writer.close()


def spy(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or function(*a, **k))
    return calls


@pytest.fixture
async def writer(tmp_path):
    writer = TraceWriter(tmp_path)
    yield writer
    await writer.close()


async def test_a_miss_opens_no_table_and_reads_only_a_journals_new_lines(tmp_path, writer, monkeypatch):
    await write(tmp_path, call("old"))
    await writer.append([call("live")])
    traces = TraceReader(tmp_path)
    assert traces.episodes_with_history(["h-old", "h-live"]) == ["live", "old"] and traces.read(["old"])
    await writer.append([call("newer")])
    opened, lines = spy(monkeypatch, pq, "ParquetFile"), spy(monkeypatch, journal, "_entries")
    decoded = spy(monkeypatch, reader, "read_row")
    assert traces.read(["unknown"]) == [] and traces.episodes_with_history(["unknown"]) == []
    assert (opened, decoded, len(lines)) == ([], [], 1)


async def test_a_hit_decodes_only_the_row_groups_of_its_episode(tmp_path, monkeypatch):
    await write(tmp_path, *(call(f"e{n % 10}", f"c{n}", "x" * 110_000) for n in range(100)))
    traces = TraceReader(tmp_path)
    assert not traces.read(["unknown"]) and pq.read_metadata(next(tmp_path.glob("calls/*"))).num_row_groups == 10
    groups = spy(monkeypatch, reader, "read_rows")
    assert [c.call_id for c in traces.read(["e3"])[0].calls] == [f"c{n}" for n in range(3, 100, 10)]
    assert len(groups) == 1


async def test_ids_with_one_hash_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "hash", lambda _: -1, raising=False)
    await write(tmp_path, call("a"))
    await write(tmp_path, call("b"))
    traces = TraceReader(tmp_path)
    assert [len(t.calls) for t in traces.read(["b", "c"])] == [1] and traces.episodes_with_history(["h-a"]) == ["a"]


async def test_a_file_is_found_though_its_folders_time_has_not_moved(tmp_path, monkeypatch):
    await write(tmp_path, call("a"))
    frozen = SimpleNamespace(st_mtime_ns=10**18, st_ctime_ns=10**18)
    monkeypatch.setattr(disk, "os", SimpleNamespace(**vars(os) | {"stat": lambda _: frozen}))
    monkeypatch.setattr(disk, "time", SimpleNamespace(time_ns=lambda: 10**18 + 10**9))
    traces = TraceReader(tmp_path)
    assert not traces.read(["b"])
    await write(tmp_path, call("b"))
    assert traces.read(["b"])


async def test_running_out_of_descriptors_does_not_pass_for_damage(tmp_path, monkeypatch):
    def exhausted(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    await write(tmp_path, call("a"))
    traces = TraceReader(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Too many"):
        patch.setattr(pq, "ParquetFile", exhausted)
        traces.read(["a"])
    assert traces.read(["a"]) and not traces.problems


async def test_a_writer_learns_of_just_the_episodes_that_others_add_to(tmp_path):
    other = TraceWriter(tmp_path, roll_bytes=3000)
    await other.append([call("a")])
    writer = TraceWriter(tmp_path, roll_bytes=1)
    mark = writer.mark()
    await writer.append([call("a")])
    await writer.append([call("a")])
    await other.append([Score(episode_id="a")])
    assert writer.mark() == mark and not writer.changed_elsewhere("a", mark)
    await other.append([call("b")])
    await other.append([Episode(episode_id="c", status="done")])
    await other.close()  # its last rows are read from a journal that has been deleted
    assert [writer.changed_elsewhere(key, mark) for key in "abc"] == [False, True, True]
    assert writer.mark() > mark and not writer.changed_elsewhere("b", writer.mark())
    await writer.close()
    assert not os.listdir(tmp_path / "journal")


async def test_a_writer_that_came_and_went_unseen_is_noticed(tmp_path, writer):
    for _ in range(2):
        mark = writer.mark()
        await write(tmp_path, call("a"))
        assert writer.changed_elsewhere("a", mark)


@pytest.mark.parametrize("limit", ["BACKLOG_BYTES", "REMEMBERED"])
async def test_a_change_is_not_forgotten_under_a_flood_of_others(tmp_path, writer, monkeypatch, limit):
    monkeypatch.setattr(other_writers, limit, 3)
    other, mark = TraceWriter(tmp_path), writer.mark()
    await other.append([call(key) for key in "abcdefg"])
    assert writer.changed_elsewhere("a", mark) and not writer.changed_elsewhere("a", mark := writer.mark())
    await other.append([call("a")])
    assert writer.changed_elsewhere("a", mark)
    await other.close()
