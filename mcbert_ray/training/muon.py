"""The update of `torch.optim.Muon`, batched over matrices of one shape.

`torch.optim.Muon` updates the matrices sequentially, and synchronizes with the host to detect fp16 overflow.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

MOMENTUM_FACTOR = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEP_COUNT = 5


class MuonGroup:
    """Muon state for matrices of one shape.

    `weights` and `momentum_buffers` are fp32 [matrix_count, row_count, column_count].
    """

    def __init__(self, matrices: Sequence[Tensor], dtype: torch.dtype) -> None:
        """`dtype` is the compute dtype of the orthogonalization."""
        self.weights = torch.stack([matrix.detach() for matrix in matrices])
        self.momentum_buffers = torch.zeros_like(self.weights)
        self.weight_decay, self._dtype = 0.0, dtype

    def apply_update(
        self,
        gradients: Sequence[Tensor],
        learning_rate: Tensor,
        loss_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
    ) -> None:
        """Update the weights with `gradients / loss_scale`, unless `found_inf` is 1."""
        stacked_gradients = torch.stack(list(gradients))
        if found_inf is not None and loss_scale is not None:
            stacked_gradients = torch.where(
                found_inf > 0, self.momentum_buffers, stacked_gradients / loss_scale
            )
            learning_rate = learning_rate * (1 - found_inf)
        self.momentum_buffers.lerp_(stacked_gradients, 1 - MOMENTUM_FACTOR)
        directions = _orthogonalize_matrices(
            stacked_gradients.lerp_(self.momentum_buffers, MOMENTUM_FACTOR).to(self._dtype)
        )
        # `update_scale` matches the RMS of AdamW's update, so both optimizers use the same learning rate.
        update_scale = 0.2 * math.sqrt(max(stacked_gradients.shape[1:]))
        updates = (self.weights * self.weight_decay).add_(directions, alpha=update_scale)
        self.weights.addcmul_(updates, learning_rate, value=-1)


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return `matrices` [matrix_count, row_count, column_count] with their singular values near 1.

    Each Newton-Schulz step computes `a * x + (b * G + c * G @ G) @ x`, with the Gram matrix `G = x @ x.mT`.
    """
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEP_COUNT):
        gram_matrix = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram_matrix, gram_matrix, gram_matrix, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x
