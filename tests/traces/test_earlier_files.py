"""Files from a release that had no `memory` columns and no `top_k`, beside today's."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rolltap
from folders import played, write
from rolltap.traces.store.compact import Compactor
from rolltap.traces.store.parquet import LATER_COLUMNS, SAMPLING_COLUMNS, VERSION_METADATA, schema
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import ADJUSTMENTS, MemoryGrant, Sampling, Score


def without_adjustments(field):
    if field.name not in SAMPLING_COLUMNS:
        return field
    return field.with_type(pa.struct([inner for inner in field.type if inner.name not in ADJUSTMENTS]))


@pytest.fixture(params=[LATER_COLUMNS, ()], ids=["columns and fields", "fields"])
async def mixed(tmp_path, request):
    """With its traces as they were written."""
    folder = await write(tmp_path / "t", played("old1"), played("old2"))
    earlier = [*folder.glob("calls/*"), *folder.glob("episodes/*")]
    traces = list(
        TraceReader(await write(folder, played("new", memory=MemoryGrant("ann"), sampling=Sampling(top_k=40))))
    )
    for path in earlier:
        table = pq.read_table(path)
        table = table.drop([name for name in request.param if name in table.column_names])
        table = table.cast(pa.schema(map(without_adjustments, table.schema)))
        pq.write_table(table.replace_schema_metadata(VERSION_METADATA), path)
    return folder, traces


async def test_scores_without_a_turn_id_are_of_whole_episodes(tmp_path):
    folder = await write(tmp_path / "t", played("old", reward=0.5))
    [path] = folder.glob("scores/*")
    pq.write_table(pq.read_table(path).drop(["turn_id"]).replace_schema_metadata(VERSION_METADATA), path)
    await write(folder, [Score(episode_id="old", turn_id="old.0", value=1.0)])
    for _ in range(2):
        [trace] = reader = TraceReader(folder)
        assert {score.turn_id: score.value for score in trace.scores} == {None: 0.5, "old.0": 1.0}
        with rolltap.Traces(folder) as store:
            found = store.sql("SELECT reward, (SELECT count(*) FROM scores) AS n FROM summary").to_pylist()
        assert found == [{"reward": 0.5, "n": 2}] and not reader.problems
        Compactor(folder).compact()


def test_they_are_read_queried_and_pruned(mixed, cli):
    folder, traces = mixed
    assert list(reader := TraceReader(folder)) == traces and not reader.problems
    said = cli("traces", "sql", folder, "SELECT count(*) * 100 + count(memory) + sum(sampling.top_k) FROM episodes")
    assert "341" in said.stdout and not said.stderr
    with rolltap.Traces(folder) as store:
        assert len(store.summary()) == len(store.table("calls")) == 3
        assert store.sql("SELECT count(sampling.top_k) AS n FROM calls").to_pylist() == [{"n": 0}]
    cli("traces", "prune", folder, "--episode", "old1", "--yes")
    assert list(TraceReader(folder)) == [trace for trace in traces if trace.episode.episode_id != "old1"]


@pytest.mark.parametrize("small", [True, False])
def test_compacting_gives_them_todays_columns(mixed, monkeypatch, small):
    folder, traces = mixed
    if not small:
        monkeypatch.setattr("rolltap.traces.store.compact.TIERS", (1,))
    (compactor := Compactor(folder)).compact()
    assert list(TraceReader(folder)) == traces and not compactor.problems
    assert [pq.read_schema(path).equals(schema("calls")) for path in folder.glob("calls/*")] == [True] * (2 - small)
