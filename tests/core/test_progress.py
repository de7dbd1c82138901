"""Progress on a terminal and in a log."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest

from rolltap.core.progress import progress
from rolltap.orchestrator.background import in_background


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("rolltap.core.progress.time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def logged(clock, capsys):
    def logged(total, seconds_each, done=0, status="reward 0.50"):
        with progress("step", total, done) as tracker:
            for _ in range(done, total):
                clock.now += seconds_each
                tracker.advance(status)
        return capsys.readouterr().out.splitlines()

    return logged


def test_a_log_gets_a_line_for_each_tenth_with_the_time_left(logged, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # as notebooks and CI services set it
    lines = logged(80, seconds_each=60)
    assert lines[:2] == ["step 1/80  1 h 19 min left  reward 0.50", "step 9/80  1 h 11 min left  reward 0.50"]
    assert lines[-2:] == ["step 73/80  7 min left  reward 0.50", "step 80/80  reward 0.50"]
    assert len(lines) == 11


def test_quick_work_prints_only_its_first_and_last_numbers(logged):
    assert len(logged(80, seconds_each=0.1)) == 2
    assert logged(80, seconds_each=0.1, status="") == []


def test_slow_work_is_never_silent_for_long(logged):
    assert len(logged(80, seconds_each=900)) == 80


def test_the_time_left_of_a_resumed_run_goes_by_its_own_steps(logged):
    assert logged(80, seconds_each=10, done=75)[0] == "step 76/80  40 s left  reward 0.50"


def test_a_steps_episodes_add_no_lines_to_a_log(clock, capsys):
    async def episodes():
        with progress("episodes", 2) as tracker:
            clock.now += 45
            tracker.advance()

    with in_background() as background:
        with progress("step", 1):
            background.wait(episodes())
        assert capsys.readouterr().out == ""
        background.wait(episodes())
    assert capsys.readouterr().out == "episodes 1/2  45 s left\n"


ON_A_TERMINAL = """
import sys
from rolltap.core.progress import progress

with progress("training step", 80) as steps:
    for step in range(1, 81):
        with progress("[train] episodes", 6) as episodes:
            episodes.advance()
        steps.advance(f"reward 0.{step:02}  entropy 0.80  gap 1.0e-06  tied 12/16")
        if step == 40:
            print("validation: " + "x" * 200)
            print("a warning", file=sys.stderr)
print("the summary")
"""


def test_a_terminal_gets_bars_with_the_latest_numbers_and_no_line_for_each_step():
    ours, theirs = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "80", "NO_COLOR": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", ON_A_TERMINAL]
    written = b""
    with subprocess.Popen(command, stdout=theirs, stderr=subprocess.PIPE, env=environment) as process:
        os.close(theirs)
        with suppress(OSError):  # how a terminal says that it has closed
            while chunk := os.read(ours, 65536):
                written += chunk
        os.close(ours)
        assert process.stderr.read() == b"a warning\n"
    shown = written.decode()
    assert re.search(r"training step .* 40/80 +\d+ s left +reward 0\.40", shown)
    assert "[train] episodes" in shown and "12/16" in shown and "x" * 200 in shown

    screen = []
    for part in re.split(r"(\r\n|\x1b\[1A)", shown):  # a line ends, or the cursor goes back up to erase one
        if part == "\x1b[1A":
            del screen[-2:]
        elif part != "\r\n":
            screen.append(re.sub(r".*\x1b\[2K|\x1b\[[\d;?]*[a-z]|\r", "", part))
    assert [line[:11] for line in screen if line] == ["validation:", "the summary"]
