"""The scores of one checkpoint on one task: the paper's score, and a score without selection bias."""

import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

import numpy as np
from scipy.special import betaincinv

from mcbert_ray.analysis.baselines import get_majority_predictions, is_constant_prediction
from mcbert_ray.analysis.estimates import (
    RESAMPLE_COUNT,
    UPPER_QUANTILE,
    Estimate,
    ScoreEstimate,
    compute_min_row_variance,
    estimate_seed_mean,
)
from mcbert_ray.sweep.queries import get_best_configuration
from mcbert_ray.sweep.ranking import get_rank_key
from mcbert_ray.sweep.trials import Trial, group_by_cell, group_by_configuration
from mcbert_ray.tasks.metrics import Array, TaskEvaluator

MAX_LEARNING_RATE_RATIO = 1.25  # trials whose learning rates are within this factor are pooled

# Returns each trial's dev predictions [epoch_count, row_count, ...].
PredictionReader = Callable[[Collection[Trial]], list[Array]]


@dataclass(frozen=True)
class DevSet:
    """A task's evaluator, with the bootstrap resamples and the two-fold split that all models use."""

    evaluator: TaskEvaluator
    bootstrap_weights: Array  # [RESAMPLE_COUNT, row_count]: how often each resample contains each row
    first_half_mask: Array  # [row_count], bool
    majority_predictions: Array

    @classmethod
    def from_evaluator(
        cls, task: str, evaluator: TaskEvaluator, majority_predictions: Array | None = None
    ) -> Self:
        """Return the dev set of `evaluator`. The name `task` seeds the resamples and the split."""
        if majority_predictions is None:
            majority_predictions = get_majority_predictions(evaluator)
        row_count, rng = evaluator.row_count, np.random.default_rng(zlib.crc32(task.encode()))
        bootstrap_weights = np.empty((RESAMPLE_COUNT, row_count), np.float32)
        for weights in bootstrap_weights:
            weights[:] = np.bincount(rng.integers(row_count, size=row_count), minlength=row_count)
        return cls(evaluator, bootstrap_weights, rng.permutation(row_count) % 2 == 0, majority_predictions)

    @property
    def majority_baseline(self) -> float:
        return float(self.evaluator.compute_score(self.majority_predictions))

    def estimate_score(self, predictions: Array, scores: Array, excluded_seed_count: int = 0) -> Estimate:
        """Return the mean of `scores` [seed_count], bootstrapped on `predictions` [seed_count, row_count].

        The first `excluded_seed_count` seeds count only toward the variance.
        """
        bootstrap_scores = self.evaluator.compute_score(predictions, self.bootstrap_weights)
        estimate = estimate_seed_mean(scores, bootstrap_scores, excluded_seed_count)
        return replace(estimate, min_row_variance=compute_min_row_variance(self.evaluator.row_count))


