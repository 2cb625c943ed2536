"""Sampling without replacement: one warp computes a row's per-block logsumexp and all of its samples."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _compute_logsumexp(logits, AXIS: tl.constexpr):
    max_logit = tl.maximum(tl.max(logits, AXIS), -1e30)
    return max_logit + tl.log(tl.sum(tl.exp(logits - tl.expand_dims(max_logit, AXIS)), AXIS))


@triton.jit
def _sample_index(logits, uniform_noise):
    """Return an index sampled from `logits` by inverse CDF at `uniform_noise`.

    The CDF is an integer tensor, so rounding never assigns probability to an excluded index.
    """
    weights = tl.exp(logits - tl.max(logits, 0))
    integer_cdf = tl.cumsum((weights * (2**30 / tl.sum(weights, 0))).to(tl.int32), 0)
    total_mass = tl.max(integer_cdf, 0)
    threshold = tl.minimum((uniform_noise * total_mass).to(tl.int32), total_mass - 1)
    return tl.sum((integer_cdf <= threshold).to(tl.int32), 0)


@triton.jit(do_not_specialize=["block_count", "sample_count"])
def _sample_kernel(
    logits, uniform_noise, logsumexp_buffer, sampled_ids, block_count, sample_count,
    PADDED_BLOCK_COUNT: tl.constexpr, BLOCK: tl.constexpr, BLOCKS_PER_STEP: tl.constexpr,
):  # fmt: skip
    row_index, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits += row_index * block_count * BLOCK
    logsumexp_buffer += row_index * PADDED_BLOCK_COUNT
    for first_block_index in range(0, block_count, BLOCKS_PER_STEP):
        step_block_indices = first_block_index + tl.arange(0, BLOCKS_PER_STEP)
        is_inside = step_block_indices < block_count
        tile = tl.load(
            logits + step_block_indices[:, None] * BLOCK + offsets[None, :], is_inside[:, None], 0.0
        )
        tl.store(
            logsumexp_buffer + step_block_indices, _compute_logsumexp(tile.to(tl.float32), 1), mask=is_inside
        )
    tl.debug_barrier()
    block_indices = tl.arange(0, PADDED_BLOCK_COUNT)
    block_logsumexp = tl.load(
        logsumexp_buffer + block_indices, mask=block_indices < block_count, other=float("-inf")
    )
    for sample_index in range(sample_count):
        noise_ptr = uniform_noise + 2 * (row_index * sample_count + sample_index)
        # The two clamps apply only to non-finite logits, for which the optimizer step is skipped.
        block_index = tl.minimum(_sample_index(block_logsumexp, tl.load(noise_ptr)), block_count - 1)
        block_logits = tl.load(logits + block_index * BLOCK + offsets).to(tl.float32)
        offset = tl.minimum(_sample_index(block_logits, tl.load(noise_ptr + 1)), BLOCK - 1)
        tl.store(sampled_ids + row_index * sample_count + sample_index, block_index * BLOCK + offset)
        tl.store(logits + block_index * BLOCK + offset, float("-inf"))
        tl.debug_barrier()  # a later iteration may load this block again
        remaining_logsumexp = _compute_logsumexp(tl.where(offsets == offset, float("-inf"), block_logits), 0)
        block_logsumexp = tl.where(block_indices == block_index, remaining_logsumexp, block_logsumexp)


def sample_without_replacement(logits: Tensor, uniform_noise: Tensor, block_size: int) -> Tensor:
    """Implement `ops.sampling.sample_without_replacement`."""
    row_count, block_count = len(logits), logits.shape[1] // block_size
    padded_block_count = max(2, triton.next_power_of_2(block_count))
    sample_count = uniform_noise.shape[1] // 2
    logsumexp_buffer = logits.new_empty(row_count, padded_block_count, dtype=torch.float32)
    sampled_ids = logits.new_empty(row_count, sample_count, dtype=torch.int64)
    _sample_kernel[(row_count,)](
        *(logits.contiguous(), uniform_noise.contiguous(), logsumexp_buffer, sampled_ids),
        *(block_count, sample_count),
        PADDED_BLOCK_COUNT=padded_block_count,
        BLOCK=block_size,
        BLOCKS_PER_STEP=8,
        num_warps=1,
    )
    return sampled_ids
