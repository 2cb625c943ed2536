"""AdamW in one pass over the flat buffers, which also writes the 16-bit weights.

The kernel reads each gradient in place, through a table of addresses. The table is filled from kernel
arguments, which a CUDA graph records by value. A host-to-device copy would reread host memory at each replay.
"""

import math
from collections.abc import Sequence
from itertools import batched

import torch
import triton
import triton.language as tl
from torch import Tensor

from mcbert_ray.ops.adamw import ADAM_BETAS, ADAM_EPS, CHUNK_SIZE, AdamWState

ADDRESSES_PER_LAUNCH = 64
NUM_WARPS = 8  # four elements per thread, so that 16-bit and fp32 tensors share a layout
ALIGNMENT_BYTES = 16
_ADDRESS_TAG = 2**62  # makes every address, even null, an int64, so that the kernel is compiled once


@triton.jit
def _store_addresses_kernel(address_table, addresses, TAG: tl.constexpr):
    for index in tl.static_range(len(addresses)):
        tl.store(address_table + index, addresses[index] - TAG)


@triton.jit
def _load_gradient(address, offsets, remaining_count, dtype: tl.constexpr, CHUNK: tl.constexpr):
    base_ptr = tl.multiple_of(address.to(tl.pointer_type(dtype)), 16)
    if remaining_count >= CHUNK:  # a mask of unknown alignment prevents vector loads
        gradient = tl.load(base_ptr + offsets)
    else:
        gradient = tl.load(base_ptr + offsets, mask=offsets < remaining_count, other=0.0)
    return gradient.to(tl.float32)


@triton.jit(do_not_specialize=["copy_size"])
def _adamw_kernel(
    master_weights, exp_avg, exp_avg_sq, weight_copies, address_table, chunk_parameter_indices, offset_table,
    hyperparameter_table, step_count, learning_rate, loss_scale, found_inf, copy_size,
    BETA1: tl.constexpr, BETA2: tl.constexpr, LOG_BETA1: tl.constexpr, LOG_BETA2: tl.constexpr,
    EPS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    start = tl.program_id(0).to(tl.int64) * CHUNK
    parameter_index = tl.load(chunk_parameter_indices + tl.program_id(0))
    address = tl.load(address_table + parameter_index)
    is_updated = address != 0
    if found_inf is not None:
        is_updated &= tl.load(found_inf) == 0
    if is_updated:
        offsets = tl.arange(0, CHUNK)
        weights = tl.load(master_weights + start + offsets)
        first_moment = tl.load(exp_avg + start + offsets)
        second_moment = tl.load(exp_avg_sq + start + offsets)
        gradient_offset = start - tl.load(offset_table + 2 * parameter_index)
        remaining_count = tl.load(offset_table + 2 * parameter_index + 1) - start
        if start < copy_size:
            gradient = _load_gradient(
                address + 2 * gradient_offset, offsets, remaining_count, weight_copies.dtype.element_ty, CHUNK
            )
        else:
            gradient = _load_gradient(
                address + 4 * gradient_offset, offsets, remaining_count, tl.float32, CHUNK
            )
        if loss_scale is not None:
            gradient *= 1 / tl.load(loss_scale)
        first_moment += (1 - BETA1) * (gradient - first_moment)
        second_moment = BETA2 * second_moment + (1 - BETA2) * gradient * gradient
        step = tl.load(step_count) + 1
        scaled_learning_rate = tl.load(learning_rate) * tl.load(hyperparameter_table + 2 * parameter_index)
        denominator = tl.sqrt(second_moment) * tl.rsqrt(1 - tl.exp(step * LOG_BETA2)) + EPS
        update = first_moment / denominator * (1 / (1 - tl.exp(step * LOG_BETA1)))
        weights -= scaled_learning_rate * (
            update + tl.load(hyperparameter_table + 2 * parameter_index + 1) * weights
        )
        tl.store(master_weights + start + offsets, weights)
        tl.store(exp_avg + start + offsets, first_moment)
        tl.store(exp_avg_sq + start + offsets, second_moment)
        if start < copy_size:
            tl.store(weight_copies + start + offsets, weights.to(weight_copies.dtype.element_ty))


def apply_adamw(
    state: AdamWState,
    gradients: Sequence[Tensor | None],
    learning_rate: Tensor,
    loss_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    """Implement `ops.adamw.apply_adamw`, except for the increment of `state.step_count`."""
    aligned_gradients = [None if gradient is None else _align_tensor(gradient) for gradient in gradients]
    addresses = [0 if gradient is None else gradient.data_ptr() for gradient in aligned_gradients]
    addresses += [0] * (-len(addresses) % ADDRESSES_PER_LAUNCH)
    address_table = learning_rate.new_empty(len(addresses), dtype=torch.int64)
    for table_slice, address_batch in zip(
        address_table.split(ADDRESSES_PER_LAUNCH), batched(addresses, ADDRESSES_PER_LAUNCH), strict=True
    ):
        tagged_addresses = tuple(address + _ADDRESS_TAG for address in address_batch)
        _store_addresses_kernel[(1,)](table_slice, tagged_addresses, _ADDRESS_TAG, num_warps=1)
    _adamw_kernel[(len(state.chunk_parameter_indices),)](
        *(*state.flat_buffers, state.copy_buffer, address_table, state.chunk_parameter_indices),
        *(state.offset_table, state.hyperparameter_table, state.step_count, learning_rate, loss_scale),
        *(found_inf, len(state.copy_buffer), *ADAM_BETAS, *map(math.log, ADAM_BETAS), ADAM_EPS, CHUNK_SIZE),
        num_warps=NUM_WARPS,
    )


def _align_tensor(tensor: Tensor) -> Tensor:
    is_aligned = tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT_BYTES == 0
    return tensor if is_aligned else tensor.clone(memory_format=torch.contiguous_format)
