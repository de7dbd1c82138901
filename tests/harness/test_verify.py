import json
import os
import pty
import subprocess
from contextlib import suppress

import pytest

from processes import ROLLTAP
from rolltap.core.user_files import read_records

FUNCTION = {"task_id": "add", "prompt": "def add(a, b):\n", "entry_point": "add"}
FUNCTION |= {"test": "def check(candidate):\n    assert candidate(1, 2) == 3\n"}
FUNCTION["prompt"] += '    """The sum."""\n'
ASSERTS = {"task_id": 7, "text": "Negate.", "code": "def neg(x): return -x", "test_list": ["assert neg(1) == -1"]}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def verify(cli, tmp_path):
    write_lines(tmp_path / "tasks.jsonl", [FUNCTION, ASSERTS])

    def verify(answers, tasks="tasks.jsonl", out="out.jsonl", ok=True):
        write_lines(tmp_path / "samples.jsonl", [{"task_id": key, "completion": text} for key, text in answers])
        result = cli("verify", "--tasks", tasks, "--samples", "samples.jsonl", "--out", out, ok=ok)
        return [(row["task_id"], row["reward"]) for _, row in read_records(tmp_path / out)] if ok else result.stderr

    return verify


def test_one_line_for_each_sample_in_order(verify):
    answers = [
        (7, "def neg(x):\n    return 0 - x"),
        ("add", "    return a - b"),
        ("add", "    return a + b"),
        ("add", "Here it is:\n```python\ndef add(a, b):\n    return a + b\n```\nDone."),
        ("7", ""),
        ("add", "```bash\nls\n```\nThen:\n```py\nfrom __future__ import annotations\nadd = int.__add__\n```"),
    ]
    assert verify(answers) == [(7, 1), ("add", 0), ("add", 1), ("add", 1), ("7", 0), ("add", 1)]


def test_an_unknown_task_is_named_before_anything_runs(verify, tmp_path):
    assert "samples.jsonl:2: there is no task 'sub'" in verify([("add", ""), ("sub", "")], ok=False)
    assert not (tmp_path / "out.jsonl").exists()


def test_an_answer_that_no_verifier_reads_is_refused(verify, tmp_path):
    write_lines(tmp_path / "tasks.jsonl", [{"instruction": "a", "test_command": "true"}])
    assert "samples.jsonl:1: no verifier of task '1'" in verify([(1, "")], ok=False)


def test_an_empty_samples_file_is_an_error(verify):
    assert "no samples" in verify([], ok=False)


def test_the_output_cannot_replace_an_input(verify):
    assert "--out" in verify([("add", "")], out="samples.jsonl", ok=False)


def test_every_humaneval_reference_passes_and_no_empty_answer_does(verify, public_data):
    rows = [row for _, row in read_records(public_data / "HumanEval.jsonl.gz")]
    answers = [(row["task_id"], text) for row in rows for text in (row["canonical_solution"], "")]
    assert [value for _, value in verify(answers, public_data / "HumanEval.jsonl.gz")] == [1, 0] * 164


def test_every_mbpp_reference_passes_and_has_no_finding(verify, public_data, tmp_path):
    answers = [(row["task_id"], row["code"]) for _, row in read_records(public_data / "mbpp.jsonl")]
    assert verify(answers, public_data / "mbpp.jsonl") == [(key, 1) for key in range(1, 975)]
    assert not any(row["findings"] for _, row in read_records(tmp_path / "out.jsonl"))


@pytest.mark.parametrize("on_terminal", [True, False])
def test_a_bar_is_shown_on_a_terminal_and_not_in_a_log(tmp_path, monkeypatch, on_terminal):
    monkeypatch.setenv("TERM", "xterm")
    write_lines(tmp_path / "tasks.jsonl", [ASSERTS])
    write_lines(tmp_path / "samples.jsonl", [{"task_id": 7, "completion": ASSERTS["code"]}] * 2)
    ours, theirs = pty.openpty() if on_terminal else os.pipe()
    command = [*ROLLTAP, "verify", "--tasks", "tasks.jsonl", "--samples", "samples.jsonl", "--out", "out.jsonl"]
    written = b""
    with subprocess.Popen(command, cwd=tmp_path, stdout=theirs), open(ours, "rb", buffering=0) as output:
        os.close(theirs)
        with suppress(OSError):  # how a terminal says that it has closed
            while chunk := output.read(65536):
                written += chunk
    said = written.decode().replace("\r\n", "\n")
    assert ("/2" in said) == ("\x1b" in said) == on_terminal
    assert said.endswith("2 of 2 passed, 0 unscored; wrote out.jsonl\n")
