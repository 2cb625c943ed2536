"""Computes the trial concurrency of a GPU. The constants are estimates with a margin, not measurements."""

from mcbert_ray.config.sweep import SweepProtocol
from mcbert_ray.model.architecture import Architecture

BYTES_PER_PARAMETER = 24  # fp32 weights, initial weights, gradients, AdamW's moments and 16-bit copies
BYTES_PER_ACTIVATION = 48  # saved by one layer for the backward pass, per token and hidden unit
CUDA_OVERHEAD_BYTES = 2**30  # the CUDA context and workspaces
USABLE_MEMORY_FRACTION = 0.9
MAX_DEFAULT_TRIALS_PER_GPU = 4  # `sweep.runs_per_gpu` may be higher


def estimate_trial_bytes(architecture: Architecture, protocol: SweepProtocol, max_length: int) -> float:
    """Return a trial's peak GPU memory, at the largest batch size and `max_length` tokens per example."""
    activation_count = max(protocol.batch_sizes) * max_length * architecture.layers * architecture.width
    activation_bytes = activation_count * BYTES_PER_ACTIVATION * (2 if protocol.precision == "fp32" else 1)
    return CUDA_OVERHEAD_BYTES + BYTES_PER_PARAMETER * architecture.parameter_count + activation_bytes


def compute_trials_per_gpu(gpu_bytes: float, trial_bytes: float) -> int:
    """Return how many trials of `trial_bytes` each to run on a GPU of `gpu_bytes`: at least 1."""
    return max(1, min(MAX_DEFAULT_TRIALS_PER_GPU, int(USABLE_MEMORY_FRACTION * gpu_bytes / trial_bytes)))
