"""Convert between whole tensors and a rank's shards of them. A tensor that is not sharded passes through."""

import torch
from torch.distributed.tensor import DTensor, distribute_tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Gather a tensor's shards. Every rank must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return the part that this rank holds, with no copy."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def sharded_like(tensor: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Shard a tensor, which every rank has whole, in the way that `weight` is sharded."""
    if not isinstance(weight, DTensor):
        return tensor
    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
