"""Short trainings of tiny models. As a script, each of two processes runs it, and they train every case together."""

import math
import random
import sys
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path

import msgspec
import torch

from rolltap.orchestrator.config import load_config
from rolltap.trainer.advantages import Batch
from rolltap.trainer.algorithms import Loss
from rolltap.trainer.backends.fsdp import FsdpBackend, follow
from rolltap.trainer.backends.ranks import joined
from trees import random_tree

KL = Loss(kl=0.1, max_ratio=math.inf)
CASES = {  # a model's type, its loss, and settings
    "adapter": ("llama", KL, ["train.gradient_checkpointing=true"]),
    "full": ("llama", KL, ["train.weights=full"]),
    "sequences": ("llama", Loss(kl=0.1, kl_in_reward=True, ratio="sequence_mean"), ["model.adapter={home}/start"]),
    "recurrent": ("qwen3_5_text", Loss(), []),
    "padded": ("lfm2", Loss(), []),
}


def batches():
    """Trees of unlike depth, then a step that trains nothing, then one that leaves a rank with no sample."""
    samples = []
    for index, weighted in enumerate(random_tree(random.Random(0), 8, 14)):
        logprobs = (-4.0,) * len(weighted.sample.input_ids)
        sample = msgspec.structs.replace(weighted.sample, episode_id=str(index), logprobs=logprobs)
        samples.append(replace(weighted, sample=sample, group=str(index % 2)))
    return [
        Batch(samples[:7], samples[7:], 90, 2, 1),
        Batch([], samples[:2], 90, 1, 1),
        Batch(samples[:1], [], 9, 1, 0),
    ]


def config_of(case, home, *overrides):
    model_type, _, settings = CASES[case]
    model = [f"model.name={home / model_type}", "model.device=cpu"]
    train = ["train.steps=4", "train.learning_rate=1e-3", "train.lora_rank=3", "train.micro_batch_tokens=24"]
    return load_config("smoke", [*model, *train, *(each.format(home=home) for each in settings), *overrides])


def train(open_backend, case, home, name, resume=None):
    """Save step-1 and step-3 under this name. A training that resumes from a step-1 takes the other two steps."""
    folder = home / name / case
    folder.mkdir(parents=True)
    backend = open_backend(config_of(case, home), folder, resume and home / resume / case / "step-1")
    loss = CASES[case][1]
    first, *rest = batches()
    if not resume:
        rehearsed = backend.rehearse(first, loss)
        assert backend.step(first, loss) == rehearsed
        backend.save(folder / "step-1", optimiser=True)
        torch.save(torch.tensor([value or 0.0 for value in astuple(rehearsed)]), folder / "update.pt")
    for batch in rest:
        backend.step(batch, loss)
    backend.save(folder / "step-3", optimiser=True)


def main(home):
    with joined("cpu") as ranks:
        if ranks.rank > 0:
            return follow(ranks)
        sharded = partial(FsdpBackend, ranks=ranks)
        for case in CASES:
            train(sharded, case, home, "two")
        for case in ("adapter", "full"):
            train(sharded, case, home, "two after one", resume="one")
        raise SystemExit("rank 0 ends in an error")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
