"""A task's dev labels and metrics. Every metric is a function of weighted sums over the rows.

A dev row's prediction is a class index (classification), a number (regression), its counts of correct and
of predicted entities (tagging), or its exact match and F1 (qa).
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mcbert_ray.config.tasks import TaskKind

Array = NDArray[Any]
ClassCountFormula = Callable[[Array, Array, Array], Array]
_MAX_DENSE_CLASS_COUNT = 8  # with more classes, one sparse matmul is faster than a dense matmul per class


@dataclass(frozen=True, eq=False)
class TaskEvaluator:
    """Scores predictions for a dev set. Its fields are stored in answers.json."""

    kind: TaskKind
    metrics: tuple[str, ...]  # the task's score is the mean of these metrics
    labels: Array  # [row_count]: the class index, the number, the entity count (tagging) or 1 (qa)
    classes: tuple[str, ...] = ()
    positive: int = 1  # the index of the positive class of `f1`
    # The row counts of consecutive subsets that are scored separately, such as MNLI's two dev sets.
    groups: Mapping[str, int] = field(default_factory=dict)

    @property
    def row_count(self) -> int:
        return len(self.labels)

    def compute_score(self, predictions: Array, weights: Array | None = None) -> Array:
        """Return the score out of 100, which is never NaN: [...], or [..., resample_count] with `weights`.

        `predictions` is [..., row_count], or [..., row_count, 2] for tagging and qa. `weights` is
        [resample_count, row_count]: each row's multiplicity. Spearman keeps the ranks of the full dev set.
        """
        score: Array = np.mean(list(self.compute_metric_scores(predictions, weights).values()), axis=0)
        return score

    def compute_metric_scores(self, predictions: Array, weights: Array | None = None) -> dict[str, Array]:
        """Return the score of each metric in each group, by name. The shapes are as in `compute_score`."""
        if self.kind in ("tagging", "qa"):
            predictions = np.moveaxis(predictions, -1, 0)
        scores, start_index = {}, 0
        for group_name, row_count in (self.groups or {"": self.row_count}).items():
            row_slice = slice(start_index, start_index := start_index + row_count)
            reducer = RowReducer(None if weights is None else weights[:, row_slice], self.kind)
            for metric in self.metrics:
                metric_value = _METRIC_FUNCTIONS[metric](
                    self, predictions[..., row_slice], self.labels[row_slice], reducer
                )
                scores[f"{group_name} {metric}".strip()] = 100 * metric_value
        return scores

    def to_record(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        return vars(self) | {"labels": self.labels.tolist(), "groups": dict(self.groups)}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Return the evaluator for a `record` from `to_record`."""
        metrics, class_names = tuple(record["metrics"]), tuple(record["classes"])
        labels = np.array(record["labels"])
        return cls(record["kind"], metrics, labels, class_names, record["positive"], record["groups"])


class RowReducer:
    """Reduces the last (row) axis, once per resample if `weights` [resample_count, row_count] is given."""

    def __init__(self, weights: Array | None, kind: TaskKind) -> None:
        # Counts are exact in fp32, and an fp32 matmul is twice as fast as an fp64 matmul.
        dtype = np.float64 if kind in ("regression", "qa") else np.float32
        self._weights = None if weights is None else weights.astype(dtype, copy=False).T

    def compute_sum(self, row_values: Array) -> Array:
        """Return the weighted sum of `row_values` [..., row_count]: [...] or [..., resample_count]."""
        if (weights := self._weights) is None:
            return np.asarray(row_values.sum(-1, dtype=np.float64))
        sums: Array = row_values.astype(weights.dtype).reshape(-1, len(weights)) @ weights
        return sums.reshape(*row_values.shape[:-1], -1).astype(np.float64)

    def compute_mean(self, row_values: Array) -> Array:
        """Return the weighted mean of `row_values` [..., row_count]: [...] or [..., resample_count]."""
        return _divide_or_zero(self.compute_sum(row_values), self.compute_sum(np.ones(row_values.shape[-1])))

    def reduce_class_counts(self, predictions: Array, labels: Array, formula: ClassCountFormula) -> Array:
        """Return `formula(correct_counts, predicted_counts, true_counts)`. Axis 0 of each count is the class.

        `predictions` is [..., row_count] and `labels` is [row_count]. Classes that occur in no row may be
        omitted, so that the cost is linear in `row_count`.
        """
        class_count = int(max(predictions.max(), labels.max())) + 1
        if class_count <= _MAX_DENSE_CLASS_COUNT:
            class_indices = np.arange(class_count).reshape(-1, *[1] * predictions.ndim)
            is_predicted, is_true = predictions == class_indices, labels == class_indices
            return formula(*map(self.compute_sum, (is_predicted & is_true, is_predicted, is_true)))
        prediction_sets = predictions.reshape(-1, len(labels))
        scores = np.array(
            [formula(*self._count_classes(prediction_set, labels)) for prediction_set in prediction_sets]
        )
        return scores.reshape((*predictions.shape[:-1], *scores.shape[1:]))

    def _count_classes(self, predictions: Array, labels: Array) -> Array:
        """Return the correct, predicted and true counts of each class in `predictions` or `labels`.

        The inputs are [row_count]. The result is [3, class_count], with a last resample axis if weighted.
        """
        from scipy import sparse  # deferred: the import is slow, and only tasks with many classes need it

        unique_classes, class_indices = np.unique(np.r_[predictions, labels], return_inverse=True)
        (predictions, labels), row_indices = class_indices.reshape(2, -1), np.arange(len(labels))
        count_indices = np.r_[labels, predictions + len(unique_classes), labels + 2 * len(unique_classes)]
        indicators = np.r_[predictions == labels, np.ones(2 * len(labels))].astype(np.float32)
        indicator_matrix = sparse.csr_array(
            (indicators, (count_indices, np.tile(row_indices, 3))),
            shape=(3 * len(unique_classes), len(labels)),
        )
        counts: Array = indicator_matrix.sum(1) if self._weights is None else indicator_matrix @ self._weights
        return counts.astype(np.float64).reshape(3, len(unique_classes), *counts.shape[1:])


