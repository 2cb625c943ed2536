"""Rank, world size and collectives of a training worker. Without a process group, the world size is 1."""

import torch
import torch.distributed as dist
from torch import Tensor


class DistributedContext:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.rank, self.world_size = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks in place, and return it. On a GPU the host does not block."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast_from_rank_zero(self, *values: int) -> list[int]:
        """Return rank 0's `values` on every rank. This is a collective: all ranks must call it."""
        return self.all_reduce_sum(torch.tensor(values, device=self.device) * self.is_main_process).tolist()
