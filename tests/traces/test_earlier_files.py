"""Files from a release that had no `memory` columns, beside today's."""

import pyarrow.parquet as pq
import pytest

import rolltap
from folders import played, write
from rolltap.traces.store.compact import Compactor
from rolltap.traces.store.parquet import LATER_COLUMNS, VERSION_METADATA, schema
from rolltap.traces.store.reader import TraceReader
from rolltap.traces.types import MemoryGrant


@pytest.fixture
async def mixed(tmp_path):
    """With its traces as they were written."""
    folder = await write(tmp_path / "t", played("old1"), played("old2"))
    earlier = [*folder.glob("calls/*"), *folder.glob("episodes/*")]
    traces = list(TraceReader(await write(folder, played("new", memory=MemoryGrant("ann")))))
    for path in earlier:
        table = pq.read_table(path)
        table = table.drop([name for name in LATER_COLUMNS if name in table.column_names])
        pq.write_table(table.replace_schema_metadata(VERSION_METADATA), path)
    return folder, traces


def test_they_are_read_queried_and_pruned(mixed, cli):
    folder, traces = mixed
    assert list(reader := TraceReader(folder)) == traces and not reader.problems
    said = cli("traces", "sql", folder, "SELECT count(*) * 100 + count(memory) AS n FROM episodes")
    assert "301" in said.stdout and not said.stderr
    with rolltap.Traces(folder) as store:
        assert len(store.summary()) == len(store.table("calls")) == 3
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