def _divide_or_zero(numerator: Array, denominator: Array) -> Array:
    """Return `numerator` / `denominator`, or 0 unless `denominator` is positive, as scikit-learn does."""
    quotient: Array = np.where(denominator > 0, numerator / np.where(denominator > 0, denominator, 1), 0.0)
    return quotient


def _compute_f1_from_counts(correct_counts: Array, predicted_counts: Array, true_counts: Array) -> Array:
    return _divide_or_zero(2 * correct_counts, predicted_counts + true_counts)


def _compute_macro_f1_from_counts(
    correct_counts: Array, predicted_counts: Array, true_counts: Array
) -> Array:
    class_scores = _compute_f1_from_counts(correct_counts, predicted_counts, true_counts)
    return _divide_or_zero(class_scores.sum(0), (predicted_counts + true_counts > 0).sum(0))


def _compute_matthews_from_counts(
    correct_counts: Array, predicted_counts: Array, true_counts: Array
) -> Array:
    row_count = true_counts.sum(0)
    covariance = row_count * correct_counts.sum(0) - (predicted_counts * true_counts).sum(0)
    variance_product = (row_count**2 - (predicted_counts**2).sum(0)) * (
        row_count**2 - (true_counts**2).sum(0)
    )
    return _divide_or_zero(covariance, np.sqrt(np.maximum(variance_product, 0)))


def _compute_ranks(row_values: Array) -> Array:
    """Return the ranks of `row_values`, averaged over ties, without the 1-second import of scipy.stats."""
    _, unique_indices, tie_counts = np.unique(row_values, return_inverse=True, return_counts=True)
    ranks: Array = (np.cumsum(tie_counts) - (tie_counts - 1) / 2)[unique_indices]
    return ranks


def _compute_accuracy(_: TaskEvaluator, predictions: Array, labels: Array, reducer: RowReducer) -> Array:
    return reducer.compute_mean(predictions == labels)


def _compute_f1(evaluator: TaskEvaluator, predictions: Array, labels: Array, reducer: RowReducer) -> Array:
    if evaluator.kind == "qa":
        return reducer.compute_mean(predictions[1])
    is_predicted, is_true = predictions == evaluator.positive, labels == evaluator.positive
    return _compute_f1_from_counts(*map(reducer.compute_sum, (is_predicted & is_true, is_predicted, is_true)))


def _compute_macro_f1(_: TaskEvaluator, predictions: Array, labels: Array, reducer: RowReducer) -> Array:
    return reducer.reduce_class_counts(predictions, labels, _compute_macro_f1_from_counts)


def _compute_matthews(_: TaskEvaluator, predictions: Array, labels: Array, reducer: RowReducer) -> Array:
    return reducer.reduce_class_counts(predictions, labels, _compute_matthews_from_counts)


def _compute_pearson(_: TaskEvaluator, predictions: Array, labels: Array, reducer: RowReducer) -> Array:
    # Pearson's r = cov(x, y) / sqrt(var(x) * var(y)). Subtracting the first value makes the variance of
    # constant predictions exactly zero.
    x, y = predictions.astype(np.float64) - predictions[..., :1], labels.astype(np.float64) - labels[0]
    mean_x, mean_y = reducer.compute_mean(x), reducer.compute_mean(y)
    variance_product = (reducer.compute_mean(x * x) - mean_x**2) * (reducer.compute_mean(y * y) - mean_y**2)
    covariance = reducer.compute_mean(x * y) - mean_x * mean_y
    return _divide_or_zero(covariance, np.sqrt(np.maximum(variance_product, 0))).clip(-1, 1)


def _compute_spearman(
    evaluator: TaskEvaluator, predictions: Array, labels: Array, reducer: RowReducer
) -> Array:
    predicted_ranks = np.apply_along_axis(_compute_ranks, -1, predictions)
    return _compute_pearson(evaluator, predicted_ranks, _compute_ranks(labels), reducer)


def _compute_entity_f1(_: TaskEvaluator, predictions: Array, labels: Array, reducer: RowReducer) -> Array:
    correct_counts, predicted_counts = predictions
    return _compute_f1_from_counts(*map(reducer.compute_sum, (correct_counts, predicted_counts, labels)))


def _compute_exact_match(_: TaskEvaluator, predictions: Array, labels: Array, reducer: RowReducer) -> Array:
    return reducer.compute_mean(predictions[0])


_METRIC_FUNCTIONS: dict[str, Callable[[TaskEvaluator, Array, Array, RowReducer], Array]] = {
    "accuracy": _compute_accuracy,
    "f1": _compute_f1,
    "macro_f1": _compute_macro_f1,
    "matthews": _compute_matthews,
    "pearson": _compute_pearson,
    "spearman": _compute_spearman,
    "entity_f1": _compute_entity_f1,
    "exact_match": _compute_exact_match,
}
