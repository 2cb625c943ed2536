"""Variable-length self-attention on packed QKV, with dropout and a sliding window.

A program processes consecutive tokens across sequence boundaries, so short sequences share a tile and the
launch grid depends only on the token count. The attention mask is symmetric, so all three kernels loop over
the same token ranges.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mcbert_ray.ops.triton.dropout import get_dropout_constants, sample_dropout_keys


class Tiling(NamedTuple):
    block_size: int  # tokens per program
    step_size: int  # tokens per loop iteration
    num_warps: int
    num_stages: int


KERNEL_TILINGS = {
    "forward": Tiling(64, 64, 4, 3),
    "query": Tiling(64, 64, 4, 3),
    "key_value": Tiling(64, 64, 4, 3),
}
NARROW_STEP_SIZE = 32  # the `step_size` for a `window_radius` up to 32, which masks most of a larger tile
MAX_HEAD_DIM = 128
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load_tile(base_ptr, tokens, load_limit, STRIDE: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """Return the rows at `tokens`. `load_limit` is the token count, or None if no row mask is needed."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    pointers, mask = base_ptr + tokens[:, None].to(tl.int64) * STRIDE + dims, dims < DIM
    if load_limit is not None:
        mask = mask & (tokens[:, None] < load_limit)
    return (
        tl.load(pointers)
        if load_limit is None and DIM == BLOCK_D
        else tl.load(pointers, mask=mask, other=0.0)
    )


@triton.jit
def _load_vector(base_ptr, tokens, load_limit):
    return (
        tl.load(base_ptr + tokens)
        if load_limit is None
        else tl.load(base_ptr + tokens, mask=tokens < load_limit, other=0)
    )


@triton.jit
def _store_tile(base_ptr, tile, tokens, token_count, STRIDE: tl.constexpr, DIM: tl.constexpr):
    dims = tl.arange(0, tile.shape[1])[None, :]
    mask = (tokens[:, None] < token_count) & (dims < DIM)
    tl.store(
        base_ptr + tokens[:, None].to(tl.int64) * STRIDE + dims, tile.to(base_ptr.dtype.element_ty), mask=mask
    )


@triton.jit
def _load_range(bounds, tokens, token_count, WINDOW: tl.constexpr):
    """Return the start and end of the range that each of `tokens` attends to. Both are non-decreasing."""
    tokens = tl.minimum(tokens, token_count - 1)
    starts, ends = tl.load(bounds + 2 * tokens), tl.load(bounds + 2 * tokens + 1)
    if WINDOW >= 0:
        starts, ends = tl.maximum(starts, tokens - WINDOW), tl.minimum(ends, tokens + WINDOW + 1)
    return starts, ends


@triton.jit
def _load_ranges(
    bounds, first_token_index, token_count, WINDOW: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr
):
    """Return a block's token ranges and their intersection, then the bounds of their `STEP`-aligned union."""
    starts, ends = _load_range(bounds, first_token_index + tl.arange(0, BLOCK), token_count, WINDOW)
    loop_start, intersection_end = _load_range(bounds, first_token_index, token_count, WINDOW)
    intersection_start, loop_end = _load_range(bounds, first_token_index + BLOCK - 1, token_count, WINDOW)
    return (starts, ends, intersection_start, intersection_end), loop_start // STEP * STEP, loop_end


@triton.jit
def _mask_scores(scores, first_token_index, ranges):
    """Return `scores` [BLOCK, STEP] with -inf outside each row's range. Column 0 is `first_token_index`."""
    starts, ends, intersection_start, intersection_end = ranges
    if (first_token_index < intersection_start) | (first_token_index + scores.shape[1] > intersection_end):
        distances = tl.arange(0, scores.shape[1])[None, :] + (first_token_index - starts)[:, None]
        is_inside = distances.to(tl.uint32) < (ends - starts).to(tl.uint32)[:, None]
        scores = tl.where(is_inside, scores, float("-inf"))
    return scores