class DivergenceRateEstimator:
    """Estimates the probability that a trial diverges, from all of an experiment's trials.

    At a 5% divergence rate, ten seeds have no diverged trial with probability 0.6, and a diverged trial
    scores tens of points lower. The rate is therefore estimated from the trials of all checkpoints and
    tasks at similar learning rates.
    """

    def __init__(self, trials: Iterable[Trial]) -> None:
        trials_by_cell = group_by_cell(trial for trial in trials if trial.status == "done")
        # If half of a cell's trials diverge, the cause is its checkpoint and not a learning rate.
        informative_trials = [
            trial
            for cell_trials in trials_by_cell.values()
            if 2 * sum(trial.diverged for trial in cell_trials) < len(cell_trials)
            for trial in cell_trials
        ]
        self._trial_counts = Counter(trial.settings.learning_rate for trial in informative_trials)
        self._diverged_counts = Counter(
            trial.settings.learning_rate for trial in informative_trials if trial.diverged
        )

    def estimate_probability(self, learning_rate: float) -> float:
        """Return a conservative estimate of the probability that a trial at `learning_rate` diverges."""
        similar_learning_rates = [
            trial_learning_rate
            for trial_learning_rate in self._trial_counts
            if 1 / MAX_LEARNING_RATE_RATIO <= trial_learning_rate / learning_rate <= MAX_LEARNING_RATE_RATIO
        ]
        if any(self._diverged_counts[trial_learning_rate] for trial_learning_rate in similar_learning_rates):
            return max(
                self._compute_upper_bound([learning_rate]), self._compute_upper_bound(similar_learning_rates)
            )
        # Laplace's rule of succession. Non-diverged trials at higher learning rates are also counted.
        stable_trial_count = sum(
            trial_count
            for trial_learning_rate, trial_count in (self._trial_counts - self._diverged_counts).items()
            if trial_learning_rate >= learning_rate / MAX_LEARNING_RATE_RATIO
        )
        return 1 / (2 + stable_trial_count)

    def _compute_upper_bound(self, learning_rates: Sequence[float]) -> float:
        """Return the Clopper-Pearson upper bound of the divergence rate at `learning_rates`.

        The result is 0 if no trial at those learning rates diverged.
        """
        diverged_count = sum(self._diverged_counts[learning_rate] for learning_rate in learning_rates)
        trial_count = sum(self._trial_counts[learning_rate] for learning_rate in learning_rates)
        if diverged_count in (0, trial_count):
            return float(diverged_count > 0)
        return float(betaincinv(diverged_count + 1, trial_count - diverged_count, UPPER_QUANTILE))


@dataclass(frozen=True)
class CellScore:
    best_trials: Sequence[Trial]  # the trials of the configuration that `score` is computed from
    score: Estimate
    metric_scores: dict[str, float]  # by metric; `score` is their mean
    selected_trials: Sequence[Trial]  # the trials of the configuration of `selection_free_estimate`
    selection_free_estimate: Estimate | None  # None if every seed was used for selection
    constant_score: float  # the score of a constant prediction, which a diverged trial produces
    is_constant: bool  # every one of `best_trials` predicts a constant in its best epoch

    def to_score_estimate(self, divergence_estimator: DivergenceRateEstimator) -> ScoreEstimate:
        """Return `score` and `selection_free_estimate`, with the expected divergence loss as the penalty."""
        score_decrease = max(0.0, fmean(trial.score for trial in self.selected_trials) - self.constant_score)
        learning_rate = self.selected_trials[0].settings.learning_rate
        penalty = divergence_estimator.estimate_probability(learning_rate) * score_decrease
        return ScoreEstimate(self.score, self.selection_free_estimate, penalty)


def score_cell(trials: Sequence[Trial], dev_set: DevSet, read_predictions: PredictionReader) -> CellScore:
    """Return the scores of one cell's `trials` on `dev_set`. At least one trial must be done."""
    evaluator, best_trials = dev_set.evaluator, get_best_configuration(trials)
    selected_trials, selection_seed_count = select_configuration(trials)
    predictions = read_predictions([*best_trials, *selected_trials])
    best_epoch_predictions = np.stack(
        [
            epoch_predictions[np.argmax(trial.scores)]
            for trial, epoch_predictions in zip(best_trials, predictions, strict=False)
        ]
    )
    score_estimate = dev_set.estimate_score(
        best_epoch_predictions, np.array([trial.score for trial in best_trials])
    )
    selection_free_estimate = None
    if selection_seed_count < len(selected_trials):
        held_out_predictions = _cross_validate_epochs(np.stack(predictions[len(best_trials) :]), dev_set)
        selection_free_estimate = dev_set.estimate_score(
            held_out_predictions, evaluator.compute_score(held_out_predictions), selection_seed_count
        )
    metric_scores = evaluator.compute_metric_scores(best_epoch_predictions)
    return CellScore(
        best_trials=best_trials,
        score=replace(score_estimate, search_variance=estimate_search_variance(trials, best_trials)),
        metric_scores={metric: float(scores.mean()) for metric, scores in metric_scores.items()},
        selected_trials=selected_trials,
        selection_free_estimate=selection_free_estimate,
        constant_score=float(evaluator.compute_score(np.zeros_like(best_epoch_predictions[0]))),
        is_constant=all(
            is_constant_prediction(evaluator.kind, trial_predictions, dev_set.majority_predictions)
            for trial_predictions in best_epoch_predictions
        ),
    )


