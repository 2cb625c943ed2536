"""Dot products with gathered embeddings, without materializing the gathered rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["candidate_count"])
def _score_kernel(
    vectors,
    embedding_matrix,
    candidate_ids,
    scores,
    candidate_count,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    token_index, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)
    vector = tl.load(vectors + token_index * WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    for candidate_index in range(candidate_count):
        score_offset = token_index * candidate_count + candidate_index
        embedding = tl.load(
            embedding_matrix + tl.load(candidate_ids + score_offset) * WIDTH + columns,
            mask=columns < WIDTH,
            other=0.0,
        )
        tl.store(scores + score_offset, tl.sum(vector * embedding, 0))


def compute_scores(vectors: Tensor, embedding_matrix: Tensor, candidate_ids: Tensor) -> Tensor:
    """Implement the forward pass of `ops.candidate_scores.score_candidates`."""
    scores, width = vectors.new_empty(candidate_ids.shape, dtype=torch.float32), vectors.shape[1]
    tensors = vectors.contiguous(), embedding_matrix.contiguous(), candidate_ids.contiguous(), scores
    _score_kernel[(len(vectors),)](
        *tensors, scores.shape[1], width, triton.next_power_of_2(width), num_warps=1
    )
    return scores
