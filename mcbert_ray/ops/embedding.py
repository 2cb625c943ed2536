"""Embedding lookups whose backward pass is deterministic on a GPU too."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_ONE_HOT_ROW_COUNT = 4


def gather_embeddings(embedding_matrix: Tensor, ids: Tensor) -> Tensor:
    """Return the rows of `embedding_matrix` [row_count, embedding_size] at `ids`, of any shape."""
    if ids.is_cuda:
        return gather_without_atomics(embedding_matrix, ids)
    return F.embedding(ids, embedding_matrix)


def gather_without_atomics(embedding_matrix: Tensor, ids: Tensor) -> Tensor:
    """Return `F.embedding(ids, embedding_matrix)`, with a deterministic backward pass.

    For many ids and few rows, the CUDA backward pass of `F.embedding` sums in a nondeterministic order.
    """
    if len(embedding_matrix) <= _MAX_ONE_HOT_ROW_COUNT:  # a segmented sum would be nearly serial
        one_hot = ids[..., None] == torch.arange(len(embedding_matrix), device=ids.device)
        return one_hot.to(embedding_matrix.dtype) @ embedding_matrix
    return F.embedding_bag(ids.reshape(-1, 1), embedding_matrix, mode="sum").view(*ids.shape, -1)
