"""Records a training run's throughput, metrics and health. Does not import torch."""

import time
from collections.abc import Mapping

from mcbert_ray.pretrain.callback import TrainingStatus
from mcbert_ray.pretrain.health import Diagnosis, Health, HealthCheck
from mcbert_ray.pretrain.metric_history import MetricHistory
from mcbert_ray.pretrain.plan import PretrainPlan

MAX_TRAIN_POINT_COUNT = 1000
PLATEAU_WARNING_FRACTION = 0.5  # a plateau within this fraction of `last_step` gives no warning


class MetricsLogger:
    def __init__(self, plan: PretrainPlan, device_type: str, device_count: int) -> None:
        """`device_count` is the number of GPUs or cores of all ranks, and `device_type` is GPU or CPU."""
        self._plan, self._device_count = plan, device_count
        self.history = MetricHistory(plan.directory, plan.flops_per_step, device_type)
        self.warnings: list[str] = []
        self.nonfinite_step_count = 0  # consecutive steps only
        self.steps_per_second = 0.0
        self.diagnosis = Diagnosis(Health.OK)  # the result of the latest validation
        self._train_metrics: dict[str, float] = {}
        self._previous_step = self._last_point_step = 0
        self._previous_time = time.perf_counter()
        self._data_wait_seconds = self._data_wait_fraction = 0.0

    def start_timer(self, step: int) -> None:
        self._previous_step, self._previous_time = step, time.perf_counter()

    def record_steps(self, step: int, nonfinite_count: int, data_wait_seconds: float) -> None:
        """Record the steps since the last call, up to `step`. `data_wait_seconds` is cumulative."""
        step_count, elapsed_seconds = step - self._previous_step, self._add_elapsed_time()
        self._previous_step, self.steps_per_second = step, step_count / elapsed_seconds
        self.nonfinite_step_count = (
            self.nonfinite_step_count + step_count if nonfinite_count >= step_count else 0
        )
        self._data_wait_fraction = (data_wait_seconds - self._data_wait_seconds) / elapsed_seconds
        self._data_wait_seconds = data_wait_seconds

    def log_train_metrics(self, step: int, metrics: Mapping[str, float], backend_summary: str) -> None:
        """Log `metrics` with the throughput that `record_steps` last measured."""
        self._train_metrics = {
            **metrics,
            "tokens_per_second": self.steps_per_second * self._plan.tokens_per_step,
            "waiting_for_data": self._data_wait_fraction,
            "learning_rate": self._plan.get_learning_rate(step - 1),
        }
        self.history.backend_summary = backend_summary
        if step - self._last_point_step >= self._plan.last_step / MAX_TRAIN_POINT_COUNT:
            self._last_point_step = step
            self.history.add_point("train", step, self._train_metrics)

    def log_validation_metrics(
        self, step: int, metrics: Mapping[str, float], health_check: HealthCheck
    ) -> None:
        """Log `metrics` and the health at `step`. `metrics` is empty after a non-finite loss."""
        self._add_elapsed_time()
        if not metrics:
            return
        self.history.add_point("validation", step, {**metrics, "unigram_loss": health_check.unigram_loss})
        validation_points = self.history.points_by_split["validation"]
        health, reason = self.diagnosis = health_check.diagnose_step(validation_points, step)
        for checkpoint in self._plan.checkpoints:
            if self._plan.get_checkpoint_step(checkpoint) == step:
                self.history.checkpoint_health[checkpoint.budget_name] = health
        if step == max(validation_points):
            is_early_plateau = (
                health is Health.PLATEAU and step <= PLATEAU_WARNING_FRACTION * self._plan.last_step
            )
            health_text = "has collapsed" if health is Health.COLLAPSED else "is still on its first plateau"
            message = f"{self._plan.name} {health_text} at step {step:,}: {reason}"
            self.history.latest_health = health
            self.history.health_warnings = [] if health is Health.OK or is_early_plateau else [message]

    def get_status(self, step: int, saved_step: int | None) -> TrainingStatus:
        return TrainingStatus(
            step=step,
            saved_step=saved_step,
            train_metrics=self._train_metrics,
            validation_metrics=self.history.points_by_split["validation"].get(step),
            validation_health=self.diagnosis.health,
            health_warnings=self.history.health_warnings,
            warnings=self.warnings,
            backend_summary=self.history.backend_summary,
        )

    def _add_elapsed_time(self) -> float:
        """Add the seconds since the last call to the history's totals, and return those seconds."""
        elapsed_seconds, self._previous_time = time.perf_counter() - self._previous_time, time.perf_counter()
        self.history.elapsed_seconds += elapsed_seconds
        self.history.device_seconds += elapsed_seconds * self._device_count
        return elapsed_seconds
