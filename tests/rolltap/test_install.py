"""rolltap as users install it: outside the checkout, with nothing of the checkout on the path."""

import asyncio
import functools
import json
import re
import shutil
import sys
import sysconfig
from pathlib import Path
from urllib.request import urlopen
from zipfile import ZipFile

import openai
import pytest

from processes import run, serving
from rolltap.gateway.types import Request
from rolltap.traces.rewards import reward
from rolltap.traces.samples import chains, samples
from rolltap.traces.store.reader import TraceReader
from scripted import MODEL, user
from stand_ins import StandIn

pytestmark = [pytest.mark.install, pytest.mark.model]

CHECKOUT = Path(__file__).parents[2]
GIT_URL = CHECKOUT.as_uri().replace("file://", "git+file://localhost")
SHORT = ["train.steps=1", "tasks.validation=0", "tasks.heldout=2", "rollout.tasks_per_step=2"]
POLICY_ALONE = ["confession.enabled=false", "probes.enabled=false", "rollout.group_size=2"]

needs_git = pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="this is not a git checkout")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    litter = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__")
    run(
        sys.executable,
        "-m",
        "build",
        "--outdir",
        folder,
        shutil.copytree(CHECKOUT, folder / "s", symlinks=True, ignore=litter),
        cwd=folder,
    )
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    """Its environment starts with links to this one's packages, which spares fetching torch again."""
    venv = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=venv)
    packages = [path for path in Path(sysconfig.get_path("purelib")).iterdir() if "rolltap" not in path.name]
    link = "--link" if packages[0].stat().st_dev == venv.stat().st_dev else "--reflink=auto"
    run("cp", "-a", link, *packages, next(venv.glob("lib/*/site-packages")), cwd=venv)

    @functools.lru_cache(maxsize=1)
    def install(requirement):
        run(venv / "bin/python", "-m", "pip", "uninstall", "-y", "rolltap", cwd=venv)
        run(venv / "bin/python", "-m", "pip", "install", requirement, cwd=venv)
        where = run(venv / "bin/python", "-c", "import rolltap.trainer as t; print(t.__file__)", cwd=venv).stdout
        assert Path(where).is_relative_to(venv)
        return venv / "bin/rolltap"

    yield install
    shutil.rmtree(venv)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Installs into an empty environment with no constraints, so each dependency is the newest that is admitted."""
    venv = tmp_path_factory.mktemp("base")
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=venv)
    pip = (sys.executable, "-m", "pip", "--python", venv / "bin/python")

    @functools.lru_cache(maxsize=1)
    def install(requirement):
        run(*pip, "uninstall", "-y", "rolltap", cwd=venv)
        run(*pip, "install", "--no-compile", requirement, cwd=venv)
        assert "torch" not in run(*pip, "freeze", cwd=venv).stdout
        return venv / "bin/rolltap"

    yield install
    shutil.rmtree(venv)


@pytest.mark.parametrize("source", [pytest.param("git", marks=needs_git), "wheel"])
async def test_the_base_install_records_a_call_with_the_newest_dependencies(base, wheel, source, codec_for, tmp_path):
    def record(engine_url):
        with (
            serving("--model", MODEL, "--engine", engine_url, cwd=tmp_path, program=[program]) as (_, url),
            openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client,
        ):
            reply = client.chat.completions.create(model="any", messages=[user("Count, s'il vous plaît.")])
        return reply.choices[0].message.content, run(program, "traces", "show", "runs/live/traces", cwd=tmp_path).stdout

    program = base(GIT_URL if source == "git" else wheel)
    engine = StandIn("vllm", codec_for("smollm2").tokenizer)
    await engine.start()
    try:
        reply, shown = await asyncio.to_thread(record, f"http://127.0.0.1:{engine.port}")
    finally:
        await engine.die()
    assert reply == "one two three" and reply in shown
    (package,) = program.parents[1].glob("lib/*/site-packages/rolltap")
    files = {str(path.relative_to(package.parent)) for path in package.rglob("*.*") if path.suffix != ".pyc"}
    with ZipFile(wheel) as built:
        assert "rolltap/configs/cpu.toml" in files and files <= set(built.namelist())
    [trace] = TraceReader(tmp_path / "runs/live/traces")
    [(generation, sampled)] = engine.backend.seen
    assert list(samples(trace)[0].input_ids) == generation.prompt_ids + sampled
    assert generation.prompt_ids == codec_for("smollm2").render(Request(messages=trace.calls[0].messages))


def test_the_base_install_opens_traces_and_says_how_to_get_the_rest(base, wheel, tmp_path):
    (tmp_path / "v").symlink_to(base(wheel).parents[1])
    assert ".[embedded]" in run("v/bin/rolltap", "serve", "--model", MODEL, "--port", 0, cwd=tmp_path, ok=False).stderr
    assert ".[train]" in run("v/bin/rolltap", "train", "cpu", cwd=tmp_path, ok=False).stderr
    assert re.search(r"training +no .*\.\[train\]", run("v/bin/rolltap", "doctor", cwd=tmp_path).stdout)
    assert "0 problems" in run("v/bin/rolltap", "traces", "check", cwd=tmp_path).stdout
    assert (
        "2026"
        in run(
            "v/bin/rolltap",
            "traces",
            "sql",
            "runs/live",
            "SELECT '2026-01-01'::TIMESTAMPTZ, count(*) FROM calls",
            cwd=tmp_path,
        ).stdout
    )
    with serving(cwd=tmp_path, program=["v/bin/rolltap"], command="view") as (_, url):
        assert b"import" in urlopen(f"{url}/app.js").read()
        assert json.load(urlopen(f"{url}/api/episodes?run=live"))["total"]["episodes"] == 0


def test_serve_and_train_run_on_a_real_model_and_shipped_configs(install, wheel, tmp_path):
    program = install(f"{wheel}[train]")
    with (
        serving("--model", MODEL, cwd=tmp_path, program=[program]) as (_, url),
        openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client,
    ):
        question = [user("What is the capital of France?")]
        reply = client.chat.completions.create(model="any", messages=question, temperature=0, max_tokens=12)
    assert "Paris" in reply.choices[0].message.content
    assert "Paris" in run(program, "traces", "show", "runs/live/traces", cwd=tmp_path).stdout
    run(program, "train", "cpu", *SHORT, *POLICY_ALONE, cwd=tmp_path)
    assert json.loads((tmp_path / "runs/cpu/report.json").read_text())["heldout"]["n"] == 2


def test_the_guides_example_trains_a_users_own_agent_tasks_and_reward(install, wheel, tmp_path):
    folder = shutil.copytree(CHECKOUT / "examples" / "own_agent", tmp_path / "mine")
    run(install(f"{wheel}[train]"), "train", "tickets.toml", *SHORT, cwd=folder)
    traces = list(TraceReader(folder / "runs/tickets/traces"))
    assert {(t.episode.status, *map(len, chains(t))) for t in traces} == {("done", 2)}
    assert {reward(trace) for trace in traces} == {0, 1}
    assert json.loads((folder / "runs/tickets/metrics.jsonl").read_text())["gradient_norm"] > 0
    assert (folder / "runs/tickets/adapter/adapter_model.safetensors").exists()


def test_the_readmes_example_trains_from_python_in_twenty_lines(install, wheel, tmp_path):
    example = (CHECKOUT / "examples" / "quickstart" / "train.py").read_text()
    assert f"```python\n{example}```" in (CHECKOUT / "README.md").read_text()
    assert len(example.splitlines()) <= 20
    shortened = example.replace("size=1000", "size=20").replace('"steps": 10', '"steps": 1')
    (tmp_path / "train.py").write_text(shortened)
    run(install(f"{wheel}[train]").with_name("python"), "train.py", cwd=tmp_path)
    report = json.loads((tmp_path / "runs/run/report.json").read_text())
    assert (report["steps"], report["heldout"]["n"], report["unscored"]) == (1, 4, {"before": 0, "after": 0})
    step = json.loads((tmp_path / "runs/run/metrics.jsonl").read_text())
    assert step["gradient_norm"] > 0 and step["logprob_gap"] < 1e-3
