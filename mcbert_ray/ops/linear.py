"""Linear layers that compute in their input's dtype, regardless of the dtype of their parameters."""

import torch.nn.functional as F
from torch import Tensor

from mcbert_ray.ops.backend import get_backend


def apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Map `inputs` [..., in_features] to [..., out_features] by `weight` [out_features, in_features]."""
    weight = weight.to(inputs.dtype)
    if bias is None:
        return F.linear(inputs, weight)
    if get_backend("linear", inputs) == "cpu":  # a separate addition is faster than addmm
        return F.linear(inputs, weight).add_(bias.to(inputs.dtype))
    return F.linear(inputs, weight, bias.to(inputs.dtype))


def compute_vocabulary_logits(vectors: Tensor, embedding_matrix: Tensor, bias: Tensor) -> Tensor:
    """Return the logits [token_count, vocab_size] of `vectors` [token_count, embedding_size].

    On a GPU, `embedding_matrix` and `bias` are padded: tensor core matmuls need a multiple of 8 columns.
    """
    vocab_size = len(embedding_matrix)
    if vectors.is_cpu or not (padding_count := -vocab_size % 8):
        return apply_linear(vectors, embedding_matrix, bias)
    padded_matrix = F.pad(embedding_matrix.to(vectors.dtype), (0, 0, 0, padding_count))
    return apply_linear(vectors, padded_matrix, F.pad(bias, (0, padding_count)))[:, :vocab_size]


def apply_linear_gelu(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the exact GELU of `apply_linear(inputs, weight, bias)`."""
    if bias is not None and get_backend("linear_gelu", inputs) == "triton":
        from mcbert_ray.ops.triton.gelu import apply_bias_gelu

        return apply_bias_gelu(apply_linear(inputs, weight), bias)
    return F.gelu(apply_linear(inputs, weight, bias))


def apply_gated_gelu(inputs: Tensor) -> Tensor:
    """Return GELU(first half) * second half of `inputs` [token_count, 2 * size]."""
    gelu_inputs, gates = inputs.chunk(2, dim=1)
    if get_backend("gated_gelu", inputs) == "cpu":  # the vectorized kernel needs contiguous input
        gelu_inputs = gelu_inputs.contiguous()
    return F.gelu(gelu_inputs) * gates
