"""Pre-training on Ray Train: one trainer per replica, concurrently if the cluster has the capacity."""

import time
from collections.abc import Mapping

import ray

from mcbert_ray.cluster import nodes
from mcbert_ray.cluster.allocation import ResourceAllocation
from mcbert_ray.cluster.connection import is_local_cluster
from mcbert_ray.cluster.memory import MALLOC_ENVIRONMENT
from mcbert_ray.cluster.threads import run_in_background
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.errors import get_first_line
from mcbert_ray.pretrain.callback import TrainingStatus
from mcbert_ray.pretrain.plan import PretrainPlan
from mcbert_ray.pretrain.ray_train.coordinator import CoordinatorHandle, start_coordinator
from mcbert_ray.pretrain.ray_train.ray_internal import (
    ElasticTorchTrainer,
    FailureConfig,
    RunConfig,
    ScalingConfig,
)
from mcbert_ray.pretrain.ray_train.worker import (
    LocalBackendConfig,
    WorkerConfig,
    train_loop_per_worker,
    write_untrained_checkpoints,
)
from mcbert_ray.pretrain.store import prepare_unfinished_plans
from mcbert_ray.pretrain.worker_allocation import WorkerAllocation, allocate_workers
from mcbert_ray.progress import Progress
from mcbert_ray.training.compile_cache import CompileCache

POLL_INTERVAL_SECONDS = 0.25
RESIZE_INTERVAL_SECONDS = 20


def run_pretraining(experiment: Experiment, resources: ResourceAllocation, progress: Progress) -> list[str]:
    """Train every unfinished replica, and return the error messages. Replicas fail independently."""
    plans = prepare_unfinished_plans(experiment)
    allocations = allocate_workers(experiment, resources, nodes.get_min_cores_per_node())
    untrained_plans = [plan for plan in plans if not plan.last_step]
    pending_jobs: list[_TrainingJob] = []
    if trained_plans := [plan for plan in plans if plan.last_step]:
        coordinator = start_coordinator()
        pending_jobs = [
            _TrainingJob(plan, allocations[plan.name], coordinator, resources, progress)
            for plan in trained_plans
        ]
    running_jobs: list[_TrainingJob] = []
    error_messages: list[str] = []
    while untrained_plans or running_jobs or (pending_jobs and not resources.stop_event.is_set()):
        resources.reserved_device_count = _count_devices(*running_jobs, *pending_jobs)
        while pending_jobs and not resources.stop_event.is_set():
            if running_jobs and _count_devices(*running_jobs, pending_jobs[0]) > resources.max_device_count:
                break
            running_jobs.append(pending_jobs.pop(0))
            running_jobs[-1].start_training()
        while untrained_plans:
            write_untrained_checkpoints(untrained_plans.pop())
        time.sleep(POLL_INTERVAL_SECONDS)
        for job in [job for job in running_jobs if job.poll_training()]:
            running_jobs.remove(job)
            error_messages += [job.error_message] if job.error_message else []
    resources.reserved_device_count, resources.has_pending_checkpoints = 0, False
    return error_messages


def _count_devices(*jobs: "_TrainingJob") -> int:
    return sum(job.allocation.max_device_count for job in jobs)


