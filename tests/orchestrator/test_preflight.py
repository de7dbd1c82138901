"""The check before the install, and the builds that it chooses."""

import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cards import A100, H100, L4, show_cards
from rolltap.gateway.engines.base import EngineError
from rolltap.orchestrator import vllm_install
from rolltap.orchestrator.machine import preflight
from rolltap.orchestrator.machine.card import GIB, builds_for, find_card
from rolltap.sandbox.open_files import raise_open_file_limit

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("card", "cuda"),
    [
        (H100, "13"),
        (A100, "12"),
        ("NVIDIA B200, 580.95.05, 10.0, 183359, 182000", "13"),
        ("NVIDIA GeForce RTX 5090, 575.57.08, 12.0, 32607, 32000", None),
        ("NVIDIA A10G, 515.65.01, 8.6, 23028, 22500", None),
        ("NVIDIA GB10, 580.95.05, 12.1, [N/A], [N/A]", "13"),
    ],
)
def test_the_builds_fit_the_driver_and_the_card(tmp_path, monkeypatch, card, cuda):
    show_cards(tmp_path, monkeypatch, card)
    builds = builds_for(find_card())
    assert (builds and builds.cuda) == cuda
    assert ("Install driver 580" in " ".join(preflight.card_faults(find_card()))) == (cuda is None)


@pytest.mark.parametrize(
    ("visible", "device", "name"),
    [("1", "cuda", "L4"), ("1,0", "cuda:1", "H100"), ("GPU-1a", "auto", "L4"), ("", "cuda", None), ("0", "cpu", None)],
)
def test_the_card_is_the_one_that_torch_would_use(tmp_path, monkeypatch, visible, device, name):
    show_cards(tmp_path, monkeypatch, H100, L4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    card = find_card(device)
    assert (card and card.name.split()[1]) == name


def test_each_missing_tool_has_its_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr("sysconfig.get_paths", lambda: {"include": tmp_path})
    compiler, headers = preflight.tool_faults()
    assert "apt install build-essential" in compiler
    assert f"apt install python3.{sys.version_info.minor}-dev" in headers


@pytest.mark.parametrize(
    ("error", "user", "landlock", "remedy"),
    [
        ("Unknown option --perms", 1000, 5, "too old"),
        ("loopback: Failed RTM_NEWADDR: Operation not permitted", 1000, 5, "AppArmor"),
        ("Creating new namespace failed: Operation not permitted", 0, 0, "allow namespaces"),
        ("Creating new namespace failed: Operation not permitted", 0, 3, "agent.bash_tool=false"),
        ("Creating new namespace failed: Operation not permitted", 0, 4, None),
    ],
)
def test_a_bubblewrap_that_cannot_run_is_a_fault_unless_landlock_can_confine_the_agent(
    tmp_path, monkeypatch, error, user, landlock, remedy
):
    (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho 'bwrap: {error}' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: user)
    monkeypatch.setattr(preflight, "_landlock_version", lambda: landlock)
    assert [remedy in fault for fault in preflight.sandbox_faults()] == ([True] if remedy else [])


def test_a_working_bubblewrap_is_no_fault(sandbox, monkeypatch):
    if sandbox.name != "bubblewrap":
        pytest.skip("needs bubblewrap")
    monkeypatch.setattr(preflight, "_landlock_version", lambda: 0)
    assert not list(preflight.sandbox_faults())


def test_a_run_is_not_held_to_the_usual_limit_on_open_files():
    before = _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        raise_open_file_limit()
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (min(hard, 65_536), hard)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_folders_on_one_disk_share_its_room(tmp_path):
    most = int(0.7 * shutil.disk_usage(tmp_path).free / GIB)
    assert not list(preflight.disk_faults({tmp_path / "a": most}))
    [fault] = preflight.disk_faults({tmp_path / "a": most, tmp_path / "b" / "c": most + 1})
    assert f"will take about {2 * most + 1} GiB" in fault


@pytest.fixture
def make(tmp_path):
    """Runs make in a checkout that has no environment, with a Python that sees no packages."""
    for name in ("Makefile", "pyproject.toml", "constraints.txt", "rolltap"):
        (tmp_path / name).symlink_to(ROOT / name)
    python = f"PYTHON={sys.executable} -S"
    return lambda *words: subprocess.run(["make", python, *words], cwd=tmp_path, capture_output=True, text=True)


def test_make_train_lists_every_fault_before_it_installs_anything(make, tmp_path, monkeypatch):
    show_cards(tmp_path, monkeypatch, "Tesla T4, 510.47.03, 7.5, 15360, 15000")
    monkeypatch.setenv("CC", "false")
    result = make("train")
    assert result.returncode
    for said in ("Driver 510 is too old", "no bfloat16", "has 15 GiB", "false cannot compile C"):
        assert said in result.stderr
    assert not (tmp_path / ".venv").exists()


@pytest.mark.parametrize(("card", "config"), [(H100, "gpu"), (A100, "gpu"), (L4, "gpu-24gb")])
def test_make_train_takes_the_config_that_fits_the_card(make, tmp_path, monkeypatch, card, config):
    show_cards(tmp_path, monkeypatch, card)
    assert f"rolltap train 'configs/{config}.toml'" in make("--dry-run", "train").stdout


async def test_vllm_is_not_installed_where_it_could_not_run(tmp_path, monkeypatch):
    show_cards(tmp_path, monkeypatch, H100)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CC", "false")
    with pytest.raises(EngineError, match="cannot compile C"):
        await vllm_install.installed_vllm(tmp_path / "log", print)
    assert not (tmp_path / "cache").exists()


async def test_an_older_driver_gets_vllms_build_for_cuda_12_and_a_failure_gives_pips_error(tmp_path, monkeypatch):
    show_cards(tmp_path, monkeypatch, A100)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr(vllm_install, "VLLM_DISK_GIB", 0)
    monkeypatch.setattr(vllm_install, "tool_faults", list)
    with pytest.raises(EngineError, match=r"No matching distribution found for vllm==0\.32\.0\+cu129"):
        await vllm_install.installed_vllm(tmp_path / "log", print)
    assert not list(tmp_path.glob("rolltap/*/complete"))
