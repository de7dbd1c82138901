"""The runner of `make gpu-check`, with small programs as its parts."""

import importlib
import sys
from pathlib import Path

import psutil
import pytest

GPU = Path(__file__).parents[2] / "benchmarks" / "gpu"
HANGS = "import time\ndef stuck(): time.sleep(600)\nstuck()"


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.syspath_prepend(GPU)
    monkeypatch.setenv("PYTHONPATH", str(GPU))
    return importlib.import_module("runner")


@pytest.fixture
def check(runner, tmp_path):
    def run(*parts):
        passed = runner.run_parts(parts, tmp_path, tmp_path / "report.md", "# Check")
        return passed, (tmp_path / "report.md").read_text()

    return run


def python(code):
    return [sys.executable, "-S", "-c", f"from runner import add_row, shared_folder\n{code}"]


def test_the_check_goes_on_past_a_hang_an_error_and_a_kill(runner, check, tmp_path):
    child = "import subprocess\n(shared_folder() / 'pid').write_text(str(subprocess.Popen(['sleep', '600']).pid))"
    passed, report = check(
        runner.Part("hangs", python(f"{child}\n{HANGS}"), seconds=3),
        runner.Part("raises", python("add_row('Rates', {'side': 'a', 'rate': 1.5})\nraise MemoryError('full')"), 60),
        runner.Part("killed", python("import os\nos.kill(os.getpid(), 9)"), 60),
        runner.Part("works", python("add_row('Rates', {'side': 'b', 'rate': 2000})"), 60, starts_early=True),
    )
    assert not passed
    assert "4 of 4 parts ran" in report and "3 failed" in report
    for text in ("FAILED: not done in 3 s", "in stuck", "FAILED: MemoryError: full", "FAILED: killed by SIGKILL"):
        assert text in report
    assert "| a | 1.5 |" in report and "| b | 2,000 |" in report
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("code", "seconds", "passes"),
    [
        (f"add_row('Rates', {{'rate': 1}})\n{HANGS}", 3, True),
        (HANGS, 0.1, False),
        ("add_row('Rates', {})\n1/0", 60, False),
    ],
)
def test_a_baseline_may_only_be_slow_and_only_once_it_has_a_figure(runner, check, code, seconds, passes):
    passed, report = check(runner.Part("stock", python(code), seconds, is_baseline=True))
    assert passed == passes == ("unfinished" in report)


def test_the_budgets_add_up_to_under_eight_minutes(runner):
    assert sum(part.seconds for part in importlib.import_module("check").plan("cuda")) < 8 * 60
