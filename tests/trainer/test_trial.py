"""The trial step of an outside engine, with tiny random models behind vLLM's wire format."""

import functools
import re
import shlex
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from aiohttp.test_utils import TestServer
from safetensors.torch import load, load_file

import vllm_stand_in
from rolltap.core.errors import RolltapError
from rolltap.gateway.engines.embedded.engine import EmbeddedEngine
from rolltap.gateway.engines.embedded.models import load_model
from rolltap.gateway.settings import EngineSettings
from rolltap.gateway.tokens.model_files import read_model_files
from rolltap.orchestrator.background import in_background
from rolltap.orchestrator.config import load_config
from rolltap.trainer.adapter_trial import adapter_trial
from rolltap.trainer.backends.fsdp import FsdpBackend
from rolltap.trainer.backends.ranks import joined
from rolltap.trainer.backends.trl_lora import TrlBackend
from rolltap.trainer.export.merge import merge
from scripted import MODEL
from tiny_runs import lines, report, weights


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder)
    tiny_model(vocab_size=len(tokenizer), num_hidden_layers=3).save_pretrained(folder)
    return str(folder)


@contextmanager
def serving(engine, name, background):
    app, adapters = vllm_stand_in.build(engine, name, dev_mode=True)
    server = TestServer(app)
    background.wait(server.start_server())
    try:
        yield EngineSettings(kind="vllm", url=f"http://127.0.0.1:{server.port}")
        assert adapters == []
    finally:
        background.wait(server.close())
        background.wait(engine.close())


def run_trial(model, folder, dtype="float32", layers=None, factor=0, change_trainer=lambda policy: None):
    config = load_config("smoke", [f"model.name={model}", "model.device=cpu", f"model.dtype={dtype}"])
    saved = folder / "saved"
    first = TrlBackend(config, folder, None)
    first.save(saved, optimiser=False)

    def backend_at(adapter):
        backend = first if adapter == saved else TrlBackend(config, folder, adapter)
        change_trainer(backend.model)
        return backend

    engine = EmbeddedEngine(load_model(model, "cpu", dtype), 256)
    if layers:
        vllm_stand_in.spoil_adapters(engine, layers, factor)
    with (
        in_background() as background,
        serving(engine, model, background) as server,
        adapter_trial(server, config.model, saved, folder / "trial", background) as trial,
    ):
        return trial.run(backend_at)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_engine_that_applies_adapters_passes_and_nothing_is_left(model, tmp_path, dtype):
    gap, effect = re.fullmatch(r"(\S+) under .* by (\S+)", run_trial(model, tmp_path, dtype)).groups()
    assert float(effect) >= 0.5 > 5 * float(gap)
    assert not (tmp_path / "trial").exists()


@pytest.mark.parametrize(
    ("layers", "factor", "message"),
    [
        ("layers", 0, "ignored adapters"),
        ("k_proj", 0, "ignored an adapter's k_proj layers"),
        ("layers.1.", 0, "wrongly or in part"),
        ("layers", 0.5, "wrongly or in part"),  # as if it took no notice of lora_alpha
    ],
)
def test_an_engine_that_ignores_any_of_an_adapter_fails_even_in_bfloat16(model, tmp_path, layers, factor, message):
    with pytest.raises(RolltapError, match=message):
        run_trial(model, tmp_path, "bfloat16", layers, factor)


def test_layers_that_do_nothing_in_the_trainer_either_raise_no_alarm(model, tmp_path):
    def without_k_proj(policy):  # as with the layers of a vision encoder, on text
        for name, layer in policy.named_modules():
            if name.endswith("k_proj"):
                layer.scaling["default"] = 0

    assert run_trial(model, tmp_path, layers="k_proj", change_trainer=without_k_proj)


def test_an_engine_that_ignores_a_whole_checkpoint_fails(model, tmp_path):
    async def ignore(path, version):
        pass

    config = load_config("smoke", [f"model.name={model}", "model.device=cpu", "train.weights=full"])
    engine = EmbeddedEngine(load_model(model, "cpu", "float32"), 256)
    engine.load_checkpoint = ignore
    with (
        joined("cpu") as alone,
        in_background() as background,
        serving(engine, model, background) as server,
        adapter_trial(server, config.model, Path(model), tmp_path / "trial", background) as trial,
        pytest.raises(RolltapError, match="loaded a checkpoint wrongly or in part"),
    ):
        trial.run(functools.cache(lambda checkpoint: FsdpBackend(config, tmp_path, checkpoint, alone)))


def test_full_fine_tuning_reaches_vllm_and_leaves_a_model_that_transformers_loads(trained, model, tmp_path):
    with in_background() as background:
        engine = EmbeddedEngine(load_model(model, "cpu", "float32"), 2048)
        with serving(engine, model, background) as server:
            with_vllm = [f"model.name={model}", "engine.kind=vllm", f"engine.url={server.url[0]}"]
            run = trained("full", "confession.enabled=false", "tasks.heldout=1", "train.weights=full", *with_vllm)
    steps = lines(run / "metrics.jsonl")
    assert steps[0]["gradient_norm"] > 0 and steps[1]["logprob_gap"] < 1e-3

    merge(run, tmp_path / "merged")
    kept = load_file(run / f"checkpoints/step-{report(run)['kept_step']}/model.safetensors")
    assert not torch.equal(kept["lm_head.weight"], load_file(Path(model, "model.safetensors"))["lm_head.weight"])
    for folder in (run / "model", tmp_path / "merged"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(dict(loaded.state_dict()), kept, rtol=0, atol=0)
        assert loaded.config.use_cache and read_model_files(str(folder)).tokenizer == read_model_files(model).tokenizer


@pytest.mark.parametrize(
    ("flags", "fault"),
    [([], None), (["--wrong-logprobs"], "log-probabilities were"), (["--ignore", "layers"], "ignored adapters")],
)
def test_vllm_is_started_tried_and_stopped_and_the_trial_changes_no_weight(trained, tmp_path, flags, fault):
    program = tmp_path / "vllm"
    program.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, vllm_stand_in.__file__])} "$@"\n')
    program.chmod(0o755)
    short = ["confession.enabled=false", "tasks.heldout=1"]
    with_vllm = ["engine.kind=vllm", f"vllm.program={program}", f"vllm.arguments={flags}"]
    run = trained(tmp_path.name, *short, *with_vllm)

    assert report(run)["engine"] == ("embedded" if fault else "vllm")
    assert fault in report(run)["engine_fallback"] if fault else not report(run)["engine_fallback"]
    tried, untried = (load(weights(folder / "adapter")) for folder in (run, trained("never-tried", *short)))
    torch.testing.assert_close(tried, untried, rtol=0, atol=0 if fault else 1e-5)  # two engines round differently
    assert not psutil.pid_exists(int(re.search(r"pid (\d+)", (run / "vllm.log").read_text())[1]))
