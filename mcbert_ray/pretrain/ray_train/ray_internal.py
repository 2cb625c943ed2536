"""Every use of Ray's private API in pre-training.

Ray Train has no public way to set a scaling policy or to remove a default callback. The classes come from
`ray.train.v2`, since `ray.train.torch` imports torch on the driver and `ray.train` is typed as version 1.
"""

from collections.abc import Callable
from typing import Any

import ray
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.execution.scaling_policy import (
    ElasticScalingPolicy,
    NoopDecision,
    ResizeDecision,
    ScalingDecision,
)
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.torch.torch_trainer import TorchTrainer

from mcbert_ray.pretrain.callback import TrainingStatus
from mcbert_ray.pretrain.ray_train.coordinator import CoordinatorHandle

__all__ = ["ElasticTorchTrainer", "FailureConfig", "RunConfig", "ScalingConfig"]


class ElasticTorchTrainer(TorchTrainer):
    """A `TorchTrainer` that saves a resume state before it resizes the worker group."""

    scaling_config: ScalingConfig

    def __init__(
        self,
        train_loop: Callable[..., None],
        coordinator: CoordinatorHandle,
        replica_name: str,
        **kwargs: Any,
    ) -> None:
        super().__init__(train_loop, **kwargs)
        self._coordinator, self._replica_name = coordinator, replica_name

    def _create_default_callbacks(self) -> list[Any]:
        """Return Ray's default callbacks without `DatasetsCallback`: each worker creates its Dataset."""
        callbacks = super()._create_default_callbacks()
        return [callback for callback in callbacks if not isinstance(callback, DatasetsCallback)]

    def _initialize_and_run_controller(self, **kwargs: Any) -> Any:
        if self.scaling_config.elasticity_enabled:
            kwargs["scaling_policy"] = _SaveBeforeResizePolicy(
                self.scaling_config, self._coordinator, self._replica_name
            )
        return super()._initialize_and_run_controller(**kwargs)


class _SaveBeforeResizePolicy(ElasticScalingPolicy):
    def __init__(
        self, scaling_config: ScalingConfig, coordinator: CoordinatorHandle, replica_name: str
    ) -> None:
        super().__init__(scaling_config)
        self._coordinator, self._replica_name = coordinator, replica_name
        self._pending_decision: ResizeDecision | None = None
        self._previous_saved_step: int | None = None
        self._last_status: TrainingStatus | None = None
        self._save_request_id = 0

    def make_decision_for_non_running_worker_group(self) -> ScalingDecision:
        """Return Ray's decision after refreshing its 20 s resource cache, which may include lost nodes."""
        self._pending_decision = None
        ray.get(self._autoscaling_coordinator.get_reserved_resources.remote(self._requester_id, True))
        return super().make_decision_for_non_running_worker_group()

    def make_decision_for_running_worker_group(self, *args: Any, **kwargs: Any) -> ScalingDecision:
        """Return Ray's decision, but defer a resize until rank 0 has written a new resume state."""
        status = self._fetch_status()
        if not self._pending_decision:
            decision = super().make_decision_for_running_worker_group(*args, **kwargs)
            if not isinstance(decision, ResizeDecision) or not status:
                return decision
            self._pending_decision, self._previous_saved_step = decision, status["saved_step"]
            self._save_request_id += 1
        self._coordinator.request_save.remote(self._replica_name, self._save_request_id)
        if not status or status["saved_step"] in (None, self._previous_saved_step):
            return NoopDecision()
        decision, self._pending_decision = self._pending_decision, None
        return decision

    def _fetch_status(self) -> TrainingStatus | None:
        """Return the latest status, which a restarted coordinator lacks until rank 0 resends it."""
        status = ray.get(self._coordinator.get_status.remote(self._replica_name))
        self._last_status = status or self._last_status
        return self._last_status
