"""The hyperparameters and the result of one fine-tuning trial. Does not import torch."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from mcbert_ray.config.base import Precision
from mcbert_ray.config.duration import Duration

DEFAULT_WARMUP = Duration(6, "%")


@dataclass(frozen=True)
class Hyperparameters:
    """The field names are stored as columns, and hashed into `Trial.id`."""

    learning_rate: float
    batch_size: int
    seed: int
    epochs: int
    warmup: Duration = DEFAULT_WARMUP
    weight_decay: float = 0.1
    layer_decay: float = 1.0
    precision: Precision = "auto"
    dropout: float | None = None  # None keeps the checkpoint's dropout probabilities


@dataclass(frozen=True)
class FinetuneResult:
    scores: list[float]  # one per epoch, never NaN; at most 100, and below 0 only for a negative correlation
    predictions: NDArray[Any]  # [epoch_count, dev_row_count, ...], for `TaskEvaluator.compute_score`
    diverged: bool
    elapsed_seconds: float
    backend_summary: str = ""  # a summary of the kernels and options that the trial used
    warnings: tuple[str, ...] = ()  # messages about backends that could not be used
