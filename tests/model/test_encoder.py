from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mcbert_ray.model.architecture import Architecture, RotaryAttention
from mcbert_ray.model.encoder import Encoder
from mcbert_ray.model.tokens import PackedTokens
from mcbert_ray.ops.attention import compute_attention
from mcbert_ray.ops.dropout import add_dropout, apply_dropout
from mcbert_ray.ops.layout import PaddingConfig

BERT_ARCHITECTURE = Architecture(
    50, positions=64, layers=2, width=16, ffn=32, heads=2, embedding_size=16, segments=2
)
MODERNBERT_ARCHITECTURE = replace(
    BERT_ARCHITECTURE, segments=0, rotary=(RotaryAttention(), RotaryAttention(100.0, window_radius=3))
)


def pack_sequences(sequences, **pack_options):
    ids = np.concatenate(sequences)
    return PackedTokens.from_sequences(
        ids, np.array([len(sequence) for sequence in sequences]), ids % 2, **pack_options
    )


def generate_sequences(lengths):
    generator = np.random.default_rng(0)
    return [generator.integers(50, size=length) for length in lengths]


@given(
    st.lists(st.integers(1, 64), min_size=1, max_size=20),
    st.sampled_from([1, 32]),
    st.sampled_from([PaddingConfig(), PaddingConfig(max_group_count=4), PaddingConfig(length_multiple=64)]),
    st.sampled_from([BERT_ARCHITECTURE, MODERNBERT_ARCHITECTURE]),
)
def test_encoder_output_is_independent_of_batch_composition(lengths, token_multiple, padding, architecture):
    torch.manual_seed(0)
    encoder, sequences = Encoder(architecture).eval(), generate_sequences(lengths)
    batched_states = encoder(pack_sequences(sequences, token_multiple=token_multiple, padding=padding))
    individual_states = torch.cat([encoder(pack_sequences([sequence])) for sequence in sequences])
    assert len(batched_states) % token_multiple == 0
    torch.testing.assert_close(batched_states[: len(individual_states)], individual_states)


def test_single_padded_batch_keeps_sequence_order():
    layout = pack_sequences(generate_sequences([40, 3, 9]), padding=PaddingConfig(length_multiple=1)).layout
    assert layout.padded_masks[0].sum(1).tolist() == [40, 3, 9]


def test_encoder_with_padded_rows_or_output_indices_matches_packed_input():
    encoder, sequences = Encoder(BERT_ARCHITECTURE).eval(), generate_sequences([5, 9, 1])
    attention_mask = torch.arange(9) < torch.tensor([[5], [9], [1]])
    ids = torch.zeros(3, 9, dtype=torch.long).masked_scatter(
        attention_mask, torch.tensor(np.concatenate(sequences))
    )
    padded_tokens, packed_tokens = (
        PackedTokens.from_rows(ids, attention_mask, ids % 2),
        pack_sequences(sequences),
    )
    torch.testing.assert_close(encoder(padded_tokens)[attention_mask.flatten()], encoder(packed_tokens))
    torch.testing.assert_close(
        encoder(padded_tokens, output_indices=padded_tokens.first_token_indices),
        encoder(packed_tokens)[packed_tokens.first_token_indices],
    )
    assert (
        padded_tokens.layout.sequence_bounds.tolist()
        == [[0, 5]] * 5 + [[5, 9]] * 4 + [[9, 18]] * 9 + [[18, 19]] + [[19, 27]] * 8
    )


@pytest.mark.parametrize("architecture", [BERT_ARCHITECTURE, MODERNBERT_ARCHITECTURE])
def test_architecture_parameter_count_matches_encoder(architecture):
    assert architecture.parameter_count == sum(
        parameter.numel() for parameter in Encoder(architecture).parameters()
    )


@pytest.mark.parametrize(
    "dropout_function",
    [apply_dropout, lambda inputs, probability: add_dropout(torch.zeros_like(inputs), inputs, probability)],
)
def test_dropout_matches_probability_preserves_mean_and_is_seeded(dropout_function):
    ones = torch.ones(1001, 999)
    torch.manual_seed(1)
    first_output, second_output = dropout_function(ones, 0.1), dropout_function(ones, 0.1)
    torch.manual_seed(1)
    assert torch.equal(first_output, dropout_function(ones, 0.1))
    assert (first_output == 0).float().mean() == pytest.approx(0.1, abs=0.001)
    assert ((first_output == 0) & (second_output == 0)).float().mean() == pytest.approx(0.01, abs=0.0005)
    assert first_output.mean() == pytest.approx(1, abs=0.001)


def test_attention_dropout_is_unbiased():
    torch.manual_seed(0)
    layout, qkv = (
        pack_sequences(generate_sequences([3, 40, 7] * 3), padding=PaddingConfig(max_group_count=4)).layout,
        torch.randn(150, 48),
    )
    expected_output = compute_attention(qkv, layout, 2, 0.0)
    torch.testing.assert_close(compute_attention(qkv, layout, 2, 1e-9), expected_output)
    sampled_outputs = torch.stack([compute_attention(qkv, layout, 2, 0.1) for _ in range(400)])
    assert sampled_outputs.std(0).min() > 0
    assert ((sampled_outputs.mean(0) - expected_output).abs() < 5 * sampled_outputs.std(0) / 20).all()
