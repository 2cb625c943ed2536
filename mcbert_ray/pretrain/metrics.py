"""Accumulates losses and counts on the device, so that the host reads them only at sync steps."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from mcbert_ray.training.distributed import DistributedContext


class MetricSums(NamedTuple):
    sums: dict[str, float]
    counts: dict[str, float]
    nonfinite_count: int  # batches with a non-finite loss, which `sums` and `counts` exclude


class MetricAccumulator:
    def __init__(self, context: DistributedContext) -> None:
        self._context = context
        self._sum_names: list[str] = []
        self._count_names: list[str] = []
        self._totals = torch.zeros((), dtype=torch.float64, device=context.device)

    def add_batch(self, sums: Mapping[str, Tensor], counts: Mapping[str, Tensor]) -> None:
        """Add one batch's outputs of `Objective.forward` and `Objective.counts`."""
        self._sum_names, self._count_names = list(sums), list(counts)
        batch_totals = torch.stack([scalar.double() for scalar in (*sums.values(), *counts.values())])
        is_finite = batch_totals.isfinite().all()
        self._totals = self._totals + torch.cat(
            [batch_totals.where(is_finite, 0), (~is_finite).double()[None]]
        )

    def collect_sums(self) -> MetricSums:
        """Return all ranks' totals since the last call. This is a collective: all ranks must call it."""
        *totals, nonfinite_count = self._context.all_reduce_sum(self._totals).tolist()
        self._totals = torch.zeros_like(self._totals)
        return MetricSums(
            dict(zip(self._sum_names, totals, strict=False)),
            dict(zip(self._count_names, totals[len(self._sum_names) :], strict=True)),
            int(nonfinite_count),
        )
