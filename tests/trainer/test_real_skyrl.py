"""Trainings on a real SkyRL server. ROLLTAP_TEST_SKYRL names its environment, as skyrl_server.py describes."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
import transformers

import rolltap
from rolltap.core.errors import RolltapError
from rolltap.orchestrator.config import load_config
from rolltap.traces.rewards import reward
from rolltap.traces.samples import task_calls
from rolltap.traces.store.reader import TraceReader
from rolltap.trainer.algorithms import choose_algorithm
from rolltap.trainer.backends.trl_lora import TrlBackend
from skyrl_server import skyrl_server
from tiny_runs import lines

ENVIRONMENT = os.environ.get("ROLLTAP_TEST_SKYRL", "")
pytestmark = [pytest.mark.outside, pytest.mark.skipif(not ENVIRONMENT, reason="ROLLTAP_TEST_SKYRL is not set")]

KEY = "tml-not-a-real-key"
TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>{% endif %}"
# Validation prefers step 1, so the run must roll back. Every evaluation has one prompt, so its weights can be told.
AGENT = """
import json, os, signal, time, urllib.request
from pathlib import Path

def rollout(task, episode):
    state = Path(os.environ["RUN"], "state.json")
    step = json.loads(state.read_text())["step"] if state.exists() else 0
    if task["split"] == "train" and os.environ.get("KILL_AT") == str(step):
        os.kill(os.getpid(), signal.SIGKILL)
    if task["split"] == "train" and os.environ.get("PAUSE_AT") == str(step):
        Path("paused").touch()
        while not Path("go").exists():
            time.sleep(0.1)
    prompt = task["instruction"] if task["split"] == "train" else "hello"
    body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": prompt}]}).encode()
    headers = {"Authorization": f"Bearer {episode.api_key}", "Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(f"{episode.base_url}/chat/completions", body, headers)) as reply:
        text = json.load(reply)["choices"][0]["message"]["content"] or ""
    return sum(map(ord, text)) % 10 / 10 if task["split"] == "train" else float(step == 1)
"""
CONFIG = """
model.name = "model"
agent.function = "agent.py:rollout"
tasks.source = "tasks.jsonl"
sandbox.kind = "unconfined"
engine = {{kind = "tinker", url = "{url}"}}
rollout = {{tasks_per_step = 2, group_size = 4, max_tokens = 6}}
train = {{backend = "tinker", steps = 3, learning_rate = 1e-2, validate_every = 1, kl = 0.2}}
guards.collapse = false
"""


def save_model(tiny_model, folder):
    """Its ids are few, so that replies stop at different lengths."""
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    words = [*special.values(), *"abcdehlo"]
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({word: at for at, word in enumerate(words)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, chat_template=TEMPLATE, **special)
    tokenizer.save_pretrained(folder)
    tiny_model(vocab_size=len(words), num_hidden_layers=1, initializer_range=0.15).save_pretrained(folder)


@pytest.fixture(scope="module")
def project(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("skyrl")
    save_model(tiny_model, folder / "model")
    (folder / "agent.py").write_text(AGENT)
    splits = {"abc": "train", "ed": "train", "a": "validation", "b": "heldout"}
    rows = [json.dumps({"instruction": instruction, "split": split}) for instruction, split in splits.items()]
    (folder / "tasks.jsonl").write_text("\n".join(rows))
    with skyrl_server(Path(ENVIRONMENT), folder / "model", folder / "server") as url:
        (folder / "run.toml").write_text(CONFIG.format(url=url))
        yield folder


@pytest.fixture(scope="module")
def unbroken(project):
    return trained(project, "unbroken")


def command(project, verb, name, *overrides, **variables):
    argv = [sys.executable, "-c", "from rolltap.cli import main; main()", verb, "run.toml", f"name={name}", *overrides]
    variables |= {"RUN": f"runs/{name}", "TINKER_API_KEY": KEY}
    return subprocess.run(argv, cwd=project, env=os.environ | variables, capture_output=True, text=True, timeout=600)


def trained(project, name, *overrides):
    done = command(project, "train", name, *overrides)
    assert done.returncode == 0, done.stdout + done.stderr
    folder = project / "runs" / name
    report = json.loads((folder / "report.json").read_text())
    return SimpleNamespace(folder=folder, report=report, steps=lines(folder / "metrics.jsonl"))


def episodes(run, ids):
    return TraceReader(run / "traces").read(ids)


def heldout_logprobs(run):
    [trace] = episodes(run, json.loads((run / "state.json").read_text())["after_episodes"])
    return task_calls(trace)[0].logprobs


def test_the_kept_adapter_downloads_and_on_trl_gives_the_servers_next_gradient(project, unbroken, tmp_path):
    assert (unbroken.report["steps"], unbroken.report["kept_step"]) == (3, 1)
    assert max(step["logprob_gap"] for step in unbroken.steps) < 1e-4
    subprocess.run(shlex.split(unbroken.report["weights"]["download"]), cwd=tmp_path, check=True)
    shutil.unpack_archive(tmp_path / "adapter.tar.gz", tmp_path, filter="data")
    settings = json.loads((tmp_path / "adapter_config.json").read_text())
    settings = {key: settings[key] for key in ("peft_type", "r", "lora_alpha")}
    settings |= {"target_modules": "all-linear", "task_type": "CAUSAL_LM"}  # the JAX backend names no modules
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))

    config = load_config(str(project / "run.toml"))
    algorithm = choose_algorithm(config)
    batch = algorithm.batch(episodes(unbroken.folder, lines(unbroken.folder / "trained.jsonl")[1]["episodes"]))
    assert len({len(row.sample.input_ids) for row in batch.trained}) > 1  # else a mean by sequence would not show
    expected = TrlBackend(config, tmp_path, tmp_path).rehearse(batch, algorithm.loss)
    second = unbroken.steps[1]
    assert expected.logprob_gap < 1e-4 and expected.kl > 1e-3
    assert (second["gradient_norm"], second["kl"]) == pytest.approx((expected.gradient_norm, expected.kl), rel=1e-3)


def test_the_result_is_sampled_after_its_run_has_ended(project, unbroken):
    done = command(project, "eval", "kept", f"model.adapter={unbroken.folder / 'adapter'}")
    assert done.returncode == 0, done.stdout + done.stderr
    [trace] = TraceReader(project / "runs" / "kept-eval" / "traces")
    assert task_calls(trace)[0].logprobs == pytest.approx(heldout_logprobs(unbroken.folder), abs=1e-5)


def test_no_file_holds_the_key_or_any_weights(unbroken):
    files = [file for file in unbroken.folder.rglob("*") if file.is_file()]
    assert files and not [file for file in files if KEY.encode() in file.read_bytes() or file.suffix == ".safetensors"]


def test_a_killed_run_resumes_and_repeats_an_unbroken_one(project, unbroken):
    assert command(project, "train", "killed", KILL_AT="1").returncode == -signal.SIGKILL
    resumed = trained(project, "killed")
    assert resumed.report["starts"] == 2
    for key in ("reward", "gradient_norm", "kl"):
        expected = [step[key] for step in unbroken.steps]
        assert [step[key] for step in resumed.steps] == pytest.approx(expected, rel=1e-3, abs=1e-6)
    assert heldout_logprobs(resumed.folder) == pytest.approx(heldout_logprobs(unbroken.folder), abs=1e-4)


def test_a_server_that_dies_leaves_episodes_unscored_and_the_run_resumes_on_a_new_one(project):
    server = Path(ENVIRONMENT), project / "model", project / "mortal"
    with ThreadPoolExecutor(1) as thread:
        with skyrl_server(*server) as url:
            training = thread.submit(command, project, "train", "outage", f"engine.url={url}", PAUSE_AT="1")
            while not ((project / "paused").exists() or training.done()):
                time.sleep(0.1)
        (project / "go").touch()
        failed = training.result()
    assert failed.returncode == 1
    assert f"SkyRL at {url} failed to sample: it has stopped answering" in failed.stderr.splitlines()[-1]
    traces = TraceReader(project / "runs" / "outage" / "traces")
    lost = [trace for trace in traces if json.loads(trace.episode.metadata)["step"] == 2]
    assert [reward(trace) for trace in lost] == [None] * 8

    with skyrl_server(*server) as url:
        resumed = trained(project, "outage", f"engine.url={url}")
    assert [step["unscored"] for step in resumed.steps] == [0, 0, 0]


def test_rl_samples_from_the_weights_of_the_sft_warm_up(project, unbroken):
    sft = [f"sft.traces={unbroken.folder / 'traces'}", "sft.steps=2", "sft.learning_rate=1e-2", "sft.min_reward=0.1"]
    [first] = trained(project, "warm", *sft, "train.steps=1").steps
    assert first["logprob_gap"] < 1e-4
    assert first["kl"] > 1e-3 > unbroken.steps[0]["kl"]


def test_a_model_that_the_server_lacks_is_refused(project, tiny_model, tmp_path):
    save_model(tiny_model, tmp_path / "other")
    config = load_config(str(project / "run.toml")).model_dump(exclude_defaults=True)
    with pytest.raises(RolltapError, match=r"model\.name: SkyRL at .* has no"):
        rolltap.train(config | {"runs": tmp_path, "model": {"name": str(tmp_path / "other")}})
