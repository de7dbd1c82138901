"""Two real processes, with the environment that torchrun gives them, against one that shards nothing."""

import os
import socket
import subprocess
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import two_ranks
from architectures import PACKED, UNPACKED
from hybrids import tiny_of_type
from rolltap.core.errors import RolltapError
from rolltap.gateway.engines.embedded.models import load_text_model
from rolltap.orchestrator.config import load_config
from rolltap.trainer.backends.fsdp import FsdpBackend
from rolltap.trainer.backends.ranks import joined
from rolltap.trainer.backends.trl_lora import TrlBackend
from rolltap.trainer.backends.trl_trainer import EpisodeTrainer
from trees import save_with_tokenizer, with_lora
from two_ranks import CASES, batches, config_of, train

pytestmark = pytest.mark.xdist_group("fsdp")  # so that the two processes start once


class UnshardedFull(TrlBackend):
    def __init__(self, config, folder, checkpoint):
        self.model = load_text_model(config.model.name, torch.float32)
        self._trainer = EpisodeTrainer(config, self.model, folder)


@pytest.fixture(scope="module")
def home(tiny_model, tmp_path_factory):
    home = tmp_path_factory.mktemp("ranks")
    save_with_tokenizer(tiny_model(tie_word_embeddings=True), home / "llama")
    for model_type in ("qwen3_5_text", "lfm2"):
        save_with_tokenizer(tiny_of_type(tiny_model, model_type, **(PACKED | UNPACKED)[model_type]), home / model_type)
    with_lora(tiny_model()).save_pretrained(home / "start")
    for case in CASES:
        train(UnshardedFull if case == "full" else TrlBackend, case, home, "one")

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    command = [sys.executable, two_ranks.__file__, home]
    environments = [os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"} for rank in "01"]
    first, second = (subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) for env in environments)
    try:
        errors = first.communicate(timeout=300)[1]
        assert errors.endswith("rank 0 ends in an error\n"), errors
        errors = second.communicate(timeout=60)[1]
        assert second.returncode == 0, errors
    finally:
        first.kill()
        second.kill()
    return home


def assert_same_checkpoint(ours, theirs):
    """Adam's first moment is a running mean of the gradient. It also turns a gradient's rounding into a step."""
    moments, expected = (load_file(folder / "optimiser/optimiser.safetensors") for folder in (ours, theirs))
    assert max(value.abs().max() for name, value in expected.items() if name.endswith("exp_avg")) > 1e-3
    torch.testing.assert_close(moments, expected, atol=2e-6, rtol=1e-3)
    [file] = theirs.glob("*.safetensors")
    torch.testing.assert_close(load_file(ours / file.name), load_file(file), atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_train_as_one_process_does(home, case):
    two, one = home / "two" / case, home / "one" / case
    torch.testing.assert_close(torch.load(two / "update.pt"), torch.load(one / "update.pt"), atol=1e-5, rtol=1e-4)
    for step in ("step-1", "step-3"):
        assert_same_checkpoint(two / step, one / step)


@pytest.mark.parametrize("case", ["adapter", "full"])
def test_one_process_and_two_ranks_resume_from_each_others_checkpoints(home, case):
    with joined("cpu") as alone:
        open_backend = partial(FsdpBackend, ranks=alone) if case == "full" else TrlBackend
        train(open_backend, case, home, "one after two", resume="two")
    for name in ("one after two", "two after one"):
        assert_same_checkpoint(home / name / case / "step-3", home / "one" / case / "step-3")


def test_full_fine_tuning_in_bfloat16_keeps_updates_that_bfloat16_would_round_away(home, tmp_path):
    config = config_of("full", home, "model.dtype=bfloat16", "train.learning_rate=1e-6")
    dtypes = set()
    with joined("cpu") as alone:
        backend = FsdpBackend(config, tmp_path, None, alone)
        output = backend.model.get_output_embeddings()
        output.register_forward_hook(lambda layer, _, logits: dtypes.add((layer.weight.dtype, logits.dtype)))
        backend.step(batches()[0], two_ranks.KL)
        backend.save(tmp_path, optimiser=True)
    assert dtypes == {(torch.bfloat16, torch.float32)}

    after, before = (load_file(folder / "model.safetensors") for folder in (tmp_path, home / "llama"))
    assert all((after[name] != before[name]).float().mean() > 0.9 for name in before)
    files = (folder / "optimiser/optimiser.safetensors" for folder in (tmp_path, home / "one/full/step-1"))
    ours, exact = map(load_file, files)
    for name in (f"{weight}/exp_avg" for weight in before):
        assert torch.cosine_similarity(ours[name].flatten(), exact[name].flatten(), dim=0) > 0.9


@pytest.mark.parametrize(
    ("ranks", "overrides", "message"),
    [
        (2, ["confession.enabled=true", "confession.weights=shared"], "shared cannot go with a launch"),
        (2, ["train.backend=package:Backend"], "several ranks needs trl"),
        (1, ["train.weights=full", "confession.enabled=true", "confession.weights=head"], "Use frozen"),
        (1, ["train.weights=full", "engine.kind=sglang"], "sglang takes no checkpoint"),
        (1, ["train.weights=full", "engine.kind=vllm", "routes.user.temperature=1"], "routes.user: it needs the un"),
        (1, ["train.weights=full", "model.adapter={adapter}"], "rolltap merge"),
        (1, ["train.weights=full", "engine.kind=vllm", "cluster.gateway_workers=2"], "cluster.gateway_workers: "),
    ],
)
def test_what_cannot_be_sharded_or_trained_whole_is_refused_by_name(tmp_path, ranks, overrides, message):
    (tmp_path / "adapter_config.json").write_text("{}")
    config = load_config("smoke", [each.format(adapter=tmp_path) for each in overrides])
    with pytest.raises(RolltapError, match=message):
        config.require_trainable(ranks)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [("ACCELERATE_USE_DEEPSPEED", "true", "set to use DEEPSPEED"), ("LOCAL_RANK", "2", "local rank 2 has no GPU")],
)
def test_a_launch_that_cannot_work_is_refused_by_name(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(RolltapError, match=message), joined("auto"):
        pass
