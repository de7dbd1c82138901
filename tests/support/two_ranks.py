"""Run by each of two processes. Rank 0 trains a tiny model with the other's help and alone, and saves both results."""

import math
import random
import sys
from dataclasses import astuple, replace
from pathlib import Path

import pytest
import torch

from rolltap.orchestrator.config import load_config
from rolltap.trainer.advantages import Batch
from rolltap.trainer.algorithms import Loss
from rolltap.trainer.backends.data_parallel import leading, leads
from rolltap.trainer.backends.follower import follow


def trained(config, folder, data_parallel):
    from rolltap.trainer.backends.trl_trainer import EpisodeTrainer, load_policy
    from trees import random_tree

    policy, tokens = load_policy(config), []
    weights = [weight for weight in policy.parameters() if weight.requires_grad]
    for weight in weights:  # as a resumed run's, they are not what a follower loads
        torch.nn.init.normal_(weight, std=0.1)
    policy.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].numel()))
    samples = random_tree(random.Random(0), 12, 14)
    batches = [Batch(samples[:9], samples[9:], 90, 2, 1), Batch([], samples, 90, 1, 1), Batch(samples[:1], [], 9, 1, 0)]
    trainer = EpisodeTrainer(config, policy, folder, data_parallel=data_parallel)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):  # the ranks stay in step after it
        patch.setattr(trainer, "compute", lambda *_: 1 / 0)
        trainer.accumulate(replace(batches[0], tokens=1))
    trainer.accumulate(batches[0])
    gradient = torch.cat([weight.grad.flatten() for weight in weights])
    policy.zero_grad()
    updates = [
        astuple(trainer.step(batch, Loss(kl=0.1, max_ratio=math.inf))) for batch in batches[: config.train.steps]
    ]
    flat = torch.nn.utils.parameters_to_vector(weights).detach()
    return {"gradient": gradient, "updates": torch.tensor(updates), "weights": flat, "tokens": sum(tokens)}


def main(folder):
    config = load_config(
        "smoke", [f"model.name={folder}", "model.device=cpu", "train.steps=3", "train.learning_rate=0.01"]
    )
    if not leads():
        return follow(config)
    with leading() as data_parallel:
        torch.save([trained(config, folder, data_parallel), trained(config, folder, None)], folder / "results.pt")
        raise SystemExit("rank 0 ends in an error")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
