"""LayerNorm with fp32 parameters and statistics, on inputs of any dtype."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mcbert_ray.ops.backend import get_backend
from mcbert_ray.ops.dropout import add_dropout
from mcbert_ray.ops.linear import apply_linear


def apply_layer_norm(inputs: Tensor, norm: nn.LayerNorm, dtype: torch.dtype) -> Tensor:
    """Normalize `inputs` [..., width] with the parameters of `norm`, and return the result in `dtype`."""
    backend = get_backend("layer_norm", inputs)
    if backend == "triton":
        from mcbert_ray.ops.triton import layer_norm

        return layer_norm.apply_layer_norm(inputs, norm, dtype)
    # Only the CPU kernel accepts 16-bit inputs with fp32 parameters.
    inputs = inputs if backend == "cpu" else inputs.float()
    return F.layer_norm(inputs, norm.normalized_shape, norm.weight, norm.bias, norm.eps).to(dtype)


def apply_linear_add_norm(
    inputs: Tensor, linear: nn.Linear, residual: Tensor, norm: nn.LayerNorm, dropout_probability: float
) -> Tensor:
    """Return `norm(residual + dropout(linear(inputs)))`, the output of a BERT sublayer.

    `inputs` is [token_count, in_features]; `residual` and the result are [token_count, width].
    """
    if get_backend("linear_add_norm", inputs) == "triton":
        from mcbert_ray.ops.triton.layer_norm import apply_add_norm

        projection = apply_linear(inputs, linear.weight)
        return apply_add_norm(projection, linear.bias, residual, norm, dropout_probability)
    projection = apply_linear(inputs, linear.weight, linear.bias)
    return apply_layer_norm(add_dropout(residual, projection, dropout_probability), norm, inputs.dtype)
