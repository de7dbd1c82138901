"""On two real Ray nodes and moto's S3 server. test_cluster.py runs these, in order: the last kills a node."""

import asyncio
import json
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from moto.server import ThreadedMotoServer
from pyarrow import fs

import scripted
from ray_nodes import ADDRESS, cluster, require_offline
from rolltap.core.errors import RolltapError
from rolltap.harness.tasks.inline import InlineTasks
from rolltap.orchestrator.collector import collector
from rolltap.orchestrator.config import load_config
from rolltap.orchestrator.run import open_run
from rolltap.traces.rewards import reward
from rolltap.traces.store.mirror import Mirror
from rolltap.traces.store.reader import TraceReader
from scripted import MODEL, until

REWARDS = {"first": 1, "second": 2, "here": 3}
REWARD = f"""
import asyncio, os, pathlib
async def by_node(attempt):
    node = os.environ.get("NODE", "here")
    if node in attempt.data.get("stuck_on", ()):
        (pathlib.Path(__file__).parent / f"{{attempt.episode_id}}.stuck").touch()
        await asyncio.Event().wait()
    if attempt.data.get("deadly"):
        os._exit(1)
    return {REWARDS}[node]
"""
ROWS = {
    "easy": {},
    "stuck": {"stuck_on": ["first", "second"]},
    "doomed": {"stuck_on": ["second"]},
    "deadly": {"deadly": 1},
}


@pytest.fixture(scope="module")
def nodes():
    with cluster("first", "second") as nodes:
        yield nodes


@pytest.fixture(scope="module")
def store():
    """Gives the address of a prefix in a bucket."""
    require_offline()
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    options = f"endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}&scheme=http&region=us-east-1"
    fs.FileSystem.from_uri(f"s3://bucket?{options}&allow_bucket_creation=true")[0].create_dir("bucket")
    yield f"s3://bucket/runs?{options}"
    server.stop()


@pytest.fixture
def collecting(tmp_path):
    rows = [{"task_id": name, "instruction": name, "split": "train", **row} for name, row in ROWS.items()]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "c.toml").write_text(f'model.name = "{MODEL}"\nagent.max_turns = 1\nrollout.group_size = 4')
    usual = [f"runs={tmp_path}/runs", "tasks.source=tasks.jsonl", "tasks.reward=reward.py:by_node"]
    usual += [f"engine.kind={scripted.__file__}:open_engine", f"cluster.address={ADDRESS}"]

    @asynccontextmanager
    async def collecting(*overrides, meanwhile=lambda: None):
        config = load_config(str(tmp_path / "c.toml"), [*usual, *overrides])
        opening = open_run(config, "", ["train"])
        run = await asyncio.to_thread(opening.__enter__)
        meanwhile()
        async with collector(run, config.engine) as episodes:
            yield episodes, {task.task_id: task for task in run.tasks["train"]}

    return collecting


async def test_a_wrong_address_or_bucket_is_named_at_once(collecting, store, tmp_path):
    with pytest.raises(RolltapError, match=r"cannot join Ray at 127\.0\.0\.1:9:"):
        await collecting("cluster.address=127.0.0.1:9").__aenter__()
    with pytest.raises(RolltapError, match=r"cluster\.traces: cannot write to s3://absent"):
        Mirror(tmp_path / "traces", store.replace("bucket", "absent"), "run")


async def test_a_worker_that_cannot_start_says_where_and_why(nodes, collecting, tmp_path):
    with pytest.raises(RolltapError, match=r"no worker could start\. A worker on 127\.0\.0\.1 .*tasks\.jsonl"):
        await collecting("cluster.resource=second", meanwhile=(tmp_path / "tasks.jsonl").unlink).__aenter__()


async def test_a_run_outlives_its_workers(nodes, collecting, store, tmp_path):
    def stuck():
        return {path.stem for path in tmp_path.glob("*.stuck")}

    async with collecting("cluster.retries=1", f"cluster.traces={store}") as (episodes, tasks):
        # Both nodes work, on the config's tasks and inline ones. A task that no worker can build runs here.
        inline = InlineTasks(episodes.config.tasks).read({"instruction": "Go."})
        finished = await episodes.sample([tasks["easy"], inline], "test", 0)
        assert {reward(trace) for trace in finished} == {REWARDS["first"], REWARDS["second"]}
        [own] = await episodes.sample_once([replace(tasks["easy"], instruction="Other.")], "test")
        assert reward(own) == REWARDS["here"]

        # A cancellation reaches the nodes.
        batch = asyncio.create_task(episodes.sample([tasks["stuck"]], "test", 1))
        await until(lambda: len(stuck()) == 4)
        assert len([*nodes.folder.glob("*/rolltap-*")]) == 8
        batch.cancel()
        await asyncio.wait([batch])
        cancelled = stuck()
        assert {trace.episode.detail for trace in episodes.reader.read(cancelled)} == {"it was cancelled"}
        assert not [*nodes.folder.glob("*/rolltap-*")]

        # A node dies. Its episodes are run again, on their own seeds, and what had finished stays.
        batch = asyncio.create_task(episodes.sample([tasks["doomed"]], "test", 2))
        await until(lambda: len(stuck()) == 6)
        nodes.kill("second")
        group, lost = await batch, episodes.reader.read(stuck() - cancelled)
        assert [reward(trace) for trace in group] == [REWARDS["first"]] * 4
        assert [(t.episode.status, t.scores, "was lost" in t.episode.detail) for t in lost] == [("error", (), True)] * 2
        attempts = [trace for trace in episodes.reader if trace.episode.group_id == group[0].episode.group_id]
        assert sorted(Counter(trace.episode.sampling.seed for trace in attempts).values()) == [1, 1, 2, 2]
        assert episodes.reader.read([trace.episode.episode_id for trace in finished]) == finished

        # A task that kills its worker gets a new one, but only so often.
        with pytest.raises(RolltapError, match=r"1 of 1 episodes are unscored.*was lost"):
            await episodes.sample_once([tasks["deadly"]], "test")
        assert sum(trace.episode.task_id == "deadly" for trace in episodes.reader) == 2

    system, prefix = fs.FileSystem.from_uri(store)
    fs.copy_files(prefix, str(tmp_path / "fetched"), source_filesystem=system)
    [copy] = (tmp_path / "fetched").iterdir()
    assert list(TraceReader(copy)) == list(episodes.reader)

    # A merge here is followed there.
    calls = next((episodes.reader.folder / "calls").iterdir())
    calls.rename(calls.with_name("merged.parquet"))
    Mirror(episodes.reader.folder, store, "c").copy()
    names = {info.base_name for info in system.get_file_info(fs.FileSelector(f"{prefix}/{copy.name}/calls"))}
    assert "merged.parquet" in names and calls.name not in names
