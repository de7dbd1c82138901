"""What release 0.1 stored opens and resumes.

The archive was written by that release: two runs of `tiny_runs` with `train.steps=3`, of which one was killed as it
committed step 2; a trace folder whose writer was killed; and a memory file.
"""

import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rolltap
import tiny_runs
from rolltap.gateway.confession.head import read_card
from rolltap.traces.rewards import reward
from rolltap.traces.store.check import check
from rolltap.traces.store.reader import TraceReader
from rolltap.viewer.runs import Run
from tiny_runs import lines, report

pytestmark = pytest.mark.xdist_group("tiny_runs")

ARCHIVE = Path(__file__).parents[1] / "fixtures" / "release-0.1.tar.xz"
WRITTEN_IN = "/tmp/rolltap-0.1"


@pytest.fixture
def released(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    for config in tmp_path.glob("runs/*/config.toml"):
        config.write_text(config.read_text().replace(WRITTEN_IN, str(tmp_path)))
    return tmp_path


def test_a_finished_run_opens_whole(released):
    folder = released / "runs" / "finished"
    run = Run(folder)
    assert (run.headline()["progress"], run.headline()["kept"], run.problems) == ("finished", 3, {})
    assert [step for step, _ in run.curves()["reward"]] == [1, 2, 3]
    assert read_card(folder / "head").name == "finished/3/2"
    assert check(TraceReader(folder)).problems == []
    with rolltap.Traces(folder) as traces:
        summary = traces.summary().to_pylist()
    for step in lines(folder / "metrics.jsonl"):
        rewards = [row["reward"] for row in summary if (row["phase"], row["step"]) == ("train", step["step"])]
        assert (len(rewards), sum(rewards) / 6) == (6, pytest.approx(step["reward"]))


def test_an_interrupted_run_resumes_and_ends_where_the_releases_own_loop_did(released, tiny_model):
    tiny_runs.prepare(released, tiny_model)
    trained_before = lines(released / "runs/interrupted/trained.jsonl")[0]
    run = tiny_runs.trained(released, "interrupted", "train.steps=3")
    assert (report(run)["starts"], lines(run / "trained.jsonl")[0]) == (2, trained_before)
    # On the CPU that wrote the archive, the bits are the same.
    ours, theirs = (
        load_file(folder / "adapter/adapter_model.safetensors") for folder in (run, run.with_name("finished"))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert check(TraceReader(run)).problems == []


def test_a_trace_folder_with_a_journal_opens_whole(released, cli):
    folder = released / "traces"
    assert list(folder.glob("journal/*.journal"))
    expected = {"rolled": (1.0, ["A pear.", "A plum."]), "journalled": (0.25, ["One, two."])}

    def stored():
        return {t.episode.episode_id: (reward(t), [c.reply.content for c in t.calls]) for t in TraceReader(folder)}

    assert stored() == expected
    query = "SELECT episode_id, reward FROM summary ORDER BY 1"
    with rolltap.Traces(folder) as traces:
        assert [tuple(row.values()) for row in traces.sql(query).to_pylist()] == [("journalled", 0.25), ("rolled", 1)]
    cli("traces", "compact", folder)
    assert stored() == expected


def test_a_memory_file_opens_whole(released):
    with rolltap.Memory(released / "memory.db") as memory:
        assert {(record.text, record.state) for record in memory.records("ann")} == {
            ("I live in Lisbon.", "superseded"),
            ("I live in Porto.", "current"),
        }
        assert memory.search("bob", "What is my dog called?")[0].text == "My dog is called Rex."
