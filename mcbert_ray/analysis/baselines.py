"""The majority-class baseline of a task, and detection of constant predictions."""

import numpy as np

from mcbert_ray.config.tasks import PER_TEXT_KINDS, TaskKind
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.tasks.metrics import Array, TaskEvaluator
from mcbert_ray.tasks.question_answering import score_answer
from mcbert_ray.tasks.store import read_examples


def get_majority_predictions(evaluator: TaskEvaluator) -> Array:
    """Return baseline predictions [row_count, ...] for the dev set of `evaluator`.

    They are the most frequent class for classification, and zeros for every other task kind.
    """
    if evaluator.kind == "classification":
        return np.full(evaluator.row_count, np.bincount(evaluator.labels).argmax())
    return np.zeros(evaluator.row_count if evaluator.kind == "regression" else (evaluator.row_count, 2))


def read_majority_predictions(run: StoragePath, task: str, evaluator: TaskEvaluator) -> Array:
    """Return the baseline predictions of `task` in `run`. The `qa` baseline is the empty answer."""
    if evaluator.kind != "qa":
        return get_majority_predictions(evaluator)
    return np.array([score_answer("", label["texts"]) for label in read_examples(run, task, "dev").labels])


def is_constant_prediction(kind: TaskKind, predictions: Array, majority_predictions: Array) -> bool:
    """Return whether one epoch's `predictions` [row_count, ...] do not depend on the input."""
    return (
        not np.ptp(predictions)
        if kind in PER_TEXT_KINDS
        else np.array_equal(predictions, majority_predictions)
    )
