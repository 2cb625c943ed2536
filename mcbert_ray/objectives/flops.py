"""FLOPs per training token in ELECTRA's convention, which the budgets use. Does not import torch.

A multiply-add is 2 FLOPs, the backward pass has the FLOPs of the forward pass, an embedding lookup counts as
a dense matmul, and rows have no padding. `network` and `binary_head` are part of the objective API.
"""

from mcbert_ray.model.architecture import Architecture
from mcbert_ray.objectives.setup import MASK_RATE, Setup

NEWTON_SCHULZ_ITERATIONS = 5


def network(setup: Setup, architecture: Architecture) -> float:
    """Return the forward FLOPs of the embeddings and the transformer layers of `architecture`."""
    width, embedding_size, sequence_length = architecture.width, setup.main.embedding_size, setup.length
    layer_flops = 2 * architecture.layer_matrix_parameter_count + 9 * architecture.ffn + 20 * width + 5
    window_radii = [attention.window_radius for attention in architecture.rotary if attention.window_radius]
    skipped_key_count = sum(max(0, sequence_length - 2 * radius - 1) for radius in window_radii)
    key_count = architecture.layers * sequence_length - skipped_key_count
    attention_flops = key_count * (4 * width + 10 * architecture.heads)
    position_flops = 0 if architecture.is_modern else 2 * embedding_size * (sequence_length + 2)
    embedding_flops = 2 * embedding_size * setup.main.vocab_size + position_flops + 11 * embedding_size
    projection_flops = 2 * width * embedding_size + width if embedding_size != width else 0
    return architecture.layers * layer_flops + attention_flops + embedding_flops + projection_flops


def binary_head(setup: Setup) -> float:
    """Return the forward FLOPs of a `BinaryHead` on the main encoder."""
    return 2 * setup.main.width**2 + 11 * setup.main.width


def count_token_head_flops(setup: Setup, architecture: Architecture, logit_count: int | None = None) -> float:
    """Return the forward FLOPs of a `TokenHead` with `logit_count` logits, by default `vocab_size`."""
    embedding_size, logit_count = setup.main.embedding_size, logit_count or setup.main.vocab_size
    return embedding_size * (2 * logit_count + 2 * architecture.width + 14) + 7 * logit_count


def count_roberta_flops(setup: Setup) -> float:
    head_flops = _get_masked_fraction(setup) * count_token_head_flops(setup, setup.main)
    return 2 * (network(setup, setup.main) + head_flops)


def count_bert_flops(setup: Setup) -> float:
    return count_roberta_flops(setup) + 2 * binary_head(setup) / setup.length


def count_electra_flops(setup: Setup) -> float:
    return 2 * (_count_main_and_controller_flops(setup) + binary_head(setup))


def count_electra_sample_flops(setup: Setup) -> float:
    return 2 * (_count_main_and_controller_flops(setup) + binary_head(setup) / 2)


def count_electra_complex_flops(setup: Setup) -> float:
    return 2 * (_count_main_and_controller_flops(setup) + count_token_head_flops(setup, setup.main))


def count_mcbert_flops(setup: Setup) -> float:
    # The controller's head at unmasked positions only samples negatives, so it has no backward pass.
    sampling_flops = (1 - _get_masked_fraction(setup)) * count_token_head_flops(setup, setup.controller)
    head_flops = count_token_head_flops(setup, setup.main, setup.candidates)
    return 2 * (_count_main_and_controller_flops(setup) + head_flops) + sampling_flops


def count_muon_flops(architecture: Architecture) -> int:
    """Return the FLOPs per step, not per token, of orthogonalizing the update of every layer's matrices."""
    width, ffn_width = architecture.width, architecture.ffn
    matrix_sizes = (3 * width, width, ffn_width * (2 if architecture.is_modern else 1), ffn_width)
    matrix_shapes = [sorted((width, size)) for size in matrix_sizes]
    iteration_flops = sum(
        4 * min_size**2 * max_size + 2 * min_size**3 for min_size, max_size in matrix_shapes
    )
    return NEWTON_SCHULZ_ITERATIONS * architecture.layers * iteration_flops


def _get_masked_fraction(setup: Setup) -> float:
    """Return the fraction of positions that a masked-token head runs on: 80 of 512 at `MASK_RATE`."""
    return 80 / 512 * (setup.mask_rate / MASK_RATE)


def _count_main_and_controller_flops(setup: Setup) -> float:
    """Return the forward FLOPs of the main encoder without a head, and of the controller with its head."""
    head_flops = _get_masked_fraction(setup) * count_token_head_flops(setup, setup.controller)
    return network(setup, setup.main) + (network(setup, setup.controller) + head_flops)