def estimate_search_variance(trials: Sequence[Trial], best_trials: Sequence[Trial]) -> float:
    """Return the variance of the score of `best_trials` over repetitions of the search that ran `trials`.

    In this parametric bootstrap, each repetition adds seed noise to every configuration's mean and selects
    the highest. Diverged trials are excluded, since a divergence eliminates a better configuration by chance.
    """
    trial_groups = group_by_configuration(trial for trial in trials if not trial.diverged).values()
    if len(trial_groups) < 2 or len(best_trials) < 2:
        return 0.0
    best_scores = np.array([trial.score for trial in best_trials])
    means = np.array([fmean(trial.score for trial in seed_trials) for seed_trials in trial_groups])
    standard_errors = best_scores.std(ddof=1) / np.sqrt(list(map(len, trial_groups)))
    sampled_means = np.random.default_rng(0).normal(means, standard_errors, (RESAMPLE_COUNT, len(means)))
    # The expected squared difference between two searches' scores is twice the variance of each.
    return float(np.mean((means[sampled_means.argmax(axis=1)] - best_scores.mean()) ** 2) / 2)


def select_configuration(trials: Sequence[Trial]) -> tuple[list[Trial], int]:
    """Return the `trials` of the best configuration on the selection seeds, and the selection seed count.

    A search that eliminated a configuration after k seeds has selected on the first k seeds of every
    remaining configuration, so the scores of those seeds are biased. A selection among several remaining
    configurations uses half of the seeds.
    """
    trials_by_configuration = group_by_configuration(trials)
    seed_count = max(map(len, trials_by_configuration.values()))
    final_rung = [
        seed_trials for seed_trials in trials_by_configuration.values() if len(seed_trials) == seed_count
    ]
    failed_configurations = {trial.configuration for trial in trials if trial.status == "failed"}
    eliminated_seed_counts = [
        len(seed_trials)
        for configuration, seed_trials in trials_by_configuration.items()
        if len(seed_trials) < seed_count and configuration not in failed_configurations
    ]
    final_rung_seed_count = max(1, seed_count // 2) if len(final_rung) > 1 else 0
    selection_seed_count = max([*eliminated_seed_counts, final_rung_seed_count])
    selected_trials = max(
        final_rung, key=lambda seed_trials: get_rank_key(seed_trials[: max(1, selection_seed_count)])
    )
    return selected_trials, selection_seed_count


def _cross_validate_epochs(predictions: Array, dev_set: DevSet) -> Array:
    """Return, for each half of the dev rows, the predictions of the epoch that is best on the other half.

    `predictions` is [trial_count, epoch_count, row_count, ...], and the result has no epoch axis.
    """
    mask = dev_set.first_half_mask
    half_scores = dev_set.evaluator.compute_score(predictions, np.stack([mask, ~mask]))
    first_half_best_epoch_indices, second_half_best_epoch_indices = half_scores.argmax(axis=1).T
    trial_indices = np.arange(len(predictions))
    held_out_predictions: Array = predictions[trial_indices, first_half_best_epoch_indices]
    first_half_predictions = predictions[trial_indices, second_half_best_epoch_indices]
    if dev_set.evaluator.kind == "regression":
        # The halves may come from epochs with different offsets and scales, which distorts a correlation.
        held_out_predictions = _standardize_predictions(held_out_predictions)
        first_half_predictions = _standardize_predictions(first_half_predictions)
    held_out_predictions[:, mask] = first_half_predictions[:, mask]
    return held_out_predictions


def _standardize_predictions(predictions: Array) -> Array:
    """Return the z-scores of `predictions` [trial_count, row_count], or zeros for a constant trial."""
    centered_predictions = predictions - predictions.mean(axis=-1, keepdims=True, dtype=np.float64)
    standard_deviation = centered_predictions.std(axis=-1, keepdims=True)
    z_scores: Array = centered_predictions / np.where(standard_deviation > 0, standard_deviation, np.inf)
    return z_scores
