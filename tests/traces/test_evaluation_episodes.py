"""Evaluation never trains: its episodes are in no training export, unless they are asked for."""

import json

import pytest

import rolltap
from folders import command, played, spoil_pages, write

EVALUATION = (
    *("validation", "heldout", "heldout-before", "heldout-sft", "against", "no-memory", "confession-heldout"),
    *("probes-0", "probes-120", "variant:base", "variant:two\nlines"),
)
OTHERS = ("train", "rollout", "trial", "search", "service", "confession-train", "against-the-clock", None)


def group(number, phase):
    labels = {"group_id": f"g{number}", "metadata": json.dumps({"phase": phase} if phase else {})}
    return played(f"{number}-good", 1, **labels) + played(f"{number}-bad", 0, said=["no"], **labels)


@pytest.fixture
async def folder(tmp_path):
    return await write(tmp_path / "t", *(group(*pair) for pair in enumerate(OTHERS + EVALUATION)))


def phases_of(episode_ids):
    return {(OTHERS + EVALUATION)[int(key.partition("-")[0])] for key in episode_ids}


def exported(folder, form, *flags):
    out = folder.with_name("out.jsonl")
    result = command("export", folder, "--format", form, "--out", out, *flags)
    rows = map(json.loads, out.read_text().splitlines())
    return phases_of(row.get("episode_id") or row.get("chosen_id") or row["session_id"] for row in rows), result.stderr


@pytest.mark.parametrize("form", ["samples", "sft", "dpo"])
def test_a_training_export_leaves_them_out_and_counts_them(folder, form):
    phases, said = exported(folder, form)
    assert phases == set(OTHERS)
    assert f"left out {2 * len(EVALUATION)} episodes" in said and "--evaluation include" in said


def test_they_are_exported_when_asked_for_or_for_inspection(folder):
    assert exported(folder, "dpo", "--evaluation", "include") == ({*OTHERS, *EVALUATION}, "")
    assert exported(folder, "samples", "--phase", "variant:base") == ({"variant:base"}, "")
    assert exported(folder, "atif") == ({*OTHERS, *EVALUATION}, "")
    assert exported(folder, "atif", "--evaluation", "exclude") == (set(OTHERS), "")


def test_python_gives_their_samples_only_when_asked(folder):
    with rolltap.Traces(folder) as traces:

        def sampled(**filters):
            return phases_of(sample.episode_id for sample in traces.samples(**filters))

        assert sampled() == sampled(min_reward=1) == set(OTHERS)
        assert sampled(evaluation="only") == set(EVALUATION)
        assert sampled(phase="heldout") == {"heldout"}
        assert len(traces.summary()) == 2 * len(OTHERS + EVALUATION)


async def test_one_whose_phase_is_in_an_unreadable_file_stays_out(tmp_path):
    [unreadable] = (await write(tmp_path, group(len(OTHERS), "validation"))).glob("episodes/*")
    spoil_pages(unreadable)
    with rolltap.Traces(await write(tmp_path, group(0, "train"))) as traces:
        assert phases_of(sample.episode_id for sample in traces.samples()) == {"train"}


def test_including_them_is_no_filter_to_prune_by(folder):
    with pytest.raises(rolltap.RolltapError, match="needs a filter"):
        command("prune", folder, "--evaluation", "include", "--yes")
