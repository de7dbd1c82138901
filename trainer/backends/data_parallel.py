"""Several GPUs, under `accelerate launch`. Rank 0 runs the whole loop, and the others only compute gradients.

For each batch, rank 0 sends every follower a shard of the batch and the adapter's weights, and adds up what comes
back. Followers keep no state, so resuming and rolling back need nothing of them. The link is gloo, even between GPUs:
an adapter is small, and a wait in gloo leaves the GPU free and has no watchdog.

The confession head trains on rank 0 alone.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import msgspec
import torch

from rolltap.core.errors import RolltapError
from rolltap.trainer.advantages import Batch
from rolltap.trainer.algorithms import PPO_CLIP, Loss

PATIENCE = timedelta(days=365)  # collecting a batch may take hours. A rank that dies is noticed at once, by its socket
LAUNCHER_NAMES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
LAUNCHER_PREFIXES = ("ACCELERATE_", "TORCHELASTIC_")
MEASURES = 5  # the sums that the trainer keeps beside the gradient


class Work(msgspec.Struct):
    shards: list[Batch]  # one for each follower. With none, they leave
    weights: int  # how many, for the follower to check against its own
    loss: Loss = PPO_CLIP


class Link:
    """A group of its own. With a default group, TRL and transformers would wait for ranks that never call them."""

    def __init__(self) -> None:
        for method in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
            if os.environ.get(f"ACCELERATE_USE_{method}", "").lower() == "true":
                raise RolltapError(f"accelerate is set to use {method}, and rolltap cannot. Launch with --multi_gpu.")
        if sys.platform == "linux" and os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        distributed: Any = torch.distributed
        store, self.rank, self.size = next(distributed.rendezvous("env://"))
        self._group = distributed.ProcessGroupGloo(
            distributed.PrefixStore(__name__, store), self.rank, self.size, PATIENCE
        )
        # From here on each process is alone, as accelerate sees it, and so is a vLLM that rank 0 starts.
        for name in [name for name in os.environ if name in LAUNCHER_NAMES or name.startswith(LAUNCHER_PREFIXES)]:
            del os.environ[name]

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._named_errors():
            self._group.broadcast(tensor, 0).wait()
        return tensor

    def add_up(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._named_errors():
            self._group.allreduce([tensor]).wait()
        return tensor

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RolltapError(f"rank {self.rank} lost another rank, whose output has the cause ({error})") from error


class DataParallel:
    """Rank 0's handle on the other ranks. Give it to the policy's `EpisodeTrainer`."""

    def __init__(self, link: Link) -> None:
        self.count = link.size - 1
        self._link = link
        self._owed = 0  # the length of an answer that is yet to be read

    def start(self, shards: Sequence[Batch], loss: Loss, weights: Sequence[torch.Tensor]) -> None:
        """Send each follower its shard and these weights, so that it begins to compute."""
        weights_W = flatten(weights)
        self._send(Work(list(shards), len(weights_W), loss))
        self._link.broadcast(weights_W)
        self._owed = len(weights_W) + len(weights) + MEASURES

    def finish(self, weights: Sequence[torch.Tensor]) -> torch.Tensor:
        """Add the followers' gradients to these weights', and return the sum of their measures."""
        sizes = [*map(torch.numel, weights), len(weights), MEASURES]
        *gradients, reached_P, measures_M = torch.split(self._answer(), sizes)
        for weight, flat_W, reached in zip(weights, gradients, reached_P.tolist(), strict=True):
            if reached:  # to Adam a zero is not the same as no gradient: its momentum would move the weight
                gradient = flat_W.view_as(weight).to(weight)
                weight.grad = gradient if weight.grad is None else weight.grad + gradient
        return measures_M

    def release(self) -> None:
        with suppress(RolltapError):  # they have gone already
            self._send(Work([], 0))

    def _answer(self) -> torch.Tensor:
        length, self._owed = self._owed, 0
        return self._link.add_up(torch.zeros(length))

    def _send(self, work: Work) -> None:
        if self._owed:  # rank 0 failed in its own shard
            self._answer()
        data = bytearray(msgspec.msgpack.encode(work))
        self._link.broadcast(torch.tensor([len(data)]))
        self._link.broadcast(torch.frombuffer(data, dtype=torch.uint8))


def flatten(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors]).cpu()


def _launched() -> bool:
    return "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def leads() -> bool:
    """True for rank 0, and for a process that no launcher started."""
    return not _launched() or os.environ["RANK"] == "0"


@contextmanager
def leading() -> Iterator[DataParallel | None]:
    """Connect rank 0 to the other ranks for the whole run. Yields None if there are none."""
    if not _launched():
        yield None
        return
    data_parallel = DataParallel(Link())
    try:
        yield data_parallel
    finally:
        data_parallel.release()
