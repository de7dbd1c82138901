"""A file that a later rolltap wrote is named and left alone, and the rest of its folder opens."""

import json

import aiohttp
import pyarrow.parquet as pq
import pytest

import rolltap
from folders import command, played, viewing_all, write
from rolltap.traces.store.journal import encode_commit
from rolltap.traces.store.parquet import VERSION_KEY
from rolltap.traces.store.reader import TraceReader
from scripted import running, user


@pytest.fixture(params=["calls/new.parquet", "episodes/new.parquet", "journal/new.journal", "journal/new.delete"])
async def newer(request, tmp_path):
    """The file, in a folder of two episodes. It stays as it is, whatever the test does."""
    await write(tmp_path / "t", played("a", status="open"))
    path = await write(tmp_path / "t", played("b")) / request.param
    if path.suffix == ".parquet":
        table = pq.read_table(min(path.parent.iterdir()))
        with pq.ParquetWriter(path, table.schema) as writer:
            writer.add_key_value_metadata({VERSION_KEY: b"2"})
            writer.write_table(table)
    elif path.suffix == ".journal":
        path.write_bytes(b"rolltap-journal 2\n" + encode_commit(played("c")) + b"a new kind of line\n")
    else:
        path.write_text(json.dumps({"format": 2, "episodes": {"a": "a new kind of entry"}}))
    content = path.read_bytes()
    yield path
    assert path.read_bytes() == content


def names(newer, text):
    return any(newer.name in line and "trace format 2" in line for line in text.splitlines())


async def test_readers_name_it_and_open_the_rest(newer, tmp_path, caplog):
    folder = tmp_path / "t"
    listed, stats = command("ls", folder, "--search", "do it"), command("stats", folder, "--json")
    query = "SELECT count(*) AS n FROM calls JOIN episodes USING (episode_id)"
    queried = command("sql", folder, query, "--json")
    assert len(listed.stdout.splitlines()) == 1 + 2
    assert json.loads(stats.stdout)["episodes"] == json.loads(queried.stdout)["n"] == 2
    assert all(names(newer, result.stderr) for result in (listed, stats, queried))
    assert names(newer, command("check", folder, status=1).stdout)

    assert not caplog.text
    assert [trace.episode.episode_id for trace in TraceReader(folder)] == ["a", "b"]
    assert names(newer, caplog.text)

    async with viewing_all(folder) as url, aiohttp.ClientSession() as http:
        page = await (await http.get(f"{url}/api/episodes", params={"run": "t", "fill": "1"})).json()
    assert len(page["rows"]) == 2 and names(newer, "\n".join(page["problems"]))


def test_an_export_writes_the_rest_and_fails(newer, tmp_path):
    with pytest.raises(rolltap.RolltapError, match="is incomplete"):
        command("export", tmp_path / "t", "--format", "sft", "--out", tmp_path / "out.jsonl")
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 2


async def test_a_gateway_names_it_and_goes_on(newer, tmp_path, codec_for, caplog):
    async with running(codec_for("smollm2"), tmp_path / "t") as rig:
        for episode in ("a", "fresh", None):
            assert (await rig.ask([user("Hello")], episode)).message.content == "ok"
    assert names(newer, caplog.text)


def test_compacting_and_pruning_name_it_and_leave_it(newer, tmp_path, caplog):
    folder = tmp_path / "t"
    assert names(newer, command("compact", folder).stderr + caplog.text)
    with pytest.raises(rolltap.RolltapError, match="could choose wrongly"):
        command("prune", folder, "--min-reward", 1, "--yes")
    assert names(newer, command("prune", folder, "--episode", "a", "--yes", status=1).stderr)
    assert TraceReader(folder).episode_ids() == ["b"]
    assert set(folder.glob("journal/*.delete")) - {newer}  # so that a later rolltap deletes their rows in it too
