"""A resizable pool of reused Tune actors, made by stepping a subclass of Tune's controller directly.

`Tuner.fit` gives every actor a new placement group, so it spreads fractional trials over all GPUs instead of
filling one first. experiments/benchmarks/tuner_fit.py measures the effect.
"""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import ray
from ray import tune
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.exceptions import RayActorError, RayTaskError
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.search import SearchAlgorithm

from mcbert_ray.cluster.memory import configure_tune_allocator
from mcbert_ray.sweep.ray_tune.gpu_engine import CLIENT_GPU_FRACTION
from mcbert_ray.sweep.ray_tune.ray_internal.experiment_state import create_storage_context
from mcbert_ray.sweep.ray_tune.ray_internal.resource_manager import DeviceResourceManager, get_placement_group
from mcbert_ray.sweep.ray_tune.trainable import SPEC_KEY, FinetuneTrainable, StartupSpec, TrialSpec

TRAINABLE_NAME = "mcbert-finetune"
EVENT_TIMEOUT_SECONDS = 0.1
IDLE_TIMEOUT_SECONDS = 30  # spans the gap between a search's rounds; then the autoscaler may remove the node

# Given the spec that an idle actor ran last, returns its next trial, or None if no trial is pending.
type TrialSource = Callable[[TrialSpec | StartupSpec], TrialSpec | None]


@dataclass(frozen=True)
class TrialResult:
    spec: TrialSpec | StartupSpec
    step_output: dict[str, Any] | None  # from `FinetuneTrainable.step`; None if the actor died
    error: Exception | None  # why the actor died; None if it was preempted or `spec` had not started


class ActorPool(Protocol):
    """Runs trials on actors that it reuses, and keeps no state for a trial that has ended.

    A new actor first runs a `StartupSpec`, and a trial is requested only for an idle actor. No trial
    therefore waits for a node that is slow to start.
    """

    @property
    def running_trial_count(self) -> int: ...

    @property
    def ready_actor_count(self) -> int:
        """The number of actors that have started: busy or idle."""

    @property
    def device_count(self) -> int:
        """The number of devices that the pool holds."""

    def run_iteration(self, pending_trial_count: int, startup_spec: StartupSpec) -> list[TrialResult]:
        """Start up to `pending_trial_count` trials, wait for an event or a timeout, and return results."""

    def set_device_limits(self, max_device_count: int, actors_per_device: int) -> None:
        """Set `max_device_count` and `actors_per_device`.

        Lowering either limit stops idle actors, and preempts the trials that exceed the limit.
        """

    def close(self) -> None:
        """Kill every actor, and release every device."""


def create_actor_pool(device_type: str, get_next_trial: TrialSource) -> ActorPool:
    """Return a pool on the Ray resource `device_type`, CPU or GPU, with a device quota of 0."""
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    if device_type == "CPU":
        configure_tune_allocator()
    tune.register_trainable(TRAINABLE_NAME, FinetuneTrainable)
    return _ActorPoolController(device_type, get_next_trial)


class _ActorKilledError(RayActorError):
    def __init__(self, cause: Exception) -> None:
        super().__init__(error_msg=str(cause))
        self.cause = cause


class _BlockingActorManager(RayActorManager):
    def next(self, timeout: Any = None) -> bool:
        deadline = time.monotonic() + timeout
        if not (has_event := super().next(timeout)):  # with no future to wait for, `next` does not block
            time.sleep(max(0, deadline - time.monotonic()))
        return has_event

    def _actor_task_failed(self, tracked_actor_task: Any, exception: Exception) -> None:
        if not isinstance(exception, RayActorError | RayTaskError):  # such as Ray's OutOfMemoryError
            exception = _ActorKilledError(exception)
        super()._actor_task_failed(tracked_actor_task, exception)


