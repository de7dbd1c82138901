"""Short runs of benchmarks/durability.py, with real gateway and engine processes."""

import importlib
import resource
from pathlib import Path

import pytest


@pytest.fixture
def durability(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("durability")


@pytest.fixture
def faults(durability):
    return lambda figures: {name: figures[name] for name in durability.FAULTS if figures[name]}


async def test_kill_9_loses_and_doubles_nothing_and_episodes_go_on_in_their_chains(durability, faults, tmp_path):
    figures = await durability.kills(tmp_path, 3)
    assert not faults(figures) and figures["acknowledged"] > durability.CLIENTS


@pytest.mark.parametrize("limit", ["tmpfs", "RLIMIT_FSIZE"])
async def test_on_a_full_disk_calls_fail_and_then_work_again(durability, faults, tmp_path, limit):
    if limit == "RLIMIT_FSIZE":
        if not hasattr(resource, "prlimit"):
            pytest.skip("needs Linux")
        figures = await durability.full_disk(tmp_path, mounted=False)
    else:
        with durability.small_disk(tmp_path / "disk") as mounted:
            if not mounted:
                pytest.skip("needs the right to mount a tmpfs")
            figures = await durability.full_disk(tmp_path / "disk", mounted=True)
    assert not faults(figures) and figures["calls refused"] >= 2 * durability.CLIENTS


async def test_a_reply_whose_engine_dies_midway_fails_and_its_retry_joins_the_chain(durability, faults, tmp_path):
    figures = await durability.dying_engine(tmp_path, 1)
    assert not faults(figures) and figures["engine deaths"] == 1 and figures["calls failed in mid-reply"]


async def test_gateways_that_share_a_folder_continue_one_anothers_episodes(durability, faults, tmp_path):
    figures = await durability.shared_folder(tmp_path, 24)
    assert not faults(figures) and figures["acknowledged"] == 24 * durability.CLIENTS
