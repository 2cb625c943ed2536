"""Classifies a model's health from its validation history. Does not import torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from mcbert_ray.errors import McbertError

# Thresholds on a validation loss divided by its baseline, the loss of a model that ignores the context.
MIN_PLATEAU_RATIO, MAX_PLATEAU_RATIO = 0.97, 1.03
MAX_TRAINED_RATIO = 0.9
MAX_PLATEAU_STEPS = 20_000  # counted from the end of the warmup
MIN_LOSS_DECREASE = 0.01  # the relative decrease of the masked-token loss between consecutive validations
STOP_VALIDATION_COUNT = 3
MIN_RECALL = 0.01
MIN_PRECISION_LIFT = 1.5  # the ratio to the replaced fraction, which is a random detector's precision

type Metrics = Mapping[str, float]
type History = Mapping[int, Metrics]  # validation metrics by step


class Health(StrEnum):
    """A model's health states, in ascending order of severity. The values are stored."""

    OK = "ok"
    CONSTANT = "constant"  # a fine-tuned model that predicts the same value for all dev rows
    PLATEAU = "plateau"
    COLLAPSED = "collapsed"

    @property
    def severity(self) -> int:
        return list(Health).index(self)


class CollapsedError(McbertError):
    """Pre-training was stopped because the model stayed collapsed."""


class Diagnosis(NamedTuple):
    health: Health
    reason: str = ""


@dataclass(frozen=True)
class HealthCheck:
    unigram_loss: float  # the loss of the corpus's unigram distribution on the masked validation tokens
    main_loss_name: str | None  # None unless the objective has a controller
    warmup_steps: int
    validation_interval: int

    def diagnose_step(self, history: History, step: int) -> Diagnosis:
        """Return the health at `step`, which must be in `history`. Later steps have no effect."""
        metrics = history[step]
        if not (reason := self._format_mlm_failure(metrics) or self._format_detection_failure(metrics)):
            return Diagnosis(Health.OK)
        metric_points = [history[point_step] for point_step in sorted(history) if point_step <= step]
        has_regressed = self._has_unrecovered_spike(metric_points) or any(
            self._has_regressed(earlier_metrics, metrics) for earlier_metrics in metric_points[:-1]
        )
        is_stalled = step > self.warmup_steps + MAX_PLATEAU_STEPS and not self._is_improving(history, step)
        return Diagnosis(Health.COLLAPSED if has_regressed or is_stalled else Health.PLATEAU, reason)

    def should_stop(self, history: History, step: int) -> bool:
        """Return whether the last `STOP_VALIDATION_COUNT` regular validations up to `step` show collapse."""
        validation_steps = [step - index * self.validation_interval for index in range(STOP_VALIDATION_COUNT)]
        return min(validation_steps) >= self.warmup_steps and all(
            point_step in history and self.diagnose_step(history, point_step).health is Health.COLLAPSED
            for point_step in validation_steps
        )

    def _format_mlm_failure(self, metrics: Metrics) -> str:
        """Return why the masked-token loss is too high, or "" if it is within its threshold.

        A controller's loss need not be below the unigram loss, since only the main encoder is fine-tuned.
        """
        max_ratio = MAX_PLATEAU_RATIO if self.main_loss_name else MIN_PLATEAU_RATIO
        if self._get_mlm_ratio(metrics) <= max_ratio:
            return ""
        return (
            f"the masked-token loss is {metrics['mlm']:.2f}, and the unigram loss is {self.unigram_loss:.2f}"
        )

    def _format_detection_failure(self, metrics: Metrics) -> str:
        if (
            not self.main_loss_name
            or (detection_ratio := self._get_detection_ratio(metrics)) <= MAX_TRAINED_RATIO
        ):
            return ""
        min_precision = MIN_PRECISION_LIFT * metrics["replaced_share"]
        is_detecting = metrics["recall"] >= MIN_RECALL and metrics["precision"] >= min_precision
        # Until the controller leaves its plateau, token frequencies alone lower the detection loss slightly.
        if self._get_mlm_ratio(metrics) <= MIN_PLATEAU_RATIO and (
            detection_ratio <= MIN_PLATEAU_RATIO or is_detecting
        ):
            return ""
        return (
            f"the detection loss is {metrics[self.main_loss_name]:.2f}, and the detection baseline is "
            f"{metrics['blind_loss']:.2f} (recall {metrics['recall']:.1%}, precision "
            f"{metrics['precision']:.1%} on replaced tokens)"
        )

    def _has_unrecovered_spike(self, metric_points: Sequence[Metrics]) -> bool:
        """Return whether the masked-token loss rose above the unigram loss and has stayed above it."""
        min_ratio, has_spike = math.inf, False
        for mlm_ratio in map(self._get_mlm_ratio, metric_points):
            has_spike = mlm_ratio > MAX_PLATEAU_RATIO * (1 if has_spike else max(1, min_ratio))
            min_ratio = min(min_ratio, mlm_ratio)
        return has_spike

    def _has_regressed(self, earlier_metrics: Metrics, metrics: Metrics) -> bool:
        """Return whether the network that fails in `metrics` was past its plateau in `earlier_metrics`."""
        earlier_mlm_ratio, mlm_ratio = self._get_mlm_ratio(earlier_metrics), self._get_mlm_ratio(metrics)
        if earlier_mlm_ratio <= MAX_TRAINED_RATIO and mlm_ratio > MIN_PLATEAU_RATIO:
            return True
        # Samples of an untrained or tempered controller are easy to detect, so those losses are ignored.
        had_hard_samples = earlier_mlm_ratio <= MAX_TRAINED_RATIO and earlier_metrics.get("sharpness") == 1
        return had_hard_samples and self._get_detection_ratio(earlier_metrics) <= MAX_TRAINED_RATIO

    def _is_improving(self, history: History, step: int) -> bool:
        earlier_metrics = history.get(step - self.validation_interval)
        return (
            earlier_metrics is None or history[step]["mlm"] < (1 - MIN_LOSS_DECREASE) * earlier_metrics["mlm"]
        )

    def _get_mlm_ratio(self, metrics: Metrics) -> float:
        return metrics.get("mlm", 0) / self.unigram_loss if self.unigram_loss else 0.0

    def _get_detection_ratio(self, metrics: Metrics) -> float:
        if not self.main_loss_name or not metrics["blind_loss"]:
            return 0.0
        return metrics[self.main_loss_name] / metrics["blind_loss"]