class _TrainingJob:
    """The driver's side of one replica's Ray Train run."""

    def __init__(
        self,
        plan: PretrainPlan,
        allocation: WorkerAllocation,
        coordinator: CoordinatorHandle,
        resources: ResourceAllocation,
        progress: Progress,
    ) -> None:
        self.allocation = allocation
        self.error_message: str | None = None
        self._plan, self._coordinator, self._resources, self._progress = (
            plan,
            coordinator,
            resources,
            progress,
        )
        self._task_name = f"pre-train {plan.name}"
        self._health_warning_count = 0
        self._logged_backend_summary = ""
        self._last_status: TrainingStatus | None = None

    def start_training(self) -> None:
        plan, uses_gpu = self._plan, self._resources.device_resource == "GPU"
        workload_key = repr((plan.objective.name, plan.setup))
        worker_config = WorkerConfig(
            plan=plan,
            coordinator=self._coordinator,
            is_local_cluster=is_local_cluster(),
            compile_cache=CompileCache(plan.run, workload_key) if uses_gpu or plan.settings.compile else None,
            thread_count=None if uses_gpu else self.allocation.devices_per_worker,
        )
        trainer = ElasticTorchTrainer(
            train_loop_per_worker,
            self._coordinator,
            plan.name,
            train_loop_config=worker_config,
            torch_config=LocalBackendConfig() if is_local_cluster() else None,
            scaling_config=ScalingConfig(
                num_workers=self._get_worker_range(),
                use_gpu=uses_gpu,
                resources_per_worker={self._resources.device_resource: self.allocation.devices_per_worker},
                elastic_resize_monitor_interval_s=RESIZE_INTERVAL_SECONDS,
            ),
            run_config=RunConfig(
                name="ray-train",
                storage_path=plan.directory.path,
                storage_filesystem=plan.directory.filesystem,
                failure_config=FailureConfig(max_failures=plan.settings.retries),
                worker_runtime_env={} if uses_gpu else {"env_vars": MALLOC_ENVIRONMENT},
            ),
        )
        self._fit_future = run_in_background(trainer.fit)

    def poll_training(self) -> bool:
        """Forward a stop request and update the progress. Return whether the job needs no more polling."""
        is_finished = self._fit_future.done()
        if is_stopping := self._resources.stop_event.is_set():
            self._coordinator.request_stop.remote()
        status, retryable_error, fatal_error = ray.get(self._coordinator.pop_update.remote(self._plan.name))
        status = self._last_status = status or self._last_status  # None after a coordinator restart
        device_count = nodes.get_device_count(self._resources.device_resource)
        self._update_progress(status, device_count, is_finished)
        if status:
            self._log_messages(status)
        if retryable_error:
            self._progress.warn(retryable_error)
        error = self._fit_future.exception() if is_finished else None
        self.error_message = fatal_error or (
            f"pre-training {self._plan.name} failed: {get_first_line(error)}" if error else None
        )
        if self.error_message:
            self._progress.warn(self.error_message)
        # Workers that are still starting or compiling, or that were lost, have no steps to save.
        can_save = (
            bool(status and status["train_metrics"]) and device_count >= self.allocation.min_device_count
        )
        return is_finished or bool(self.error_message) or (is_stopping and not can_save)

    def _get_worker_range(self) -> int | tuple[int, int]:
        """Return a fixed worker count, or a range if the cluster can grow and the allocation is elastic."""
        min_workers, max_workers = self.allocation.min_workers, self.allocation.max_workers
        if is_local_cluster():
            return min(max_workers, self._resources.max_device_count // self.allocation.devices_per_worker)
        return max_workers if min_workers == max_workers else (min_workers, max_workers)

    def _update_progress(self, status: TrainingStatus | None, device_count: int, is_finished: bool) -> None:
        task_name, last_step, min_device_count = (
            self._task_name,
            self._plan.last_step,
            self.allocation.min_device_count,
        )
        if device_count < min_device_count:
            device_unit = f"{self._resources.device_resource}s"
            note = f"waiting for the cluster to grow from {device_count} to {min_device_count} {device_unit}"
            self._progress.update(task_name, note=note)
        elif not status:
            self._progress.update(task_name, note="starting")
        elif is_finished or status["step"] < last_step:
            self._progress.update(
                task_name, status["step"], last_step, _format_train_metrics(status["train_metrics"])
            )

    def _log_messages(self, status: TrainingStatus) -> None:
        """Log warnings and backends. A health warning is logged once when set, and once when cleared."""
        for message in status["warnings"] + status["health_warnings"][self._health_warning_count :]:
            self._progress.warn(message)
        if self._health_warning_count and not status["health_warnings"]:
            self._progress.log(f"{self._plan.name} is learning again (step {status['step']:,})")
        self._health_warning_count = len(status["health_warnings"])
        if self._resources.device_resource == "GPU" and status["backend_summary"] not in (
            "",
            self._logged_backend_summary,
        ):
            self._logged_backend_summary = status["backend_summary"]
            self._progress.log(f"{self._task_name} runs on {self._logged_backend_summary}")


def _format_train_metrics(metrics: Mapping[str, float]) -> str:
    templates = {
        "loss": "loss {:.3f}",
        "tokens_per_second": "{:,.0f} tokens/s",
        "mfu": "MFU {:.0%}",
        "peak_memory_gib": "{:.1f} GiB",
    }
    return ", ".join(
        template.format(metrics[name]) for name, template in templates.items() if name in metrics
    )
