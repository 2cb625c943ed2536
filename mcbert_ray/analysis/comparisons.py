"""Significance tests between models, with pre-training variance and Holm's correction."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product

import numpy as np

from mcbert_ray.analysis.aggregation import ResultKey, ResultsByKey
from mcbert_ray.analysis.estimates import (
    SIGNIFICANCE_LEVEL,
    Estimate,
    ScoreEstimate,
    VarianceComponent,
    subtract_estimates,
)
from mcbert_ray.checkpoints.index import PUBLISHED_BUDGET
from mcbert_ray.config.objectives import UNTRAINED_NAME
from mcbert_ray.pretrain.health import Health

BASELINE_BUDGETS = (UNTRAINED_NAME, PUBLISHED_BUDGET)
PUBLISHED_PRETRAIN_SD = 0.57  # the SD of the GLUE mean over seeds; affects only `required_pretrain_seeds`
TARGET_POWER = 0.8
MAX_REQUIRED_SEED_COUNT = 1000
_UNKNOWN_VARIANCE = (VarianceComponent(math.nan, 0),)


@dataclass(frozen=True)
class Comparison:
    """The test of `first_key` minus `second_key`. The remaining fields are columns of comparisons.csv."""

    first_key: ResultKey
    second_key: ResultKey
    difference: float
    low: float  # NaN, like `high` and the p-values, if a variance cannot be estimated
    high: float
    unadjusted_p_value: float
    p_value: float  # Holm-adjusted over all comparisons
    selection_free_difference: float  # NaN if either model has no selection-free score
    distinguishable: bool
    required_pretrain_seeds: float  # NaN if not applicable, and infinite above MAX_REQUIRED_SEED_COUNT


@dataclass(frozen=True)
class ReplicaSample:
    """One model's replicas, as one sample of a two-sample test."""

    budget: str
    estimate: ScoreEstimate
    replica_count: int
    is_healthy: bool

    @property
    def is_fixed(self) -> bool:
        """Whether the model is published: a fixed artifact, not a random sample from a training method."""
        return self.budget == PUBLISHED_BUDGET

    @property
    def seed_variance(self) -> float:
        """The score's variance: over replicas if there are several, else over fine-tuning seeds, else 0."""
        return float(np.nansum([component.variance for component in self.estimate.score.seed_components]))

    @property
    def method_components(self) -> tuple[VarianceComponent, ...]:
        """The seed variance of the method's score, which is unknown with a single pre-training run."""
        is_known = self.is_fixed or self.replica_count > 1
        return self.estimate.score.seed_components if is_known else _UNKNOWN_VARIANCE


def compare_results(results: ResultsByKey) -> list[Comparison]:
    """Return every comparison among `results`. The comparisons form one family for Holm's correction."""
    samples = {
        key: ReplicaSample(
            key.budget, result.estimate, len(result.replica_estimates), result.health is Health.OK
        )
        for key, result in results.items()
        if result.replica_estimates
    }
    keys_by_task = defaultdict(list)
    for key in samples:
        keys_by_task[key.task].append(key)
    pairs = [pair for keys in keys_by_task.values() for pair in _iter_pairs(keys)]
    differences = [
        estimate_difference(samples[first_key], samples[second_key]) for first_key, second_key in pairs
    ]
    p_values = [difference.compute_p_value() for difference in differences]
    comparisons = []
    for (first_key, second_key), difference, p_value, adjusted_p_value in zip(
        pairs, differences, p_values, adjust_p_values(p_values), strict=True
    ):
        first_sample, second_sample = samples[first_key], samples[second_key]
        selection_free_difference = _compute_selection_free_difference(
            first_sample.estimate, second_sample.estimate
        )
        # Best-epoch scores favor the noisier model, so the selection-free difference must have the same sign.
        is_consistent = (
            math.isnan(selection_free_difference) or selection_free_difference * difference.value > 0
        )
        is_higher_model_healthy = (first_sample if difference.value > 0 else second_sample).is_healthy
        is_significant = adjusted_p_value < SIGNIFICANCE_LEVEL and is_consistent and is_higher_model_healthy
        needs_more_seeds = is_higher_model_healthy and not is_significant
        seed_count = (
            count_required_seeds(first_sample, second_sample, SIGNIFICANCE_LEVEL / len(pairs))
            if needs_more_seeds
            else math.nan
        )
        comparisons.append(
            Comparison(
                first_key=first_key,
                second_key=second_key,
                difference=difference.value,
                low=difference.value - difference.margin,
                high=difference.value + difference.margin,
                unadjusted_p_value=p_value,
                p_value=adjusted_p_value,
                selection_free_difference=selection_free_difference,
                distinguishable=is_significant,
                required_pretrain_seeds=seed_count,
            )
        )
    return comparisons


