"""A copy of the traces in a shared folder. S3 is tested in tests/harness/cluster_cases.py."""

import shutil
from pathlib import Path

import pandas as pd

from rolltap.traces.store.compact import Compactor
from rolltap.traces.store.mirror import Mirror, mirroring
from rolltap.traces.store.writer import TraceWriter
from rolltap.traces.types import Episode
from scripted import until


async def write(folder, episode_id):
    writer = TraceWriter(folder)
    await writer.append([Episode(episode_id=episode_id)])
    await writer.close()


def ids_in(place):
    return sorted(pd.read_parquet(Path(place, "episodes"))["episode_id"])


async def test_the_copy_follows_merges_and_restarts_and_spares_another_run_of_the_same_name(tmp_path):
    folder, other, shared = tmp_path / "traces", tmp_path / "other", str(tmp_path / "shared")
    await write(other, "theirs")
    (theirs := Mirror(other, shared, "run")).copy()
    async with mirroring(folder, shared, "run", seconds=0.01) as place:
        await write(folder, "a")
        await until(lambda: any(Path(place, "episodes").glob("*.parquet")))
    async with mirroring(folder, shared, "run", seconds=600) as again:
        await write(folder, "b")
        Compactor(folder).compact()
    assert (again, ids_in(place), ids_in(theirs.place)) == (place, ["a", "b"], ["theirs"])


async def test_a_store_that_goes_away_is_named_and_stops_nothing(tmp_path, capsys):
    async with mirroring(tmp_path / "traces", str(tmp_path / "shared"), "run"):
        await write(tmp_path / "traces", "a")
        shutil.rmtree(tmp_path / "shared")
    assert "The copy is not whole" in capsys.readouterr().err