class _ActorPoolController(TuneController):
    """Implements `ActorPool`. Each spec is one of Tune's trials."""

    def __init__(self, device_type: str, get_next_trial: TrialSource) -> None:
        super().__init__(search_alg=SearchAlgorithm(), storage=create_storage_context(), reuse_actors=True)
        self._resource_manager = DeviceResourceManager(device_type)
        self._get_next_trial = get_next_trial
        self._actor_resources = tune.PlacementGroupFactory(
            [{device_type: 1 if device_type == "CPU" else CLIENT_GPU_FRACTION}]
        )
        self._actor_manager = _BlockingActorManager(self._resource_manager)
        self._actor_cache.increase_max(self._actor_resources, by=2**31)  # see `_cleanup_cached_actors`
        self._idle_specs: deque[TrialSpec | StartupSpec] = deque()  # one per cached actor, in cache order
        self._last_busy_time = time.monotonic()  # the last time that no actor was idle
        self._actor_errors: dict[TuneTrial, Exception | None] = {}

    @property
    def running_trial_count(self) -> int:
        return sum(isinstance(trial.config[SPEC_KEY], TrialSpec) for trial in self._trials)

    @property
    def ready_actor_count(self) -> int:
        return self.running_trial_count + len(self._idle_specs)

    @property
    def device_count(self) -> int:
        return len(self._resource_manager.list_placement_groups())

    def run_iteration(self, pending_trial_count: int, startup_spec: StartupSpec) -> list[TrialResult]:
        max_actor_count = self._resource_manager.max_device_count * self._resource_manager.actors_per_device
        target_actor_count = min(self.running_trial_count + pending_trial_count, max_actor_count)
        while self._idle_specs and (spec := self._get_next_trial(self._idle_specs[0])):
            self._idle_specs.popleft()
            self._submit_spec(spec)
        while not self._idle_specs and len(self._trials) < target_actor_count:
            self._submit_spec(startup_spec)
        self._cancel_pending_actors(len(self._trials) - target_actor_count)
        self._resource_manager.reconcile_placement_groups()
        self._actor_manager.next(timeout=EVENT_TIMEOUT_SECONDS)
        self._cleanup_cached_actors()
        self._cleanup_stopping_actors()
        return [self._remove_trial(trial) for trial in (*self._stopped_trials, *self._failed_trials)]

    def set_device_limits(self, max_device_count: int, actors_per_device: int) -> None:
        resource_manager = self._resource_manager
        is_over_quota = (
            self.device_count > max_device_count or actors_per_device < resource_manager.actors_per_device
        )
        resource_manager.max_device_count, resource_manager.actors_per_device = (
            max_device_count,
            actors_per_device,
        )
        if not is_over_quota:
            return
        self._stop_idle_actors()
        live_actors = self._actor_manager._live_actors_to_ray_actors_resources
        groups_by_busy_actor = {
            actor: get_placement_group(resources)
            for actor, (_, resources) in live_actors.items()
            if actor in self._actor_to_trial
        }
        busy_actor_counts = Counter(groups_by_busy_actor.values())
        groups_by_load = sorted(
            resource_manager.list_placement_groups(), key=lambda group: -busy_actor_counts[group]
        )
        remaining_capacity = Counter(dict.fromkeys(groups_by_load[:max_device_count], actors_per_device))
        for actor, group in groups_by_busy_actor.items():
            remaining_capacity[group] -= 1
            if remaining_capacity[group] < 0:
                self._actor_errors[self._actor_to_trial[actor]] = None
                ray.kill(live_actors[actor][0])
        for group in groups_by_load[max_device_count:]:
            resource_manager.release_placement_group(group)

    def close(self) -> None:
        self._actor_manager.cleanup()

    def _submit_spec(self, spec: TrialSpec | StartupSpec) -> None:
        trial: Any = TuneTrial(
            TRAINABLE_NAME,
            config={SPEC_KEY: spec},
            storage=self._storage,
            placement_group_factory=self._actor_resources,
        )
        trial.relative_logdir = trial.storage.trial_dir_name = "worker"  # one shared scratch directory
        self.add_trial(trial)
        self._pending_trials_list.clear()
        self._staged_trials.add(trial)
        self._schedule_trial_actor(trial)

    def _cancel_pending_actors(self, max_cancel_count: int) -> None:
        """Cancel up to `max_cancel_count` actors that await a device, to avoid unnecessary autoscaling."""
        for actor in self._actor_manager.pending_actors[: max(0, max_cancel_count)]:
            self._schedule_trial_stop(self._actor_to_trial[actor])

    def _remove_trial(self, trial: TuneTrial) -> TrialResult:
        self._trials.remove(trial)
        for trial_set in (
            self._live_trials,
            self._staged_trials,
            self._stopped_trials,
            self._failed_trials,
            self._resetting_trials,
        ):
            trial_set.discard(trial)
        last_result = trial.run_metadata.last_result
        step_output = last_result if last_result.get("done") else None
        return TrialResult(trial.config[SPEC_KEY], step_output, self._actor_errors.pop(trial, None))

    def _stop_idle_actors(self) -> None:
        self._idle_specs.clear()
        super()._cleanup_cached_actors(force_all=True)

    # Overrides of TuneController's methods.

    def _mark_trial_to_checkpoint(self, trial: TuneTrial) -> None:
        """Do nothing: the stored trials are the sweep's only state."""

    def _maybe_cache_trial_actor(self, trial: TuneTrial) -> bool:
        is_cached = super()._maybe_cache_trial_actor(trial)
        if is_cached:
            self._idle_specs.append(trial.config[SPEC_KEY])
        return is_cached

    def _cleanup_cached_actors(self, force_all: bool = False) -> None:
        if not self._idle_specs:
            self._last_busy_time = time.monotonic()
        elif time.monotonic() - self._last_busy_time > IDLE_TIMEOUT_SECONDS:
            self._stop_idle_actors()

    def _process_trial_failure(self, trial: TuneTrial, exception: Any) -> None:
        is_preempted = trial in self._resetting_trials or getattr(exception, "preempted", False)
        cause: Any = exception.cause if isinstance(exception, _ActorKilledError | RayTaskError) else exception
        self._actor_errors.setdefault(trial, None if is_preempted else cause)
        trial.run_metadata.num_failures = 1  # else Tune retries a preempted, possibly stored, trial
        super()._process_trial_failure(trial, exception)
