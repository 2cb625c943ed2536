"""Scores of each position's candidate tokens."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mcbert_ray.ops.backend import get_backend, get_chunk_size


def score_candidates(vectors: Tensor, embedding_matrix: Tensor, candidate_ids: Tensor) -> Tensor:
    """Return fp32 dot products [token_count, candidate_count] of `vectors` with their candidates' embeddings.

    `vectors` is [token_count, embedding_size], and `embedding_matrix` is fp32 [vocab_size, embedding_size].
    """
    backend, inputs = get_backend("candidate_scores", vectors), (vectors, embedding_matrix, candidate_ids)
    if backend == "reference":
        return _compute_reference_scores(*inputs)
    if backend == "triton":
        from mcbert_ray.ops.triton.candidate_scores import compute_scores
    scores: Tensor = CandidateScores.apply(
        _compute_chunked_scores if backend == "cpu" else compute_scores, *inputs
    )
    return scores


def _compute_reference_scores(vectors: Tensor, embedding_matrix: Tensor, candidate_ids: Tensor) -> Tensor:
    return (F.embedding(candidate_ids, embedding_matrix) * vectors.float()[:, None]).sum(-1)


def _compute_chunked_scores(vectors: Tensor, embedding_matrix: Tensor, candidate_ids: Tensor) -> Tensor:
    chunk_size = get_chunk_size(vectors[:, None].expand(-1, candidate_ids.shape[1], -1))
    chunks = zip(vectors.split(chunk_size), candidate_ids.split(chunk_size), strict=True)
    return torch.cat([_compute_reference_scores(chunk, embedding_matrix, ids) for chunk, ids in chunks])


class CandidateScores(torch.autograd.Function):
    """Scores candidates without materializing all their embeddings. Backward is deterministic on CUDA too."""

    @staticmethod
    def forward(context: Any, compute_scores: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        context.save_for_backward(*inputs)
        return compute_scores(*inputs)

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[None, Tensor, Tensor, None]:
        vectors, embedding_matrix, candidate_ids = context.saved_tensors
        embedding_matrix = embedding_matrix.detach().requires_grad_()
        grad_scores = grad_outputs[0].contiguous()
        with torch.enable_grad():
            grad_vectors = F.embedding_bag(
                candidate_ids, embedding_matrix, mode="sum", per_sample_weights=grad_scores
            )
        (grad_embedding_matrix,) = torch.autograd.grad(grad_vectors, embedding_matrix, vectors.float())
        return None, grad_vectors.detach().to(vectors.dtype), grad_embedding_matrix, None
