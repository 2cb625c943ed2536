"""Measures a training run's FLOPs utilization and peak memory on a GPU."""

import torch

from mcbert_ray.objectives.base import Objective
from mcbert_ray.objectives.batch import PretrainBatch
from mcbert_ray.ops.backend import use_backends
from mcbert_ray.ops.verification import REFERENCE_BACKENDS

# Dense fp16 and bf16 TFLOP/s by NVIDIA's datasheets. The first key that is in the device's name applies.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "V100": 125,
    "T4": 65,
}


def count_row_flops(objective: Objective, batch: PretrainBatch) -> int:
    """Return the FLOPs of the matmuls that one additional row adds to a forward and backward pass.

    Unlike the budgets' convention, this counts all backward FLOPs and excludes embedding lookups.
    """
    from torch.utils.flop_counter import FlopCounterMode  # imports Triton

    flop_counts: list[int] = []
    for row_count in (1, 2):
        probe_batch = PretrainBatch(*(torch.cat([tensor] * row_count) for tensor in batch.take_rows(1)))
        with use_backends(REFERENCE_BACKENDS), FlopCounterMode(display=False) as counter:
            objective.run_unweighted_backward(probe_batch)
        flop_counts.append(counter.get_total_flops())
    objective.zero_grad()
    return flop_counts[1] - flop_counts[0]


def measure_gpu_utilization(
    device: torch.device, dtype: torch.dtype, flops_per_second: float
) -> dict[str, float]:
    """Return the TFLOP/s and peak memory of `device`, and its MFU if the GPU is in `PEAK_TFLOPS`."""
    device_name, tflops = torch.cuda.get_device_name(device), flops_per_second / 1e12
    peak_tflops = next(
        (
            peak_tflops
            for gpu_name, peak_tflops in PEAK_TFLOPS.items()
            if f" {gpu_name}" in device_name and f"{gpu_name}0" not in device_name
        ),
        None,
    )
    metrics = {"tflops_per_gpu": tflops, "peak_memory_gib": torch.cuda.max_memory_allocated(device) / 2**30}
    return metrics | ({"mfu": tflops / peak_tflops} if peak_tflops and dtype != torch.float32 else {})