@triton.jit(do_not_specialize=["threshold"])
def _forward_kernel(
    qkv, output, logsumexp, bounds, dropout_keys, token_count, load_limit, threshold, keep_scale,
    HEAD_COUNT: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, WINDOW: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = HEAD_COUNT * DIM
    SCALE: tl.constexpr = DIM**-0.5 * LOG2_E
    first_row_index, head_index = tl.program_id(0) * BLOCK, tl.program_id(1)
    rows = first_row_index + tl.arange(0, BLOCK)
    ranges, loop_start, loop_end = _load_ranges(bounds, first_row_index, token_count, WINDOW, BLOCK, STEP)
    qkv += head_index * DIM
    query = _load_tile(qkv, rows, load_limit, 3 * WIDTH, DIM, BLOCK_D)
    if dropout_keys is not None:
        row_keys = _load_vector(dropout_keys + head_index * token_count, rows, load_limit)
    zero = keep_scale * 0  # with a literal 0, `tl.where` compiles to a slower select on packed 16-bit values
    row_max = tl.full([BLOCK], -1e30, tl.float32)
    row_sum = tl.zeros([BLOCK], tl.float32)
    accumulator = tl.zeros([BLOCK, BLOCK_D], tl.float32)
    for first_column_index in range(loop_start, loop_end, STEP):
        columns = tl.multiple_of(first_column_index, STEP) + tl.arange(0, STEP)
        key = _load_tile(qkv + WIDTH, columns, load_limit, 3 * WIDTH, DIM, BLOCK_D)
        value = _load_tile(qkv + 2 * WIDTH, columns, load_limit, 3 * WIDTH, DIM, BLOCK_D)
        scores = _mask_scores(tl.dot(query, tl.trans(key)), first_column_index, ranges)
        new_row_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_row_max[:, None])
        rescale_factor = tl.exp2(row_max - new_row_max)
        row_sum, row_max = row_sum * rescale_factor + tl.sum(weights, 1), new_row_max
        if dropout_keys is not None:
            column_keys = _load_vector(
                dropout_keys + (HEAD_COUNT + head_index) * token_count, columns, load_limit
            )
            weights = tl.where(row_keys[:, None] * column_keys[None, :] >= threshold, weights, zero)
        accumulator = tl.dot(weights.to(value.dtype), value, accumulator * rescale_factor[:, None])
    accumulator *= (keep_scale / row_sum)[:, None]
    _store_tile(output + head_index * DIM, accumulator, rows, token_count, WIDTH, DIM)
    tl.store(logsumexp + head_index * token_count + rows, row_max + tl.log2(row_sum), mask=rows < token_count)