def estimate_difference(first_sample: ReplicaSample, second_sample: ReplicaSample) -> Estimate:
    """Return `first_sample` minus `second_sample`.

    The margin is NaN if the pre-training variance cannot be estimated.
    """
    difference = subtract_estimates(first_sample.estimate.score, second_sample.estimate.score)
    if not _can_pool_variances(first_sample, second_sample):
        return replace(
            difference, seed_components=first_sample.method_components + second_sample.method_components
        )
    replica_counts = np.array([first_sample.replica_count, second_sample.replica_count])
    variances = np.array([first_sample.seed_variance, second_sample.seed_variance])
    if not (degrees_of_freedom := int(replica_counts.sum()) - 2):
        return replace(difference, seed_components=_UNKNOWN_VARIANCE)
    pooled_variance = ((replica_counts - 1) * replica_counts * variances).sum() / degrees_of_freedom
    # With unequal counts, pooling underestimates the variance if the model with fewer replicas is noisier.
    variance = max(pooled_variance * (1 / replica_counts).sum(), variances.sum())
    return replace(difference, seed_components=(VarianceComponent(float(variance), degrees_of_freedom),))


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Return Holm's step-down adjustment of `p_values`. A NaN does not count as a test, and stays NaN."""
    adjusted_p_values = np.array(p_values, float)
    sorted_indices = np.argsort(adjusted_p_values)[: np.isfinite(adjusted_p_values).sum()]
    scaled_p_values = adjusted_p_values[sorted_indices] * np.arange(len(sorted_indices), 0, -1)
    adjusted_p_values[sorted_indices] = np.maximum.accumulate(scaled_p_values).clip(max=1)
    return list(map(float, adjusted_p_values))


def count_required_seeds(first_sample: ReplicaSample, second_sample: ReplicaSample, alpha: float) -> float:
    """Return the lowest `pretrain.seeds` that detects the observed difference at `alpha` with `TARGET_POWER`.

    The difference is `first_sample` minus `second_sample`. The count is a lower bound, since it assumes that
    the variance over dev rows is also inversely proportional to the replica count.
    """
    trained_samples = [sample for sample in (first_sample, second_sample) if not sample.is_fixed]
    fixed_components = tuple(
        component
        for sample in (first_sample, second_sample)
        if sample.is_fixed
        for component in sample.method_components
    )
    if not trained_samples or not all(component.degrees_of_freedom for component in fixed_components):
        return math.nan
    difference = subtract_estimates(first_sample.estimate.score, second_sample.estimate.score)
    variances = list(map(_estimate_replica_variance, trained_samples))
    current_seed_count = min(sample.replica_count for sample in trained_samples)

    def has_sufficient_power(seed_count: int) -> bool:
        components = tuple(VarianceComponent(variance / seed_count, seed_count - 1) for variance in variances)
        if _can_pool_variances(first_sample, second_sample):
            components = (VarianceComponent(sum(variances) / seed_count, 2 * (seed_count - 1)),)
        projected_difference = replace(
            difference,
            seed_components=components + fixed_components,
            bootstrap_values=difference.bootstrap_values * math.sqrt(current_seed_count / seed_count),
            search_variance=0,
        )
        significance_margin = projected_difference.compute_margin(alpha)
        power_margin = projected_difference.compute_margin(2 * (1 - TARGET_POWER))
        return significance_margin + power_margin <= abs(difference.value)

    seed_counts = range(current_seed_count + 1, MAX_REQUIRED_SEED_COUNT + 1)
    seed_count_index = bisect.bisect_left(seed_counts, True, key=has_sufficient_power)
    return seed_counts[seed_count_index] if seed_count_index < len(seed_counts) else math.inf


def _estimate_replica_variance(sample: ReplicaSample) -> float:
    if sample.replica_count > 1:
        return sample.seed_variance * sample.replica_count
    return PUBLISHED_PRETRAIN_SD**2 + sample.seed_variance + sample.estimate.score.search_variance


def _can_pool_variances(first_sample: ReplicaSample, second_sample: ReplicaSample) -> bool:
    """Return whether to pool the variances of `first_sample` and `second_sample`, as in Student's test.

    The test is exact for identical methods, whose variances are equal. No third model's replicas are pooled,
    since a stable model would mask the variance of two unstable models.
    """
    return (
        first_sample.budget == second_sample.budget
        and not first_sample.is_fixed
        and first_sample.is_healthy
        and second_sample.is_healthy
    )


def _compute_selection_free_difference(
    first_estimate: ScoreEstimate, second_estimate: ScoreEstimate
) -> float:
    if first_estimate.selection_free_estimate and second_estimate.selection_free_estimate:
        return first_estimate.selection_free_estimate.value - second_estimate.selection_free_estimate.value
    return math.nan


def _iter_pairs(keys: Sequence[ResultKey]) -> Iterator[tuple[ResultKey, ResultKey]]:
    """Yield pairs of `keys`: checkpoints at one budget, each checkpoint and baseline, then two baselines."""
    baseline_keys = [key for budget in BASELINE_BUDGETS for key in keys if key.budget == budget]
    trained_keys = [key for key in keys if key.budget not in BASELINE_BUDGETS]
    yield from (pair for pair in combinations(trained_keys, 2) if pair[0].budget == pair[1].budget)
    yield from product(trained_keys, baseline_keys)
    yield from combinations(baseline_keys, 2)
