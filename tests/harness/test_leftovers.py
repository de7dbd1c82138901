"""A run that is hung up on or killed leaves no temporary folder, once the next command has started."""

import json
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

import actors
from processes import ROLLTAP
from rolltap.sandbox.base import SandboxSettings
from rolltap.sandbox.choose import choose_sandbox
from rolltap.sandbox.paths import scratch_folder

ROLLOUT = ["rollout", "smoke", actors.kind("stalling"), "tasks.source=tasks.jsonl", "tasks.reward=mine.py:reward"]
ROLLOUT += ["rollout.group_size=1"]


@pytest.fixture
def scratch(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


@pytest.fixture
def interrupt(tmp_path, scratch):
    def interrupt(number, *settings):
        (tmp_path / "tasks.jsonl").write_text(json.dumps({"instruction": "Count.", "split": "train"}))
        (tmp_path / "mine.py").write_text("def reward(attempt):\n    return 1")
        with subprocess.Popen(["env", "--default-signal=HUP", *ROLLTAP, *ROLLOUT, *settings], cwd=tmp_path) as process:
            while not (tmp_path / "stalled").exists():
                assert process.poll() is None
                time.sleep(0.05)
            process.send_signal(number)
        (tmp_path / "go-on").touch()

    return interrupt


def test_a_hang_up_cleans_up(interrupt, scratch):
    interrupt(signal.SIGHUP)
    assert list(scratch.iterdir()) == []


async def test_the_next_command_removes_what_a_kill_left_and_nothing_else(interrupt, scratch):
    interrupt(signal.SIGKILL)
    assert len(list(scratch.iterdir())) >= 2
    (users := scratch / "rolltap-notes").mkdir()
    with scratch_folder() as live:
        await choose_sandbox(SandboxSettings(kind="unconfined"), lambda _: None)
        assert set(scratch.iterdir()) == {users, live}


async def test_a_workspace_stays_for_as_long_as_its_episode_can_be_resumed(interrupt, scratch, cli):
    interrupt(signal.SIGKILL, "agent.state_files=true")
    await choose_sandbox(SandboxSettings(kind="unconfined"), lambda _: None)
    assert [path.read_text().split() for path in scratch.glob("*/count")] == [["1", "2"]]
    cli(*ROLLOUT, "agent.state_files=true", "seed=1")  # another run, which takes its place
    assert list(scratch.iterdir()) == []
