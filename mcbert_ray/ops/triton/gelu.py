"""Fused bias addition and exact GELU. The backward kernel also sums the bias gradient."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

KERNEL_TILING = {"BLOCK_M": 16, "BLOCK_N": 256, "num_warps": 4}
MAX_BACKWARD_ROW_PROGRAM_COUNT = 512


@triton.jit
def _compute_normal_cdf(x):
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit(do_not_specialize=["row_count"])
def _forward_kernel(
    inputs, bias, output, row_count, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    COLUMN_TILE_COUNT: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    rows = (tl.program_id(0) // COLUMN_TILE_COUNT * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    columns = tl.program_id(0) % COLUMN_TILE_COUNT * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    offsets, mask = rows * WIDTH + columns, (rows < row_count) & (columns < WIDTH)
    x = tl.load(inputs + offsets, mask=mask) + tl.load(bias + columns, mask=columns < WIDTH)
    tl.store(output + offsets, (x * _compute_normal_cdf(x)).to(output.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["row_count"])
def _backward_kernel(
    grad_output, inputs, bias, grad_inputs, column_sums, row_count,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    biases = tl.load(bias + columns, mask=columns < WIDTH, other=0.0)
    grad_bias = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first_row_index in range(tl.program_id(1) * BLOCK_M, row_count, tl.num_programs(1) * BLOCK_M):
        rows = (first_row_index + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
        offsets, mask = rows * WIDTH + columns, (rows < row_count) & (columns < WIDTH)
        x = tl.load(inputs + offsets, mask=mask, other=0.0) + biases
        density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
        derivative = _compute_normal_cdf(x) + x * density
        gradient = tl.load(grad_output + offsets, mask=mask, other=0.0) * derivative
        tl.store(grad_inputs + offsets, gradient.to(grad_inputs.dtype.element_ty), mask=mask)
        grad_bias += gradient
    partial_sums = tl.sum(grad_bias, 0, keep_dims=True)
    tl.store(column_sums + tl.program_id(1) * WIDTH + columns, partial_sums, mask=columns < WIDTH)


def _count_tiles(inputs: Tensor) -> tuple[int, int]:
    return triton.cdiv(inputs.shape[0], KERNEL_TILING["BLOCK_M"]), triton.cdiv(
        inputs.shape[1], KERNEL_TILING["BLOCK_N"]
    )


@torch.library.custom_op("mcbert::bias_gelu", mutates_args=())
def _run_forward(inputs: Tensor, bias: Tensor) -> Tensor:
    output = inputs.new_empty(inputs.shape)
    row_tile_count, column_tile_count = _count_tiles(inputs)
    _forward_kernel[(row_tile_count * column_tile_count,)](
        inputs.contiguous(), bias, output, *inputs.shape, **KERNEL_TILING
    )
    return output


@torch.library.custom_op("mcbert::bias_gelu_backward", mutates_args=())
def _run_backward(grad_output: Tensor, inputs: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    row_tile_count, column_tile_count = _count_tiles(inputs)
    row_program_count = min(row_tile_count, MAX_BACKWARD_ROW_PROGRAM_COUNT)
    grad_inputs, column_sums = inputs.new_empty(inputs.shape), bias.new_empty(row_program_count, len(bias))
    _backward_kernel[column_tile_count, row_program_count](
        grad_output.contiguous(),
        inputs.contiguous(),
        bias,
        grad_inputs,
        column_sums,
        *inputs.shape,
        **KERNEL_TILING,
    )
    return grad_inputs, column_sums.sum(0)


def _save_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


_run_forward.register_fake(lambda inputs, bias: inputs.new_empty(inputs.shape))
_run_backward.register_fake(lambda _, inputs, bias: (inputs.new_empty(inputs.shape), torch.empty_like(bias)))
_run_forward.register_autograd(
    lambda ctx, grad_output: _run_backward(grad_output, *ctx.saved_tensors), setup_context=_save_context
)


def apply_bias_gelu(inputs: Tensor, bias: Tensor) -> Tensor:
    """Return GELU(`inputs` [..., width] + fp32 `bias` [width]) in the dtype of `inputs`."""
    output: Tensor = _run_forward(inputs.reshape(-1, inputs.shape[-1]), bias)
    return output.view(inputs.shape)
