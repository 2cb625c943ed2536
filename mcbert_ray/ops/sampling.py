"""Exact sampling without replacement from a softmax over a large vocabulary.

Each iteration samples a block of ids by its probability mass, samples an id inside that block, and masks the
id. An iteration reads a few hundred logits rather than the whole row, and needs two uniform random numbers.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mcbert_ray.ops.backend import get_backend, get_chunk_size

BLOCK_SIZE = 128
UNIFORMS_PER_SAMPLE = 2
_MAX_UNSHIFTED_LOGSUMEXP = 60  # exp(x) overflows or underflows fp32 at |x| of about 88


def sample_without_replacement(logits: Tensor, uniform_noise: Tensor) -> Tensor:
    """Return distinct ids [row_count, sample_count], sampled from `logits` [row_count, vocab_size].

    The logits of the sampled ids are set to -inf in place. An id whose logit is -inf is never sampled.
    `vocab_size` is a multiple of `BLOCK_SIZE`. `uniform_noise` is [row_count, 2 * sample_count] on [0, 1).
    """
    if get_backend("sampling", logits) == "triton":
        from mcbert_ray.ops.triton import sampling

        return sampling.sample_without_replacement(logits, uniform_noise, BLOCK_SIZE)
    row_count = len(logits)
    block_logsumexp = _compute_block_logsumexp(logits.view(row_count, -1, BLOCK_SIZE))
    row_block_offsets = torch.arange(row_count, device=logits.device)[:, None] * block_logsumexp.shape[1]
    blocks, sampled_ids = logits.view(-1, BLOCK_SIZE), []
    noise_by_sample = uniform_noise.view(row_count, -1, UNIFORMS_PER_SAMPLE, 1).permute(1, 2, 0, 3).double()
    for block_noise, offset_noise in noise_by_sample:
        block_indices = sample_categorical(block_logsumexp, block_noise)
        block_logits = blocks.index_select(0, (row_block_offsets + block_indices).flatten()).float()
        offsets = sample_categorical(block_logits, offset_noise)
        sampled_ids.append(block_indices * BLOCK_SIZE + offsets)
        exclude_ids(logits, sampled_ids[-1])
        block_logits.scatter_(1, offsets, -torch.inf)
        block_logsumexp.scatter_(1, block_indices, block_logits.logsumexp(1, keepdim=True))
    return torch.cat(sampled_ids, 1)


def sample_categorical(logits: Tensor, uniform_noise: Tensor) -> Tensor:
    """Return indices [row_count, sample_count], sampled from `logits` [row_count, class_count].

    Sampling is with replacement, by inverse CDF. `uniform_noise` is [row_count, sample_count] on [0, 1).
    """
    # Integer addition is associative, so a parallel prefix sum never assigns probability to an excluded id.
    integer_cdf = logits.softmax(1).mul_(2**30).int().cumsum(1, dtype=torch.int32)
    thresholds = (uniform_noise * integer_cdf[:, -1:]).int()
    # The clamp applies only to non-finite logits, for which the optimizer step is skipped.
    return torch.searchsorted(integer_cdf, thresholds, right=True).clamp_(max=logits.shape[1] - 1)


def pad_to_blocks(tensor: Tensor, padding_value: float, dim: int = -1) -> Tensor:
    """Return `tensor`, padded with `padding_value` along `dim` to a multiple of `BLOCK_SIZE`.

    `dim` is -1, or 0 for a matrix.
    """
    padding_count = -tensor.shape[dim] % BLOCK_SIZE
    pad_widths = (0, padding_count) if dim == -1 else (0, 0, 0, padding_count)
    return F.pad(tensor, pad_widths, value=padding_value) if padding_count else tensor


def exclude_ids(logits: Tensor, ids: Tensor) -> Tensor:
    """Set `logits` [row_count, vocab_size] to -inf at `ids`, one per row, in place, and return `logits`.

    On a CPU, `scatter_` would convert the entire `logits` tensor to fp32.
    """
    row_starts = torch.arange(0, logits.numel(), logits.shape[1], device=logits.device)
    logits.view(-1).index_fill_(0, row_starts + ids.flatten(), -torch.inf)
    return logits


def _compute_block_logsumexp(blocks: Tensor) -> Tensor:
    if get_backend("sampling", blocks) == "cpu":
        # Subtracting the maximum dominates the cost, and is needed only if exp() can overflow or underflow.
        chunks = blocks.split(get_chunk_size(blocks))
        block_logsumexp = torch.cat(
            [chunk.to(torch.float32, copy=True).exp_().sum(-1) for chunk in chunks]
        ).log_()
        if block_logsumexp.abs().max() < _MAX_UNSHIFTED_LOGSUMEXP:
            return block_logsumexp
    return blocks.float().logsumexp(-1)
