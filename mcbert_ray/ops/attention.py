"""Self-attention within each sequence of a packed batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mcbert_ray.ops.backend import get_backend
from mcbert_ray.ops.dropout import sample_dropout_mask
from mcbert_ray.ops.layout import SequenceLayout

_MAX_MATMUL_LENGTH = 512  # for longer sequences, the full score matrices need too much memory


def compute_attention(
    qkv: Tensor,
    layout: SequenceLayout,
    head_count: int,
    dropout_probability: float = 0.0,
    window_radius: int | None = None,
) -> Tensor:
    """Map `qkv` [token_count, 3 * width] to [token_count, width]. The output at padding is unspecified.

    With `window_radius`, a token attends only to tokens at a distance of at most `window_radius`.
    """
    options = head_count, dropout_probability, window_radius
    if get_backend("attention", qkv) == "triton":
        from mcbert_ray.ops.triton import attention

        return attention.compute_attention(qkv, layout.sequence_bounds, *options)
    masks = layout.padded_masks
    if layout.to_padded_indices is None or layout.from_padded_indices is None:
        return _compute_padded_attention(qkv, masks[0], *options)
    groups = qkv.index_select(0, layout.to_padded_indices).split([mask.numel() for mask in masks])
    group_outputs = [
        _compute_padded_attention(group, mask, *options) for group, mask in zip(groups, masks, strict=True)
    ]
    return torch.cat(group_outputs).index_select(0, layout.from_padded_indices)


def _compute_padded_attention(
    qkv: Tensor, is_real: Tensor, head_count: int, dropout_probability: float, window_radius: int | None
) -> Tensor:
    sequence_count, length = is_real.shape
    qkv_heads = qkv.view(sequence_count, length, 3, head_count, -1)
    query, key, value = (projection.transpose(1, 2) for projection in qkv_heads.unbind(2))
    mask = is_real[:, None]
    if window_radius is not None and window_radius < length:
        positions = torch.arange(length, device=qkv.device)
        distance = (positions[:, None] - positions).abs()
        mask = (mask & (distance <= window_radius)) | (distance == 0)  # a fully masked row gives NaN
    is_short_bf16 = qkv.dtype == torch.bfloat16 and length <= _MAX_MATMUL_LENGTH
    if get_backend("attention", qkv) == "cpu" and (dropout_probability or is_short_bf16):
        output = _compute_matmul_attention(query, key, value, mask, dropout_probability)
    else:
        output = F.scaled_dot_product_attention(query, key, value, mask[:, None], dropout_probability)
    return output.transpose(1, 2).reshape(sequence_count * length, -1)


def _compute_matmul_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout_probability: float
) -> Tensor:
    """Return the attention output, with the shape of `query`, computed with batched matmuls.

    On a CPU, `scaled_dot_product_attention` is several times slower with dropout or bf16.
    """
    sequence_count, head_count, _, head_dim = query.shape
    bias = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
    bias = bias.repeat_interleave(head_count, 0)
    scores = torch.baddbmm(bias, query.flatten(0, 1), key.flatten(0, 1).mT, alpha=head_dim**-0.5)
    weights, value = scores.softmax(-1), value.flatten(0, 1)
    if dropout_probability:
        keep_mask, scale = sample_dropout_mask(scores, dropout_probability)
        weights, value = weights * keep_mask, value * scale
    return torch.bmm(weights, value).view(sequence_count, head_count, -1, head_dim)
