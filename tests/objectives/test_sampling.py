import dataclasses
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from mcbert_ray.objectives.bert import IS_NEXT
from mcbert_ray.objectives.setup import MASK_RATE
from mcbert_ray.ops import sampling
from tests.objectives.examples import (
    CLS_ID,
    MASK_ID,
    SEP_ID,
    SPECIAL_TOKEN_COUNT,
    create_batch,
    create_objective,
    create_random_rows,
    create_rows,
)
from tests.objectives.reference import ReferenceObjective


def sample_ids(logits, row_count, sample_count):
    padded_logits = sampling.pad_to_blocks(logits, -torch.inf).repeat(row_count, 1)
    noise = torch.rand(
        row_count, sample_count * sampling.UNIFORMS_PER_SAMPLE, generator=torch.Generator().manual_seed(0)
    )
    return sampling.sample_without_replacement(padded_logits, noise)


def assert_matches_distribution(samples, probabilities):
    observed_counts, probabilities = (
        np.bincount(samples, minlength=len(probabilities)),
        np.asarray(probabilities, np.float64),
    )
    assert not observed_counts[probabilities == 0].any()
    expected_counts = probabilities / probabilities.sum() * len(samples)
    # The chi-squared test needs an expected count of at least 5 per bin, so smaller bins are pooled.
    bin_indices = np.where(expected_counts < 5, len(expected_counts), np.arange(len(expected_counts)))
    observed_counts, expected_counts = (
        np.bincount(bin_indices, observed_counts),
        np.bincount(bin_indices, expected_counts),
    )
    assert (
        chisquare(observed_counts[expected_counts > 0], expected_counts[expected_counts > 0]).pvalue > 0.001
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("logit_shift", [0, 100])
def test_sampling_without_replacement_matches_probabilities_of_ordered_triples(dtype, logit_shift):
    ids, logits = [3, 100, 127, 128, 290], torch.full((300,), -torch.inf, dtype=dtype)
    logits[ids] = torch.tensor([1.0, 0.5, -0.5, 0.0, 1.5], dtype=dtype) + logit_shift
    probabilities = logits.double().softmax(0).tolist()
    triple_probabilities = {
        (first_id, second_id, third_id): math.prod(
            probabilities[token_id] for token_id in (first_id, second_id, third_id)
        )
        / ((1 - probabilities[first_id]) * (1 - probabilities[first_id] - probabilities[second_id]))
        for first_id, second_id, third_id in itertools.permutations(ids, 3)
    }
    triple_indices = {triple: index for index, triple in enumerate(triple_probabilities)}
    assert_matches_distribution(
        [triple_indices[tuple(row)] for row in sample_ids(logits, 20_000, 3).tolist()],
        list(triple_probabilities.values()),
    )


def test_sampling_in_bf16_preserves_tail_probability():
    logits = torch.full((2048,), -12.0, dtype=torch.bfloat16)
    logits[7] = 0
    tail_mass = 2047 * np.exp(-12)
    assert_matches_distribution((sample_ids(logits, 20_000, 1)[:, 0] != 7).int(), [1, tail_mass])


@given(
    st.integers(0, 1000), st.sampled_from([16, 128, 129, 300]), st.integers(2, 10), st.sampled_from([0.2, 3])
)
def test_candidates_are_distinct_non_special_and_include_original_only_if_replaced(
    seed, vocab_size, candidate_count, weight_std
):
    objective = create_objective("mcbert", vocab_size, candidate_count, weight_std=weight_std)
    batch = create_batch(objective, seed=seed)
    corruption = objective.corrupt(batch, every_position=True)
    assert not (corruption.replaced & ~batch.chosen).any()
    assert (corruption.ids[batch.chosen] >= SPECIAL_TOKEN_COUNT).all()
    candidates = objective.sample_candidates(batch, corruption).view(*batch.ids.shape, -1)
    token_fields = (tensor[batch.real].tolist() for tensor in (batch.ids, corruption.replaced, candidates))
    for original_id, is_replaced, candidate_ids in zip(*token_fields, strict=True):
        assert len(set(candidate_ids)) == len(candidate_ids) == candidate_count - 1
        assert all(SPECIAL_TOKEN_COUNT <= candidate < vocab_size for candidate in candidate_ids)
        assert (original_id in candidate_ids) == is_replaced


@pytest.mark.parametrize("sharpness", [1, 0.4, 0])
def test_replacements_and_negatives_match_controller_distribution(sharpness):
    objective = create_objective("mcbert", vocab_size=20, weight_std=0.5)
    objective.sharpness = sharpness
    objective.prior.normal_(std=0.5)
    single_row_batch = create_batch(objective, row_count=1)
    repeated_batch = type(single_row_batch)(
        *(tensor.expand(3000, *tensor.shape[1:]).contiguous() for tensor in single_row_batch)
    )
    repeated_batch = repeated_batch._replace(seeds=create_batch(objective, row_count=3000).seeds)
    logits = (
        ReferenceObjective(objective)
        .compute_controller_logits(
            single_row_batch.ids[single_row_batch.real], single_row_batch.chosen[single_row_batch.real]
        )
        .detach()
    )
    logits = sharpness * logits + (1 - sharpness) * objective.bias.detach() + objective.prior
    logits[:, :SPECIAL_TOKEN_COUNT] = -torch.inf
    corruption = objective.corrupt(repeated_batch, every_position=True)
    masked_position, unmasked_position = (
        int(single_row_batch.masked_positions[0, 0]),
        int(single_row_batch.masked_positions[0, -1]),
    )
    assert single_row_batch.chosen[0, masked_position] and not single_row_batch.chosen[0, unmasked_position]
    assert_matches_distribution(corruption.ids[:, masked_position], logits[masked_position].softmax(0))
    logits[unmasked_position, single_row_batch.ids[0, unmasked_position]] = -torch.inf
    negatives = objective.sample_candidates(repeated_batch, corruption).view(*repeated_batch.ids.shape, -1)
    assert_matches_distribution(negatives[:, unmasked_position, 0], logits[unmasked_position].softmax(0))


def test_sharpness_changes_samples_but_not_controller_loss():
    objective = create_objective("electra")
    batch = create_batch(objective, row_count=20)
    sharp_corruption = objective.corrupt(batch)
    objective.sharpness = 0
    tempered_corruption = objective.corrupt(batch)
    assert tempered_corruption.mlm == sharp_corruption.mlm and not torch.equal(
        tempered_corruption.ids, sharp_corruption.ids
    )


def test_random_tokens_match_unigram_distribution_and_occur_only_in_training():
    objective = create_objective("mcbert", vocab_size=20)
    objective.setup = dataclasses.replace(objective.setup, random_token_fraction=0.2)
    token_counts, batch = torch.arange(20) ** 2, create_batch(objective, row_count=5000)
    objective.initialize_from_corpus(token_counts)
    input_ids = objective.mask_inputs(batch)
    assert torch.equal(input_ids[~batch.chosen], batch.ids[~batch.chosen])
    probabilities = (token_counts + 1.0).masked_fill(objective.is_special, 0)
    probabilities[MASK_ID] = 4 * probabilities.sum()
    assert_matches_distribution(input_ids[batch.chosen], probabilities)
    assert (objective.eval().mask_inputs(batch)[batch.chosen] == MASK_ID).all()


def test_masking_applies_expected_fractions_to_non_special_tokens():
    objective = create_objective("roberta", vocab_size=1000)
    batch = create_batch(objective, row_count=5000)
    is_maskable, corrupted_ids = batch.ids >= SPECIAL_TOKEN_COUNT, objective.corrupt(batch)
    assert not (batch.chosen & ~is_maskable).any()
    assert ((batch.chosen.sum(1) - 0.15 * is_maskable.sum(1)).abs() < 1).all()
    assert batch.chosen.sum() / is_maskable.sum() == pytest.approx(0.15, abs=0.002)
    assert torch.equal(corrupted_ids[~batch.chosen], batch.ids[~batch.chosen])
    new_ids, original_ids = corrupted_ids[batch.chosen], batch.ids[batch.chosen]
    assert ((new_ids == MASK_ID) | (new_ids >= SPECIAL_TOKEN_COUNT)).all()
    assert_matches_distribution((new_ids != MASK_ID).int() + (new_ids == original_ids), [0.8, 0.1, 0.1])


def test_electra_sample_loss_mask_covers_chosen_positions_and_fraction_of_unchosen_positions():
    objective = create_objective("electra-sample")
    batch = create_batch(objective, row_count=3000)
    loss_mask = objective.get_loss_mask(batch)
    assert loss_mask[batch.chosen].all() and not loss_mask[~batch.real].any()
    assert_matches_distribution(loss_mask[batch.real & ~batch.chosen].int(), [0.588, 0.412])


def test_noise_is_uniform_and_independent():
    batch = create_batch(create_objective("roberta"), row_count=2000)
    deciles = (10 * batch.noise(3)).int()
    assert torch.equal(batch.noise(2, start_index=1), batch.noise(3)[..., 1:])
    for axis in range(3):
        even_deciles, odd_deciles = (
            deciles.movedim(axis, 0)[: deciles.shape[axis] // 2 * 2].unflatten(0, (-1, 2)).unbind(1)
        )
        assert_matches_distribution((10 * even_deciles + odd_deciles).flatten(), [1] * 100)


def test_masks_depend_only_on_batch_seed():
    objective, rows = create_objective("roberta"), create_random_rows(8, 150, 0)
    first_batch, repeated_batch, second_batch = (
        objective.make_batch(rows, rows, (step,), 0, MASK_RATE) for step in (0, 0, 1)
    )
    assert torch.equal(first_batch.chosen, repeated_batch.chosen) and not torch.equal(
        first_batch.chosen, second_batch.chosen
    )


def test_bert_pairs_split_at_sentence_boundary_within_single_document():
    rows = create_rows([[CLS_ID, 6, 7, SEP_ID, *range(10, 28), SEP_ID]] * 400, [[1, 4, 9, 15]] * 400)
    random_rows = create_rows([[CLS_ID, *range(100, 122), SEP_ID]] * 400, [[1, 12]] * 400)
    batch = create_objective("bert").make_batch(rows, random_rows, (0,), 0, MASK_RATE)
    assert_matches_distribution(batch.labels, [0.5, 0.5])
    for ids, is_real, segments, label in zip(
        batch.ids, batch.real, batch.segments, batch.labels, strict=True
    ):
        segment_a_ids, segment_b_ids = (
            ids[is_real & (segments == segment_id)].tolist() for segment_id in (0, 1)
        )
        assert (segment_a_ids[0], segment_a_ids[-1], segment_b_ids[-1]) == (CLS_ID, SEP_ID, SEP_ID)
        assert segment_a_ids[-2] in (14, 20) and min(segment_a_ids[1:-1]) >= 10
        assert segment_b_ids[0] == (segment_a_ids[-2] + 1 if label == IS_NEXT else 111)
