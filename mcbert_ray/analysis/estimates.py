"""Score estimates with their variances, and the propagation of those variances to means and differences."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

RESAMPLE_COUNT = 200
SIGNIFICANCE_LEVEL = 0.05
UPPER_QUANTILE = 1 - SIGNIFICANCE_LEVEL / 2
MIN_P_VALUE = 1e-15
MAX_SCORE = 100.0

FloatArray = NDArray[np.floating]


@dataclass(frozen=True)
class VarianceComponent:
    """The variance of a mean over seeds. With one seed, it is NaN and has 0 degrees of freedom."""

    variance: float
    degrees_of_freedom: int


@dataclass(frozen=True)
class Estimate:
    """A point estimate with its variance over seeds, dev rows and repetitions of the search."""

    value: float
    seed_components: tuple[VarianceComponent, ...]
    # [RESAMPLE_COUNT]: the value on each bootstrap resample of the dev rows. All models use a task's
    # resamples in the same order, so the bootstrap of a difference is paired.
    bootstrap_values: FloatArray
    search_variance: float = 0.0  # the variance from selecting the best configuration
    # The lower bound of `row_variance`. The bootstrap variance is 0 if all rows are correct or models agree.
    min_row_variance: float = 0.0

    @property
    def seed_margin(self) -> float:
        """The half-width of the 95% confidence interval over seeds alone. NaN with one seed."""
        return _compute_welch_margin(self.seed_components, SIGNIFICANCE_LEVEL)

    @property
    def margin(self) -> float:
        """The half-width of the 95% confidence interval over seeds, dev rows and the search."""
        return self.compute_margin(SIGNIFICANCE_LEVEL)

    @cached_property
    def row_variance(self) -> float:
        return max(float(self.bootstrap_values.var(ddof=1)), self.min_row_variance)

    def compute_margin(self, alpha: float) -> float:
        """Return the half-width of the 1 - `alpha` confidence interval.

        The seed term and the row-and-search term use separate t quantiles, which is conservative.
        """
        row_and_search_sd = math.sqrt(self.row_variance + self.search_variance)
        return math.hypot(
            _compute_welch_margin(self.seed_components, alpha),
            stdtrit(RESAMPLE_COUNT - 1, alpha / 2) * row_and_search_sd,
        )

    def compute_p_value(self) -> float:
        """Return the lowest `alpha` at which the interval excludes 0, or NaN if there is no interval."""
        from scipy.optimize import brentq  # slow to import, and a cached report does not need it

        def compute_excess_margin(log_alpha: float) -> float:
            return self.compute_margin(math.exp(log_alpha)) - abs(self.value)

        if math.isnan(self.margin):
            return math.nan
        if compute_excess_margin(0) >= 0:
            return 1.0
        if compute_excess_margin(math.log(MIN_P_VALUE)) <= 0:
            return MIN_P_VALUE
        return math.exp(brentq(compute_excess_margin, math.log(MIN_P_VALUE), 0))


@dataclass(frozen=True)
class ScoreEstimate:
    """The paper's score and the selection-free score of a model at a budget, on a task or a mean of tasks."""

    score: Estimate
    selection_free_estimate: Estimate | None
    divergence_penalty: float  # the expected score loss from divergence, even if no scored seed diverged

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of `score` over seeds, dev rows and the search."""
        value, margin = self.score.value, self.score.margin
        return value - margin, min(value + margin, MAX_SCORE)

    @property
    def seed_interval(self) -> tuple[float, float]:
        margin = self.score.seed_margin
        return self.score.value - margin, self.score.value + margin

    @property
    def selection_free_interval(self) -> tuple[float, float] | None:
        if self.selection_free_estimate is None:
            return None
        value, margin = self.selection_free_estimate.value, self.selection_free_estimate.margin
        return value - margin - self.divergence_penalty, min(value + margin, MAX_SCORE)


def compute_min_row_variance(row_count: int) -> float:
    """Return the variance whose 95% margin is that of Wilson's interval for a perfect score.

    The margin is `100 z² / (row_count + z²)`, where `z` is the standard normal quantile at `UPPER_QUANTILE`.
    """
    z = float(ndtri(UPPER_QUANTILE))
    return (100 * z / (row_count + z**2)) ** 2


def estimate_seed_mean(
    scores: FloatArray, bootstrap_scores: FloatArray, excluded_seed_count: int = 0
) -> Estimate:
    """Return the mean of `scores` [seed_count], given `bootstrap_scores` [seed_count, RESAMPLE_COUNT].

    The first `excluded_seed_count` seeds are excluded from the mean, but still count toward the variance.
    """
    variance = float(scores.var(ddof=1)) if len(scores) > 1 else math.nan
    component = VarianceComponent(variance / (len(scores) - excluded_seed_count), len(scores) - 1)
    return Estimate(
        float(scores[excluded_seed_count:].mean()),
        (component,),
        bootstrap_scores[excluded_seed_count:].mean(axis=0),
    )


def subtract_estimates(first_estimate: Estimate, second_estimate: Estimate) -> Estimate:
    """Return `first_estimate` minus `second_estimate`."""
    return _compute_weighted_sum([first_estimate, second_estimate], [1, -1])


def average_tasks(task_estimates: Iterable[ScoreEstimate]) -> ScoreEstimate:
    """Return the unweighted mean of one replica's `task_estimates`."""
    return _average_score_estimates(list(task_estimates), _compute_task_mean)


