"""Collectives for data-parallel training. Without torch's default process group, the world size is 1."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


def get_world_size() -> int:
    """Return the size of the default process group, or 1 if no group is initialized."""
    return dist.get_world_size() if dist.is_initialized() else 1


def get_rank() -> int:
    """Return this process's rank in the default process group, or 0 if no group is initialized."""
    return dist.get_rank() if dist.is_initialized() else 0


def broadcast_from_rank_zero[Value](value: Value) -> Value:
    """Return rank 0's `value` on every worker.

    Every decision that depends on a clock must be broadcast, or the workers diverge.
    """
    values = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def all_reduce_sum(tensors: Sequence[Tensor]) -> None:
    """Sum each of `tensors` in place over all ranks, using a single all-reduce."""
    if get_world_size() == 1:
        return
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat)
    for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view(tensor.shape))
