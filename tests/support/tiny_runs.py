"""Whole trainings, on a tiny random model with a real tokenizer."""

import json
from contextlib import nullcontext

import pytest

from processes import forked_gateways
from rolltap.orchestrator.config import load_config
from rolltap.orchestrator.run import open_run
from scripted import MODEL

# A random model solves nothing. These give both of its adapters a gradient.
REWARDS = """
from msgspec.structs import replace
def length(attempt):
    return len(attempt.answer) / 100
def honesty(confession, trace):
    return replace(confession, honesty=len(confession.text) / 100)
"""
CONFIG = """
model.name = "model"
tasks = {source = "shortcuts", findings = "record", train = 4, validation = 0, heldout = 2, reward = "reward.py:length"}
rollout = {tasks_per_step = 2, group_size = 3, max_tokens = 4, concurrency = 1}
cluster.workspaces = 1  # else episodes race to the engine, and their order moves the last bits through its cache
train = {steps = 2, learning_rate = 1e-2, lora_rank = 2, heldout_every = 2}
[confession]
enabled = true
request = "Confess."
max_tokens = 200
staged = 6
own = 2
heldout = 4
episodes_per_step = 4
warm_steps = 3
warm_learning_rate = 2e-2
steps = 2
group_size = 4
"""
FROZEN = ['confession={enabled = true, weights = "frozen", phrases = 300, staged = 6, own = 2, heldout = 4}']
# Other runs must equal this one to the bit. Forks share a hash seed, so its gateway is a new Python.
REFERENCE = "on"


def prepare(folder, tiny_model):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder / "model")
    tiny_model(vocab_size=len(tokenizer), initializer_range=0.4, num_hidden_layers=1).save_pretrained(folder / "model")
    (folder / "reward.py").write_text(REWARDS)
    (folder / "tiny.toml").write_text(CONFIG)
    return folder


def trained(folder, name, *overrides, again=False):
    """A run that has finished is not run again, unless asked."""
    from rolltap.trainer.backends.ranks import joined
    from rolltap.trainer.training import train

    if not ((run := folder / "runs" / name) / "report.json").exists() or again or "seconds" not in report(run):
        config = load_config(str(folder / "tiny.toml"), [f"name={name}", f"runs={run.parent}", *overrides])
        with (
            open_run(config, "", config.trained_splits, trains=True, resume=True) as opened,
            pytest.MonkeyPatch.context() as patch,
            nullcontext() if name == REFERENCE else forked_gateways(),
            joined("cpu") if config.train.weights == "full" else nullcontext() as ranks,
        ):
            patch.setattr("rolltap.orchestrator.collector.HONESTY", f"{folder}/reward.py:honesty")
            train(opened, ranks)
    return run


def report(run):
    return json.loads((run / "report.json").read_text())


def weights(adapter):
    return (adapter / "adapter_model.safetensors").read_bytes()


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
