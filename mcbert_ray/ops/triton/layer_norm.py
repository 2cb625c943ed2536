"""LayerNorm, optionally after a bias, dropout and a residual connection: one kernel per pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from mcbert_ray.ops.triton.dropout import get_dropout_constants, sample_dropout_keys

KERNEL_TILINGS = {"forward": (2048, 4), "backward": (2048, 4)}  # (elements per tile, num_warps)
MIN_BACKWARD_ROWS_PER_PROGRAM = 8  # each program writes one set of partial column sums
MAX_BACKWARD_PROGRAM_COUNT = 1024


@triton.jit
def _load_keep_mask(dropout_keys, rows, columns, row_count, threshold, WIDTH: tl.constexpr):
    column_keys = tl.load(dropout_keys + columns, mask=columns < WIDTH)
    return tl.load(dropout_keys + WIDTH + rows, mask=rows < row_count) * column_keys >= threshold


@triton.jit
def _normalize_rows(x, mask, eps, WIDTH: tl.constexpr):
    x_centered = tl.where(mask, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    inverse_std = tl.rsqrt(tl.sum(x_centered * x_centered, 1, keep_dims=True) / WIDTH + eps)
    return x_centered * inverse_std, inverse_std


@triton.jit(do_not_specialize=["row_count", "threshold"])
def _forward_kernel(
    inputs, weight, bias, input_bias, residual, dropout_keys, output, pre_norm, row_count, eps, threshold,
    keep_scale,
    WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    columns = tl.arange(0, BLOCK_N)[None, :]
    offsets, mask = rows * WIDTH + columns, (rows < row_count) & (columns < WIDTH)
    x = tl.load(inputs + offsets, mask=mask, other=0.0).to(tl.float32)
    if residual is not None:
        x += tl.load(input_bias + columns, mask=columns < WIDTH, other=0.0)
        if dropout_keys is not None:
            is_kept = _load_keep_mask(dropout_keys, rows, columns, row_count, threshold, WIDTH)
            x = tl.where(is_kept, x * keep_scale, 0.0)
        # The sum is rounded before normalization, since the backward pass renormalizes the stored sum.
        rounded_sum = (x + tl.load(residual + offsets, mask=mask, other=0.0)).to(pre_norm.dtype.element_ty)
        tl.store(pre_norm + offsets, rounded_sum, mask=mask)
        x = rounded_sum.to(tl.float32)
    x, _ = _normalize_rows(x, mask, eps, WIDTH)
    x *= tl.load(weight + columns, mask=columns < WIDTH)
    if bias is not None:
        x += tl.load(bias + columns, mask=columns < WIDTH)
    tl.store(output + offsets, x.to(output.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["row_count", "threshold"])
def _backward_kernel(
    grad_output, pre_norm, weight, dropout_keys, grad_pre_norm, grad_inputs, column_sums, row_count, eps,
    threshold, keep_scale,
    WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    """Write each program's partial gradients of `weight`, `bias` and `input_bias` to `column_sums`."""
    columns = tl.arange(0, BLOCK_N)[None, :]
    weights = tl.load(weight + columns, mask=columns < WIDTH, other=0.0)
    grad_weight = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    grad_bias = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    grad_input_bias = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first_row_index in tl.range(
        tl.program_id(0) * BLOCK_M, row_count, tl.num_programs(0) * BLOCK_M, num_stages=3
    ):
        rows = (first_row_index + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
        offsets, mask = rows * WIDTH + columns, (rows < row_count) & (columns < WIDTH)
        x = tl.load(pre_norm + offsets, mask=mask, other=0.0).to(tl.float32)
        gradient = tl.load(grad_output + offsets, mask=mask, other=0.0).to(tl.float32)
        x_hat, inverse_std = _normalize_rows(x, mask, eps, WIDTH)
        grad_weight += gradient * x_hat
        grad_bias += gradient
        gradient *= weights
        mean = tl.sum(gradient, 1, keep_dims=True) / WIDTH
        projection = tl.sum(gradient * x_hat, 1, keep_dims=True) / WIDTH
        gradient = tl.where(mask, (gradient - mean - x_hat * projection) * inverse_std, 0.0)
        tl.store(grad_pre_norm + offsets, gradient.to(grad_pre_norm.dtype.element_ty), mask=mask)
        if dropout_keys is not None:
            is_kept = _load_keep_mask(dropout_keys, rows, columns, row_count, threshold, WIDTH)
            gradient = tl.where(is_kept, gradient * keep_scale, 0.0)
            tl.store(grad_inputs + offsets, gradient.to(grad_inputs.dtype.element_ty), mask=mask)
        grad_input_bias += gradient
    sums_ptr = column_sums + tl.program_id(0) * (3 * WIDTH) + columns
    tl.store(sums_ptr, tl.sum(grad_weight, 0, keep_dims=True), mask=columns < WIDTH)
    tl.store(sums_ptr + WIDTH, tl.sum(grad_bias, 0, keep_dims=True), mask=columns < WIDTH)
    tl.store(sums_ptr + 2 * WIDTH, tl.sum(grad_input_bias, 0, keep_dims=True), mask=columns < WIDTH)


def _get_tiling(width: int, pass_name: str) -> dict[str, int]:
    padded_width = triton.next_power_of_2(width)
    tile_element_count, num_warps = KERNEL_TILINGS[pass_name]
    num_warps = min(16, num_warps * max(1, padded_width // tile_element_count))
    return {
        "WIDTH": width,
        "BLOCK_N": padded_width,
        "BLOCK_M": max(1, tile_element_count // padded_width),
        "num_warps": num_warps,
    }


@torch.library.custom_op("mcbert::layer_norm", mutates_args=())
def _run_forward(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    input_bias: Tensor | None,
    residual: Tensor | None,
    dropout_keys: Tensor | None,
    eps: float,
    dropout_probability: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Return the output and `pre_norm`, the sum before normalization, which is empty without `residual`."""
    outputs = _allocate_outputs(inputs, weight, bias, input_bias, residual, dtype)
    residual = None if residual is None else residual.contiguous()
    tiling = _get_tiling(inputs.shape[1], "forward")
    _forward_kernel[(triton.cdiv(len(inputs), tiling["BLOCK_M"]),)](
        *(inputs.contiguous(), weight, bias, input_bias, residual, dropout_keys, *outputs),
        *(len(inputs), eps, *get_dropout_constants(dropout_probability)),
        **tiling,
    )
    return outputs


def _allocate_outputs(inputs: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    _, _, _, residual, *_, dtype = arguments
    return inputs.new_empty(inputs.shape, dtype=dtype), inputs.new_empty(
        0 if residual is None else inputs.shape
    )


@torch.library.custom_op("mcbert::layer_norm_backward", mutates_args=())
def _run_backward(
    grad_output: Tensor,
    pre_norm: Tensor,
    weight: Tensor,
    dropout_keys: Tensor | None,
    eps: float,
    dropout_probability: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `pre_norm`, of the inputs (empty without dropout), and of the parameters.

    The parameter gradients are [3, width]: `weight`, `bias` and `input_bias`.
    """
    grad_pre_norm, grad_inputs, grad_parameters = _allocate_gradients(
        grad_output, pre_norm, weight, dropout_keys
    )
    tiling = _get_tiling(pre_norm.shape[1], "backward")
    rows_per_program = max(tiling["BLOCK_M"], MIN_BACKWARD_ROWS_PER_PROGRAM)
    program_count = min(triton.cdiv(len(pre_norm), rows_per_program), MAX_BACKWARD_PROGRAM_COUNT)
    column_sums = grad_parameters.new_empty(program_count, *grad_parameters.shape)
    _backward_kernel[(program_count,)](
        *(grad_output.contiguous(), pre_norm.contiguous(), weight, dropout_keys, grad_pre_norm, grad_inputs),
        *(column_sums, len(pre_norm), eps, *get_dropout_constants(dropout_probability)),
        **tiling,
    )
    return grad_pre_norm, grad_inputs, torch.sum(column_sums, 0, out=grad_parameters)


def _allocate_gradients(
    grad_output: Tensor, pre_norm: Tensor, weight: Tensor, dropout_keys: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    grad_inputs = pre_norm.new_empty(0 if dropout_keys is None else pre_norm.shape)
    return pre_norm.new_empty(pre_norm.shape), grad_inputs, weight.new_empty(3, pre_norm.shape[1])


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    norm_inputs, weight, bias, _, residual, dropout_keys, *ctx.options, _ = inputs
    ctx.has_bias, ctx.has_residual = bias is not None, residual is not None
    ctx.save_for_backward(output[1] if ctx.has_residual else norm_inputs, weight, dropout_keys)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _compute_gradients(ctx: Any, grad_output: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    pre_norm, weight, dropout_keys = ctx.saved_tensors
    grad_pre_norm, grad_inputs, grad_parameters = _run_backward(
        grad_output, pre_norm, weight, dropout_keys, *ctx.options
    )
    return (
        grad_pre_norm if dropout_keys is None else grad_inputs,
        grad_parameters[0],
        grad_parameters[1] if ctx.has_bias else None,
        *((grad_parameters[2], grad_pre_norm) if ctx.has_residual else (None, None)),
        *[None] * 4,
    )


_run_forward.register_fake(_allocate_outputs)
_run_backward.register_fake(_allocate_gradients)
_run_forward.register_autograd(_compute_gradients, setup_context=_save_context)


def apply_layer_norm(inputs: Tensor, norm: nn.LayerNorm, dtype: torch.dtype) -> Tensor:
    """Normalize `inputs` [..., width] with the parameters of `norm`, and return the result in `dtype`."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    output: Tensor = _run_forward(rows, norm.weight, norm.bias, None, None, None, norm.eps, 0.0, dtype)[0]
    return output.view(inputs.shape)


def apply_add_norm(
    inputs: Tensor, input_bias: Tensor, residual: Tensor, norm: nn.LayerNorm, dropout_probability: float
) -> Tensor:
    """Return `norm(residual + dropout(inputs + input_bias))` for `inputs` [token_count, width]."""
    dropout_keys = sample_dropout_keys(
        (inputs.shape[1] + inputs.shape[0],), dropout_probability, inputs.device
    )
    tensors = inputs, norm.weight, norm.bias, input_bias, residual, dropout_keys
    output: Tensor = _run_forward(*tensors, norm.eps, dropout_probability, inputs.dtype)[0]
    return output
