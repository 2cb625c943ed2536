from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from experiments.benchmarks.intervals import simulate_experiments
from experiments.benchmarks.simulated_glue import CONFIGURATION_SD_RATIOS, run_search
from mcbert_ray.analysis.estimates import RESAMPLE_COUNT, estimate_seed_mean, subtract_estimates
from mcbert_ray.analysis.flops_matching import interpolate_flops
from mcbert_ray.analysis.selection import (
    DevSet,
    DivergenceRateEstimator,
    estimate_search_variance,
    score_cell,
    select_configuration,
)
from mcbert_ray.config.sweep import SweepProtocol
from mcbert_ray.finetune.hyperparameters import Hyperparameters
from mcbert_ray.sweep.trials import SweepCell, Trial
from mcbert_ray.tasks.metrics import TaskEvaluator

SWEEP_CELL = SweepCell("model", 0, "5e19", "task")


def create_dev_set(row_count):
    evaluator = TaskEvaluator("classification", ("accuracy",), np.ones(row_count, int))
    return DevSet.from_evaluator("task", evaluator)


def create_done_trial(learning_rate, seed, scores, diverged=False):
    hyperparameters = Hyperparameters(learning_rate, 16, seed, len(scores))
    return Trial(SWEEP_CELL, hyperparameters, status="done", scores=tuple(scores), diverged=diverged)


@pytest.mark.parametrize(
    ("strategy", "sd_ratio", "experiment_count"),
    [
        ("race", 1, 25),
        *(
            pytest.param(*case, 150, marks=pytest.mark.slow)
            for case in product(("race", "grid"), CONFIGURATION_SD_RATIOS)
        ),
    ],
)
def test_simulated_sweeps_have_low_bias_nominal_coverage_and_power(strategy, sd_ratio, experiment_count):
    metrics = simulate_experiments(strategy, sd_ratio, experiment_count)
    for name in ("selection-free bias", "bias given divergence"):
        assert abs(metrics[name].value) < 3 * metrics[name].standard_error
    assert metrics["paper's bias"].value > 5 * metrics["paper's bias"].standard_error
    assert min(metrics[name].value for name in metrics if name.startswith("covers")) >= 0.92
    assert max(metrics["identical differs"].value, metrics["identical differs, mean"].value) <= 0.07
    assert metrics["better differs, mean"].value >= 0.8


def test_difference_without_row_variance_has_welch_interval():
    samples = np.array([80.1, 81.7, 79.4, 80.9]), np.array([77.0, 79.9, 72.3])
    difference = subtract_estimates(
        *(estimate_seed_mean(scores, np.zeros((len(scores), RESAMPLE_COUNT))) for scores in samples)
    )
    expected_interval = stats.ttest_ind(*samples, equal_var=False).confidence_interval()
    interval = difference.value - difference.margin, difference.value + difference.margin
    assert interval == pytest.approx(expected_interval)


def test_difference_uses_paired_bootstrap_over_dev_rows():
    dev_set, row_indices = create_dev_set(277), np.arange(277)

    def estimate_identical_seeds(correct_mask):
        predictions = np.stack([correct_mask, correct_mask]).astype(np.uint8)
        return dev_set.estimate_score(predictions, dev_set.evaluator.compute_score(predictions))

    first_mask, nested_mask, shifted_mask = row_indices < 194, row_indices < 180, row_indices >= 97
    for second_mask, is_significant in ((nested_mask, True), (shifted_mask, False)):
        difference = subtract_estimates(*map(estimate_identical_seeds, (first_mask, second_mask)))
        expected_margin = 100 * 1.96 * stats.sem(first_mask.astype(int) - second_mask)
        assert difference.seed_margin == 0 and difference.margin == pytest.approx(expected_margin, rel=0.15)
        assert (difference.value > difference.margin) == is_significant


def test_selection_free_score_of_random_predictions_is_unbiased():
    dev_set, rng = create_dev_set(100), np.random.default_rng(0)

    def score_random_cell():
        predictions = rng.integers(2, size=(8, 4, 10, 100), dtype=np.uint8)
        scores = dev_set.evaluator.compute_score(predictions)
        predictions_by_trial = {
            create_done_trial(1 + grid_index, seed, scores[grid_index, seed]): predictions[grid_index, seed]
            for grid_index, seed in np.ndindex(8, 4)
        }
        return score_cell(
            list(predictions_by_trial), dev_set, lambda trials: list(map(predictions_by_trial.get, trials))
        )

    cell_scores = [score_random_cell() for _ in range(100)]
    selection_free_scores = [cell_score.selection_free_estimate.value for cell_score in cell_scores]
    assert np.mean([cell_score.score.value for cell_score in cell_scores]) > 58
    assert np.mean(selection_free_scores) == pytest.approx(50, abs=3 * stats.sem(selection_free_scores))