@triton.jit(do_not_specialize=["threshold"])
def _query_kernel(
    qkv, output, grad_output, logsumexp, delta, grad_qkv, bounds, dropout_keys, token_count, load_limit,
    threshold, keep_scale,
    HEAD_COUNT: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, WINDOW: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Compute the query gradient, and `delta`, the row sums of output * grad_output, for the key gradient."""
    WIDTH: tl.constexpr = HEAD_COUNT * DIM
    SCALE: tl.constexpr = DIM**-0.5
    first_row_index, head_index = tl.program_id(0) * BLOCK, tl.program_id(1)
    rows = first_row_index + tl.arange(0, BLOCK)
    ranges, loop_start, loop_end = _load_ranges(bounds, first_row_index, token_count, WINDOW, BLOCK, STEP)
    qkv += head_index * DIM
    query = _load_tile(qkv, rows, load_limit, 3 * WIDTH, DIM, BLOCK_D)
    grad_rows = _load_tile(grad_output + head_index * DIM, rows, load_limit, WIDTH, DIM, BLOCK_D)
    output_rows = _load_tile(output + head_index * DIM, rows, load_limit, WIDTH, DIM, BLOCK_D)
    row_delta = tl.sum(grad_rows.to(tl.float32) * output_rows.to(tl.float32), 1) / keep_scale
    tl.store(delta + head_index * token_count + rows, row_delta, mask=rows < token_count)
    row_logsumexp = _load_vector(logsumexp + head_index * token_count, rows, load_limit)
    if dropout_keys is not None:
        row_keys = _load_vector(dropout_keys + head_index * token_count, rows, load_limit)
    accumulator = tl.zeros([BLOCK, BLOCK_D], tl.float32)
    for first_column_index in range(loop_start, loop_end, STEP):
        columns = tl.multiple_of(first_column_index, STEP) + tl.arange(0, STEP)
        key = _load_tile(qkv + WIDTH, columns, load_limit, 3 * WIDTH, DIM, BLOCK_D)
        value = _load_tile(qkv + 2 * WIDTH, columns, load_limit, 3 * WIDTH, DIM, BLOCK_D)
        scores = _mask_scores(tl.dot(query, tl.trans(key)), first_column_index, ranges)
        weights = tl.exp2(scores * (SCALE * LOG2_E) - row_logsumexp[:, None])
        grad_weights = tl.dot(grad_rows, tl.trans(value))
        if dropout_keys is not None:
            column_keys = _load_vector(
                dropout_keys + (HEAD_COUNT + head_index) * token_count, columns, load_limit
            )
            grad_weights = tl.where(row_keys[:, None] * column_keys[None, :] >= threshold, grad_weights, 0.0)
        accumulator = tl.dot((weights * (grad_weights - row_delta[:, None])).to(key.dtype), key, accumulator)
    _store_tile(
        grad_qkv + head_index * DIM, accumulator * (SCALE * keep_scale), rows, token_count, 3 * WIDTH, DIM
    )


@triton.jit(do_not_specialize=["threshold"])
def _key_value_kernel(
    qkv, grad_output, logsumexp, delta, grad_qkv, bounds, dropout_keys, token_count, load_limit, threshold,
    keep_scale,
    HEAD_COUNT: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, WINDOW: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Compute the key and value gradients, from transposed scores [key columns, query rows]."""
    WIDTH: tl.constexpr = HEAD_COUNT * DIM
    SCALE: tl.constexpr = DIM**-0.5
    first_column_index, head_index = tl.program_id(0) * BLOCK, tl.program_id(1)
    columns = first_column_index + tl.arange(0, BLOCK)
    ranges, loop_start, loop_end = _load_ranges(bounds, first_column_index, token_count, WINDOW, BLOCK, STEP)
    qkv += head_index * DIM
    key = _load_tile(qkv + WIDTH, columns, load_limit, 3 * WIDTH, DIM, BLOCK_D)
    value = _load_tile(qkv + 2 * WIDTH, columns, load_limit, 3 * WIDTH, DIM, BLOCK_D)
    if dropout_keys is not None:
        column_keys = _load_vector(
            dropout_keys + (HEAD_COUNT + head_index) * token_count, columns, load_limit
        )
    grad_key = tl.zeros([BLOCK, BLOCK_D], tl.float32)
    grad_value = tl.zeros([BLOCK, BLOCK_D], tl.float32)
    for first_row_index in range(loop_start, loop_end, STEP):
        rows = tl.multiple_of(first_row_index, STEP) + tl.arange(0, STEP)
        query = _load_tile(qkv, rows, load_limit, 3 * WIDTH, DIM, BLOCK_D)
        grad_rows = _load_tile(grad_output + head_index * DIM, rows, load_limit, WIDTH, DIM, BLOCK_D)
        row_logsumexp = _load_vector(logsumexp + head_index * token_count, rows, load_limit)
        row_delta = _load_vector(delta + head_index * token_count, rows, load_limit)
        scores = _mask_scores(tl.dot(key, tl.trans(query)), first_row_index, ranges)
        weights = tl.exp2(scores * (SCALE * LOG2_E) - row_logsumexp[None, :])
        grad_weights = tl.dot(value, tl.trans(grad_rows))
        kept_weights = weights
        if dropout_keys is not None:
            row_keys = _load_vector(dropout_keys + head_index * token_count, rows, load_limit)
            kept_weights = tl.where(column_keys[:, None] * row_keys[None, :] >= threshold, weights, 0.0)
        grad_value = tl.dot(kept_weights.to(query.dtype), grad_rows, grad_value)
        grad_scores = kept_weights * grad_weights - weights * row_delta[None, :]
        grad_key = tl.dot(grad_scores.to(query.dtype), query, grad_key)
    grad_qkv += head_index * DIM
    _store_tile(grad_qkv + WIDTH, grad_key * (SCALE * keep_scale), columns, token_count, 3 * WIDTH, DIM)
    _store_tile(grad_qkv + 2 * WIDTH, grad_value * keep_scale, columns, token_count, 3 * WIDTH, DIM)


def _launch_kernel(
    kernel: Any,
    tiling: Tiling,
    tensors: tuple[Tensor | None, ...],
    qkv_shape: torch.Size,
    head_count: int,
    dropout_probability: float,
    window_radius: int | None,
) -> None:
    token_count, head_dim = qkv_shape[0], qkv_shape[1] // (3 * head_count)
    if head_dim > MAX_HEAD_DIM:
        raise ValueError(f"head_dim is {head_dim}, but the attention kernel supports at most {MAX_HEAD_DIM}")
    if window_radius is not None and window_radius <= NARROW_STEP_SIZE:
        tiling = tiling._replace(step_size=NARROW_STEP_SIZE)
    kernel[triton.cdiv(token_count, tiling.block_size), head_count](
        *tensors,
        token_count,
        token_count if token_count % max(tiling.block_size, tiling.step_size) else None,
        *get_dropout_constants(dropout_probability),
        HEAD_COUNT=head_count,
        DIM=head_dim,
        BLOCK_D=max(16, triton.next_power_of_2(head_dim)),
        WINDOW=-1 if window_radius is None else window_radius,
        BLOCK=tiling.block_size,
        STEP=tiling.step_size,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
    )


@torch.library.custom_op("mcbert::attention", mutates_args=())
def _run_forward(
    qkv: Tensor,
    bounds: Tensor,
    dropout_keys: Tensor | None,
    head_count: int,
    dropout_probability: float,
    window_radius: int | None,
) -> tuple[Tensor, Tensor]:
    output, logsumexp = _allocate_outputs(qkv, bounds, dropout_keys, head_count)
    tensors = qkv.contiguous(), output, logsumexp, bounds, dropout_keys
    options = qkv.shape, head_count, dropout_probability, window_radius
    _launch_kernel(_forward_kernel, KERNEL_TILINGS["forward"], tensors, *options)
    return output, logsumexp


def _allocate_outputs(
    qkv: Tensor, bounds: Tensor, dropout_keys: Tensor | None, head_count: int, *_: Any
) -> tuple[Tensor, Tensor]:
    token_count, packed_width = qkv.shape
    logsumexp = qkv.new_empty(head_count, token_count, dtype=torch.float32)
    return qkv.new_empty(token_count, packed_width // 3), logsumexp


@torch.library.custom_op("mcbert::attention_backward", mutates_args=())
def _run_backward(
    grad_output: Tensor,
    qkv: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    bounds: Tensor,
    dropout_keys: Tensor | None,
    head_count: int,
    dropout_probability: float,
    window_radius: int | None,
) -> Tensor:
    qkv, grad_qkv = qkv.contiguous(), qkv.new_empty(qkv.shape)
    tensors = grad_output.contiguous(), logsumexp, torch.empty_like(logsumexp), grad_qkv, bounds, dropout_keys
    options = qkv.shape, head_count, dropout_probability, window_radius
    _launch_kernel(_query_kernel, KERNEL_TILINGS["query"], (qkv, output, *tensors), *options)
    _launch_kernel(_key_value_kernel, KERNEL_TILINGS["key_value"], (qkv, *tensors), *options)
    return grad_qkv


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    qkv, bounds, dropout_keys, *ctx.options = inputs
    ctx.save_for_backward(qkv, *output, bounds, dropout_keys)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _compute_gradients(ctx: Any, grad_output: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    return _run_backward(grad_output, *ctx.saved_tensors, *ctx.options), *[None] * 5


_run_forward.register_fake(_allocate_outputs)
_run_backward.register_fake(lambda grad_output, qkv, *_: qkv.new_empty(qkv.shape))
_run_forward.register_autograd(_compute_gradients, setup_context=_save_context)


def compute_attention(
    qkv: Tensor, bounds: Tensor, head_count: int, dropout_probability: float, window_radius: int | None
) -> Tensor:
    """Map 16-bit `qkv` [token_count, 3 * width] to [token_count, width]. See `SequenceLayout`."""
    dropout_keys = sample_dropout_keys((2, head_count, qkv.shape[0]), dropout_probability, qkv.device)
    options = head_count, dropout_probability, window_radius
    output: Tensor = _run_forward(qkv, bounds, dropout_keys, *options)[0]
    return output
