"""Summed cross-entropy in fp32. On a GPU, `torch.compile` fuses the reference."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mcbert_ray.ops import IGNORE_INDEX
from mcbert_ray.ops.backend import get_backend, get_chunk_size


def sum_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the summed loss of `logits` [row_count, class_count] against `targets` [row_count].

    Rows whose target is `IGNORE_INDEX` are skipped.
    """
    is_chunked = get_backend("cross_entropy", logits) == "cpu"
    loss: Tensor = (ChunkedCrossEntropy.apply if is_chunked else _compute_reference_loss)(logits, targets)
    return loss


def _compute_reference_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, ignore_index=IGNORE_INDEX, reduction="sum")


class ChunkedCrossEntropy(torch.autograd.Function):
    """Cross-entropy over row chunks that fit in the CPU cache. Saves no fp32 copy of the logits."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor) -> Tensor:
        context.save_for_backward(logits, targets)
        chunk_size = get_chunk_size(logits)
        chunk_losses = map(_compute_reference_loss, logits.split(chunk_size), targets.split(chunk_size))
        return torch.stack(list(chunk_losses)).sum()

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        logits, targets = context.saved_tensors
        grad_logits = torch.empty_like(logits)
        row_weights = (targets[:, None] != IGNORE_INDEX) * grad_outputs[0]
        tensors = grad_logits, logits, targets[:, None].clamp(min=0), row_weights
        chunks = zip(*(tensor.split(get_chunk_size(logits)) for tensor in tensors), strict=True)
        for grad_chunk, chunk_logits, chunk_targets, chunk_weights in chunks:
            probabilities = chunk_logits.softmax(1, dtype=torch.float32)
            grad_chunk.copy_(probabilities.mul_(chunk_weights).scatter_add_(1, chunk_targets, -chunk_weights))
        return grad_logits, None
