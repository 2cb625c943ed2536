"""Dropout masks that a kernel recomputes instead of storing.

Each row and each column gets a random odd 32-bit key. The product of two keys is uniform over the odd int32
values, and an element is kept where that product is at least a threshold: one multiplication per element.
"""

import torch
from torch import Tensor


def sample_dropout_keys(shape: tuple[int, ...], probability: float, device: torch.device) -> Tensor | None:
    """Return odd int32 keys of `shape` from the default generator, or None if `probability` is 0."""
    if not probability:
        return None
    return torch.randint(-(2**30), 2**30, shape, dtype=torch.int32, device=device) * 2 + 1


def get_dropout_constants(probability: float) -> tuple[int, float]:
    """Return the key product threshold for dropout `probability`, and the scale of the kept elements."""
    return int(probability * 2**32) - 2**31, 1 / (1 - probability)