def average_replicas(replica_estimates: Iterable[ScoreEstimate]) -> ScoreEstimate:
    """Return the mean of `replica_estimates`. Their variance includes that of the fine-tuning seeds."""
    return _average_score_estimates(list(replica_estimates), _compute_replica_mean)


def _average_score_estimates(
    estimates: Sequence[ScoreEstimate], compute_mean: Callable[[Sequence[Estimate]], Estimate]
) -> ScoreEstimate:
    selection_free_estimates = [
        estimate.selection_free_estimate for estimate in estimates if estimate.selection_free_estimate
    ]
    return ScoreEstimate(
        compute_mean([estimate.score for estimate in estimates]),
        compute_mean(selection_free_estimates) if len(selection_free_estimates) == len(estimates) else None,
        fmean(estimate.divergence_penalty for estimate in estimates),
    )


def _compute_task_mean(estimates: Sequence[Estimate]) -> Estimate:
    return _compute_weighted_sum(estimates, [1 / len(estimates)] * len(estimates))


def _compute_replica_mean(estimates: Sequence[Estimate]) -> Estimate:
    if len(estimates) == 1:
        return estimates[0]
    mean_estimate = estimate_seed_mean(
        np.array([estimate.value for estimate in estimates]),
        np.stack([estimate.bootstrap_values for estimate in estimates]),
    )
    return replace(mean_estimate, min_row_variance=estimates[0].min_row_variance)


def _compute_weighted_sum(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    terms = list(zip(estimates, weights, strict=True))
    return Estimate(
        sum(weight * term.value for term, weight in terms),
        tuple(
            VarianceComponent(weight**2 * component.variance, component.degrees_of_freedom)
            for term, weight in terms
            for component in term.seed_components
        ),
        np.sum([weight * term.bootstrap_values for term, weight in terms], axis=0),
        sum(weight**2 * term.search_variance for term, weight in terms),
        sum(weight**2 * term.min_row_variance for term, weight in terms),
    )


def _compute_welch_margin(components: Sequence[VarianceComponent], alpha: float) -> float:
    """Return the t margin of the sum of `components`, with Welch-Satterthwaite degrees of freedom."""
    if not all(component.degrees_of_freedom for component in components):
        return math.nan
    variance = sum(component.variance for component in components)
    if variance < 1e-18:
        return 0.0
    degrees_of_freedom = variance**2 / sum(
        component.variance**2 / component.degrees_of_freedom for component in components
    )
    return -float(stdtrit(degrees_of_freedom, alpha / 2)) * math.sqrt(variance)
