"""Each page's examples run from top to bottom in an empty folder, on a tiny random model and with short trainings."""

import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from manual import PAGES, blocks, shell_lines
from processes import run
from scripted import MODEL

pytestmark = pytest.mark.xdist_group("docs")  # the examples use fixed ports

DEFAULT_PORTS = {"serve": 8000, "service": 8100}
SHORT = {
    "train": {"steps": 1},
    "rollout": {"tasks_per_step": 2, "group_size": 2, "max_tokens": 8},
    "confession": {"enabled": False},
    "probes": {"enabled": False, "requests": 1},
}
OVERRIDES = " ".join(
    f"{name}.{key}={str(value).lower()}" for name, keys in SHORT.items() for key, value in keys.items()
)
SHELL_PRELUDE = f"""
set -euo pipefail
rolltap() {{
    case $1 in
        train | eval | rollout) command rolltap "$@" {OVERRIDES} ;;
        *) command rolltap "$@" ;;
    esac
}}
"""
PYTHON_PRELUDE = f"""
import runpy, rolltap

def shortened(name):
    def call(config, **arguments):
        from rolltap.trainer import api
        short = {{section: config.get(section, {{}}) | keys for section, keys in {SHORT!r}.items()}}
        return getattr(api, name)(config | short, **arguments)
    return call

rolltap.train, rolltap.evaluate = shortened("train"), shortened("evaluate")
runpy.run_path("example.py", run_name="__main__")
"""


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("tiny")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder)
    tiny_model(vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=1024).save_pretrained(folder)
    return folder


def start_server(line, folder, stack):
    words = shlex.split(line.removesuffix("&"))
    with socket.socket() as probe:
        if words[1] in DEFAULT_PORTS and probe.connect_ex(("127.0.0.1", DEFAULT_PORTS[words[1]])) == 0:
            pytest.skip(f"another program has the port of `{line}`")
    process = stack.enter_context(subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE, text=True))
    stack.callback(process.terminate)
    assert any("http://" in said for said in process.stdout), f"{line} did not start"


def run_shell(text, folder, stack):
    script = []
    for line in [*shell_lines(text), None]:
        if line and not re.match(r"rolltap (serve|view|service)\b", line):
            script.append(line)
            continue
        run("bash", "-c", "\n".join([SHELL_PRELUDE, *script]), cwd=folder)
        script.clear()
        if line:
            start_server(line, folder, stack)


@pytest.mark.parametrize("page", [p for p in PAGES if any(block.runs for block in blocks(p))], ids=lambda p: p.name)
def test_a_pages_examples_run(page, model, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    (tmp_path / MODEL).parent.mkdir()
    (tmp_path / MODEL).symlink_to(model)  # a folder of that name comes before the model hub
    with ExitStack() as stack:
        for block in blocks(page):
            if block.file:
                (tmp_path / block.file).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / block.file).write_text(block.text)
            elif block.runs and block.language == "sh":
                run_shell(block.text, tmp_path, stack)
            elif block.runs:
                (tmp_path / "example.py").write_text(block.text)
                run(sys.executable, "-c", PYTHON_PRELUDE, cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_that_is_not_run_compiles(page):
    for block in blocks(page):
        if block.language == "python":
            compile(block.text, page.name, "exec")
