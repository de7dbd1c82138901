"""What every rank but 0 does under `accelerate launch`: compute the gradient of each shard that it is sent."""

import os
import tempfile
from pathlib import Path

import msgspec
import torch

from rolltap.core.errors import RolltapError
from rolltap.orchestrator.config import Config
from rolltap.orchestrator.machine.memory import sized_for_card
from rolltap.trainer.backends.data_parallel import Link, Work, flatten


def follow(config: Config) -> None:
    """For the other ranks: compute gradients until rank 0 has ended. Call it before anything has used CUDA."""
    _take_gpu(int(os.environ["LOCAL_RANK"]), config)
    link = Link()
    config = sized_for_card(config, say=lambda _: None, beside_engine=False)
    from rolltap.trainer.backends.trl_trainer import EpisodeTrainer, load_policy  # importing TRL starts CUDA

    with tempfile.TemporaryDirectory() as folder:
        policy = load_policy(config)
        trainer = EpisodeTrainer(config, policy, Path(folder))
    weights = [weight for weight in policy.parameters() if weight.requires_grad]
    sizes = [weight.numel() for weight in weights]
    while (work := _receive(link)).shards:
        if work.weights != sum(sizes):
            raise RolltapError(f"rank {link.rank} has {sum(sizes)} adapter weights, and rank 0 has {work.weights}")
        weights_W = link.broadcast(torch.empty(work.weights))
        for weight, flat_W in zip(weights, weights_W.split(sizes), strict=True):
            weight.detach().copy_(flat_W.view_as(weight))
        measures_M = trainer.compute(work.shards[link.rank - 1], work.loss)
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        reached_P = torch.tensor([weight.grad is not None for weight in weights])
        link.add_up(torch.cat([flatten(gradients), reached_P, measures_M]))
        policy.zero_grad()


def _receive(link: Link) -> Work:
    length = int(link.broadcast(torch.tensor([0])))
    data = link.broadcast(torch.empty(length, dtype=torch.uint8))
    return msgspec.msgpack.decode(data.numpy().data, type=Work)


def _take_gpu(index: int, config: Config) -> None:
    """Hide all GPUs but a follower's own, since a lone TRL trainer always takes the first that it sees."""
    count = 0 if config.model.device == "cpu" else torch.cuda.device_count()
    if count == 0:
        return
    if index >= count:
        raise RolltapError(f"local rank {index} has no GPU, since only {count} can be seen. Lower --num_processes.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
