"""The processes of a training under torchrun or accelerate. Rank 0 runs the loop, and tells the others what to do.

Tensors go through gloo on the CPU, and through NCCL on CUDA. Orders always go through gloo, where a wait of hours
leaves the GPU free and has no watchdog.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from rolltap.core.errors import RolltapError, describe
from rolltap.core.terminal import warn

# A rank that dies is noticed at once, by its socket. These bound the wait for one that has frozen.
ORDER_TIMEOUT = timedelta(days=365)  # collecting a batch may take hours
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
LAUNCHER_NAMES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
LAUNCHER_PREFIXES = ("ACCELERATE_", "TORCHELASTIC_", "FSDP_")


class Ranks:
    """One process's handle on all of them. `joined` makes it."""

    def __init__(self, device_type: str) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        assert dist.group.WORLD
        self.mesh = DeviceMesh.from_group(dist.group.WORLD, device_type)
        self.fault: str | None = None  # once there is one, the ranks may be in different collectives
        self._orders = dist.new_group(backend="gloo", timeout=ORDER_TIMEOUT)

    def send(self, order: bytes) -> None:
        """Give the other ranks an order. An empty one dismisses them."""
        dist.broadcast(torch.tensor([len(order)]), 0, self._orders)
        if order:
            dist.broadcast(torch.frombuffer(bytearray(order), dtype=torch.uint8), 0, self._orders)

    def receive(self) -> bytes:
        length = torch.tensor([0])
        with self.together():
            dist.broadcast(length, 0, self._orders)
            order = torch.empty(int(length), dtype=torch.uint8)
            if length:
                dist.broadcast(order, 0, self._orders)
        return order.numpy().tobytes()

    def wait_for_all(self) -> None:
        """Wait with no time limit, as for a rank that is still downloading the model."""
        dist.barrier(self._orders)

    def add_up(self, values: torch.Tensor) -> torch.Tensor:
        """Sum a tensor on the CPU over the ranks, in place."""
        dist.all_reduce(values)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """Enclose work that all ranks do. If it fails on one, they can do no more."""
        if self.fault:
            raise RolltapError(f"the ranks cannot continue after this: {self.fault}")
        try:
            yield
        except BaseException as error:
            if self.size == 1:
                raise
            self.fault = describe(error)[:400]
            if _is_lost_connection(error):
                raise RolltapError(
                    f"rank {self.rank} lost another rank, whose output has the cause. "
                    f"The same commands resume from the last step. ({self.fault})"
                ) from error
            raise


@contextmanager
def joined(device: str) -> Iterator[Ranks]:
    """Join the launcher's other processes, before anything has used CUDA. With no launcher, be the only rank."""
    if dist.is_initialized():
        raise RolltapError("torch.distributed is already initialised in this process, and a training needs its own")
    _check_accelerate()
    device_type = _take_device(device, int(os.environ.get("LOCAL_RANK", 0)))
    backend = "gloo" if device_type == "cpu" else "cpu:gloo,cuda:nccl"
    if sys.platform == "linux" and os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    try:
        if "LOCAL_RANK" in os.environ:
            dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
        else:
            store = dist.HashStore()  # type: ignore[attr-defined]
            dist.init_process_group(backend, store=store, rank=0, world_size=1)
        ranks = Ranks(device_type)
    except (RuntimeError, ValueError) as error:
        raise RolltapError(
            f"the ranks cannot connect: {describe(error)[:400]}. "
            "On several machines, GLOO_SOCKET_IFNAME must name the network interface between them."
        ) from error
    _hide_launcher()
    try:
        yield ranks
    finally:
        if ranks.rank == 0 and not ranks.fault:
            with suppress(RuntimeError):  # they have gone already
                ranks.send(b"")
        if not ranks.fault or device_type == "cpu":  # NCCL would wait for the collective that was left half done
            dist.destroy_process_group()


def _check_accelerate() -> None:
    def uses(method: str) -> bool:
        return os.environ.get(f"ACCELERATE_USE_{method}", "").lower() == "true"

    for method in ("DEEPSPEED", "MEGATRON_LM"):
        if uses(method):
            raise RolltapError(f"accelerate is set to use {method}, and rolltap uses FSDP2. Launch with --multi_gpu.")
    if uses("FSDP") and os.environ.get("RANK") == "0":
        warn("accelerate's FSDP settings have no effect: rolltap shards each layer over all the ranks")


def _take_device(device: str, local_rank: int) -> str:
    """Hide all GPUs but this rank's own, since a lone TRL trainer takes the first. Returns the type of device."""
    count = 0 if device == "cpu" else torch.cuda.device_count()
    if count == 0 and not device.startswith("cuda"):
        return "cpu"
    if local_rank >= count:
        raise RolltapError(f"local rank {local_rank} has no GPU, since {count} can be seen. Start one rank for each.")
    if local_rank > 0:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[local_rank] if visible else str(local_rank)
    return "cuda"


def _hide_launcher() -> None:
    """Make each process look alone: to TRL, which would add collectives of its own, and to a vLLM that it starts."""
    for name in list(os.environ):
        if name in LAUNCHER_NAMES or name.startswith(LAUNCHER_PREFIXES):
            del os.environ[name]
    logging.getLogger("transformers.training_args").addFilter(_is_not_about_the_group)


def _is_not_about_the_group(record: logging.LogRecord) -> bool:
    return "process group is initialized" not in record.getMessage()


def _is_lost_connection(error: BaseException) -> bool:
    """gloo has no error class of its own."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error))