@given(
    st.sampled_from(["race", "grid"]),
    st.integers(2, 10),
    st.none() | st.integers(25, 160),
    st.integers(0, 2**32),
)
def test_held_out_seeds_affect_neither_search_nor_selection(strategy, seed_count, race_runs, rng_seed):
    protocol = SweepProtocol(search=strategy, seeds=seed_count, race_runs=race_runs)
    rng = np.random.default_rng(rng_seed)

    def sample_trial(hyperparameters):
        return Trial(SWEEP_CELL, hyperparameters, status="done", scores=(rng.normal(),))

    trials = run_search(protocol, sample_trial)
    selected_trials, selection_seed_count = select_configuration(trials)
    fixed_trials = {trial.settings: trial for trial in trials if trial.settings.seed < selection_seed_count}
    resampled_trials = run_search(
        protocol, lambda hyperparameters: fixed_trials.get(hyperparameters) or sample_trial(hyperparameters)
    )
    assert [trial.settings for trial in resampled_trials] == [trial.settings for trial in trials]
    assert select_configuration(resampled_trials)[0][0].settings == selected_trials[0].settings


def test_selection_free_correlation_is_invariant_to_epoch_scale_and_offset():
    rng = np.random.default_rng(0)
    labels = rng.normal(size=1000)
    dev_set = DevSet.from_evaluator("task", TaskEvaluator("regression", ("pearson", "spearman"), labels))
    mask = dev_set.first_half_mask
    noise = rng.normal(size=(2, 1000)) * np.where([mask, ~mask], 0.3, 0.5)
    epoch_predictions = (labels + noise).astype(np.float32)

    def compute_selection_free_score(predictions):
        trial = create_done_trial(1e-5, 0, dev_set.evaluator.compute_score(predictions))
        trials = [replace(trial, settings=replace(trial.settings, seed=seed)) for seed in range(2)]
        return score_cell(
            trials, dev_set, lambda trials: [predictions] * len(trials)
        ).selection_free_estimate.value

    rescaled_predictions = epoch_predictions * [[1], [0.5]] + [[0], [2]]
    expected_score = compute_selection_free_score(epoch_predictions)
    assert dev_set.evaluator.compute_score(rescaled_predictions) == pytest.approx(
        dev_set.evaluator.compute_score(epoch_predictions)
    )
    assert compute_selection_free_score(rescaled_predictions) == pytest.approx(expected_score)
    assert expected_score == pytest.approx(89, abs=2)


def test_search_variance_is_positive_only_with_competitive_configuration():
    best_trials = [create_done_trial(1e-5, seed, [80 + seed % 2]) for seed in range(10)]

    def estimate_variance_with_trials(*extra_trials):
        return estimate_search_variance([*best_trials, *extra_trials], best_trials)

    assert (
        estimate_variance_with_trials()
        == estimate_variance_with_trials(create_done_trial(2e-5, 0, [60]))
        == 0
    )
    assert 0 < estimate_variance_with_trials(create_done_trial(2e-5, 0, [80])) < 0.5**2 / 2
    unstable_trials = [create_done_trial(3e-5, 0, [90]), create_done_trial(3e-5, 1, [50], diverged=True)]
    assert estimate_variance_with_trials(*unstable_trials) == pytest.approx(9.5**2 / 2)


def test_divergence_probability_decreases_with_stable_trials_and_increases_near_diverged_trial():
    stable_trials = [
        create_done_trial(learning_rate, seed, [90])
        for learning_rate, seed in product((1e-5, 7e-5, 8e-5), range(10))
    ]
    estimator = DivergenceRateEstimator(stable_trials)
    assert list(map(estimator.estimate_probability, (1e-5, 8e-5))) == [1 / 32, 1 / 22]
    estimator = DivergenceRateEstimator([*stable_trials, create_done_trial(8e-5, 10, [50], diverged=True)])
    assert estimator.estimate_probability(1e-5) == 1 / 32
    for learning_rate, trial_count in ((7e-5, 21), (8e-5, 11)):
        expected_probability = stats.binomtest(1, trial_count).proportion_ci().high
        assert estimator.estimate_probability(learning_rate) == pytest.approx(expected_probability)


@pytest.mark.parametrize(
    ("target_score", "expected_bound", "expected_flops"),
    [(60, "at most", 1e18), (75, "about", 2e18), (80, "about", 4e18), (80.1, "more than", 9e18)],
)
def test_interpolate_flops_never_extrapolates(target_score, expected_bound, expected_flops):
    curve = [(1e18, 70), (4e18, 80), (9e18, 79)]
    assert interpolate_flops(curve, target_score) == (expected_bound, pytest.approx(expected_flops))
