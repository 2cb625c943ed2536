"""One AdamW step over flat buffers, without host synchronization, so a CUDA graph can capture the step."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.optim.adamw import adamw  # `torch.optim.AdamW` imports Dynamo, which takes seconds

from mcbert_ray.ops.backend import get_backend

ADAM_BETAS = (0.9, 0.98)
ADAM_EPS = 1e-6
CHUNK_SIZE = 1024  # each parameter starts at a chunk boundary, so a chunk belongs to one parameter


class AdamWState:
    """The fp32 master weights and moments of `weights`, and `dtype` copies of `weights[:copy_count]`."""

    def __init__(self, weights: Sequence[Tensor], copy_count: int, dtype: torch.dtype) -> None:
        device, sizes = weights[0].device, [weight.numel() for weight in weights]
        chunk_counts = [-(-size // CHUNK_SIZE) for size in sizes]
        offsets = [CHUNK_SIZE * chunk_index for chunk_index in accumulate(chunk_counts, initial=0)]

        def split_buffer(buffer: Tensor) -> list[Tensor]:
            return [
                buffer[offset : offset + weight.numel()].view(weight.shape)
                for offset, weight in zip(offsets, weights, strict=False)
                if offset < len(buffer)
            ]

        self.flat_buffers = [torch.zeros(offsets[-1], device=device) for _ in range(3)]
        self.master_weights, self.exp_avgs, self.exp_avg_sqs = map(split_buffer, self.flat_buffers)
        self.copy_buffer = torch.zeros(offsets[copy_count], dtype=dtype, device=device)
        self.weight_copies = split_buffer(self.copy_buffer)
        self.step_count = torch.zeros((), device=device)
        self.hyperparameters = [(1.0, 0.0)] * len(weights)
        # For the kernel: each chunk's parameter index, and each parameter's range and hyperparameters.
        self.chunk_parameter_indices = torch.repeat_interleave(torch.tensor(chunk_counts)).int().to(device)
        ranges = [(offset, offset + size) for offset, size in zip(offsets, sizes, strict=False)]
        self.offset_table = torch.tensor(ranges, device=device)
        self.hyperparameter_table = torch.tensor(self.hyperparameters, device=device)
        for master_weight, weight in zip(self.master_weights, weights, strict=True):
            master_weight.copy_(weight.detach())
        self.update_copies()

    def set_hyperparameters(self, hyperparameters: Sequence[tuple[float, float]]) -> None:
        """Set `hyperparameters`, one (learning rate multiplier, weight decay) pair per parameter."""
        self.hyperparameters = list(hyperparameters)
        self.hyperparameter_table.copy_(torch.tensor(self.hyperparameters), non_blocking=True)

    def update_copies(self) -> None:
        """Cast the first `copy_count` master weights into `weight_copies`."""
        self.copy_buffer.copy_(self.flat_buffers[0][: len(self.copy_buffer)])


def apply_adamw(
    state: AdamWState,
    gradients: Sequence[Tensor | None],
    learning_rate: Tensor,
    loss_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """Update `state` with `gradients / loss_scale`, unless `found_inf` is 1.

    `learning_rate`, `loss_scale` and `found_inf` are fp32 scalars.
    Each gradient has the dtype of its weight's copy, or else fp32. A None gradient skips its parameter.
    A CUDA graph that captures the reference backend records `state.hyperparameters` as constants.
    """
    if get_backend("adamw", learning_rate) == "triton":
        from mcbert_ray.ops.triton import adamw as triton_adamw

        triton_adamw.apply_adamw(state, gradients, learning_rate, loss_scale, found_inf)
    else:
        _apply_reference_adamw(state, gradients, learning_rate, loss_scale, found_inf)
    state.step_count.add_(1 if found_inf is None else 1 - found_inf)


def _apply_reference_adamw(
    state: AdamWState,
    gradients: Sequence[Tensor | None],
    learning_rate: Tensor,
    loss_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    groups = defaultdict(list)
    parameters = zip(state.master_weights, gradients, state.exp_avgs, state.exp_avg_sqs, strict=True)
    for hyperparameters, (weight, gradient, *moments) in zip(state.hyperparameters, parameters, strict=True):
        if gradient is not None:
            groups[hyperparameters].append((weight, gradient.float().contiguous(), *moments))
    for (lr_multiplier, weight_decay), group in groups.items():
        weights, group_gradients, exp_avgs, exp_avg_sqs = map(list, zip(*group, strict=True))
        step_counts = list(state.step_count.repeat(len(group)).unbind())
        adamw(
            *(weights, group_gradients, exp_avgs, exp_avg_sqs, [], step_counts),
            fused=True,
            grad_scale=loss_scale,
            found_inf=found_inf,
            amsgrad=False,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            lr=learning_rate * lr_multiplier,
            weight_decay=weight_decay,
            eps=ADAM_EPS,
            maximize=False,
        )
    state.update_copies()
