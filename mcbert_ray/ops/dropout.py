"""Dropout. `torch.manual_seed` seeds every backend."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mcbert_ray.ops.backend import get_backend

_UINT16_VALUE_COUNT = 2**16


def apply_dropout(inputs: Tensor, probability: float) -> Tensor:
    """Return `inputs` with each element zeroed with `probability`, rescaled to preserve the expectation."""
    if probability and get_backend("dropout", inputs) == "cpu":
        keep_mask, scale = sample_dropout_mask(inputs, probability)
        return inputs * keep_mask * scale
    return F.dropout(inputs, probability)


def add_dropout(residual: Tensor, inputs: Tensor, probability: float) -> Tensor:
    """Return `residual + apply_dropout(inputs, probability)`."""
    if probability and get_backend("dropout", inputs) == "cpu":
        keep_mask, scale = sample_dropout_mask(inputs, probability)
        return torch.add(residual, inputs * keep_mask, alpha=scale)
    return residual + F.dropout(inputs, probability)


def sample_dropout_mask(inputs: Tensor, probability: float) -> tuple[Tensor, float]:
    """Return a 0/1 CPU mask with the shape and dtype of `inputs`, and the scale of the kept elements.

    Each mask element is 0 with `probability`.
    Thresholding 16 random bits per element is ten times faster than `torch.bernoulli`.
    """
    threshold = round(probability * _UINT16_VALUE_COUNT)
    random_bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-inputs.numel() // 4))
    is_kept = random_bits.view(np.uint16)[: inputs.numel()] >= threshold
    keep_mask = torch.from_numpy(is_kept.view(np.uint8)).view(inputs.shape).to(inputs.dtype)
    return keep_mask, _UINT16_VALUE_COUNT / (_UINT16_VALUE_COUNT - threshold)
