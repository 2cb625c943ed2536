"""Selects the micro-batch size: the number of rows in one forward and backward pass."""

from collections.abc import Callable

import torch

from mcbert_ray.errors import McbertError
from mcbert_ray.objectives.base import Objective
from mcbert_ray.objectives.batch import PretrainBatch

CPU_MICRO_BATCH_TOKEN_COUNT = 4096
USABLE_MEMORY_FRACTION = 0.85  # leaves a margin for fragmentation
RESERVED_BYTES_PER_PARAMETER = 8  # for DDP's gradient buckets and the optimizer's temporaries


def select_micro_batch_size(objective: Objective, batch: PretrainBatch) -> int:
    """Return the largest row count of `batch` that fits in GPU memory.

    On a CPU, return the row count that has `CPU_MICRO_BATCH_TOKEN_COUNT` tokens.
    """
    device = batch.ids.device
    if device.type == "cpu":
        return max(1, CPU_MICRO_BATCH_TOKEN_COUNT // batch.ids.shape[1])

    def measure_peak_bytes(row_count: int) -> int:
        torch.cuda.reset_peak_memory_stats(device)
        objective.run_unweighted_backward(batch.take_rows(row_count))
        return torch.cuda.max_memory_allocated(device)

    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    limit_bytes = torch.cuda.get_per_process_memory_fraction(device) * total_bytes
    available_bytes = min(limit_bytes, free_bytes + torch.cuda.memory_reserved(device))
    parameter_count = sum(parameter.numel() for parameter in objective.parameters())
    budget_bytes = USABLE_MEMORY_FRACTION * available_bytes - RESERVED_BYTES_PER_PARAMETER * parameter_count
    row_count = find_max_row_count(budget_bytes, len(batch.ids), measure_peak_bytes)
    objective.zero_grad()
    return row_count


def find_max_row_count(budget_bytes: float, batch_size: int, measure_peak_bytes: Callable[[int], int]) -> int:
    """Return the largest row count, up to `batch_size`, whose peak memory is within `budget_bytes`.

    The row count doubles only while the extrapolated peak is within the budget, so that no probe runs out of
    memory.
    """
    measure_peak_bytes(1)  # allocates the gradients
    row_count, peak_bytes = 1, measure_peak_bytes(1)
    if peak_bytes > budget_bytes:
        raise McbertError(
            f"A micro-batch of 1 row needs {peak_bytes / 2**30:.1f} GiB of GPU memory, but "
            f"{max(budget_bytes, 0) / 2**30:.1f} GiB is available. "
            "Lower pretrain.size or corpus.sequence_length."
        )
    bytes_per_row = 0.0
    while row_count < batch_size:
        next_row_count = min(2 * row_count, batch_size)
        if peak_bytes + bytes_per_row * (next_row_count - row_count) > budget_bytes:
            return row_count + int((budget_bytes - peak_bytes) / bytes_per_row)
        next_peak_bytes = measure_peak_bytes(next_row_count)
        if next_peak_bytes > budget_bytes:
            break
        bytes_per_row = max(bytes_per_row, (next_peak_bytes - peak_bytes) / (next_row_count - row_count))
        row_count, peak_bytes = next_row_count, next_peak_bytes
    return row_count
