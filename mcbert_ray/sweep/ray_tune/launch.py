"""The sweep's driver: feeds trials from a `TrialQueue` to a pool of Tune actors."""

import math
import queue
import sys
import time
from collections import Counter
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import replace

from ray.exceptions import OutOfMemoryError

from mcbert_ray.cluster import nodes
from mcbert_ray.cluster.allocation import ResourceAllocation
from mcbert_ray.cluster.connection import is_local_cluster
from mcbert_ray.cluster.threads import run_in_background
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.sweep import SweepConfig
from mcbert_ray.errors import McbertError, get_first_line
from mcbert_ray.progress import Progress
from mcbert_ray.storage.path import StorageError
from mcbert_ray.sweep.checkpoint_watcher import iter_ready_cells
from mcbert_ray.sweep.gpu_memory import compute_trials_per_gpu
from mcbert_ray.sweep.queries import list_cells
from mcbert_ray.sweep.ray_tune.gpu_engine import TrialRunnerFactory, TrialRunnerSpec
from mcbert_ray.sweep.ray_tune.ray_internal.actor_pool import TrialResult, create_actor_pool
from mcbert_ray.sweep.ray_tune.result_grids import write_experiment_state
from mcbert_ray.sweep.ray_tune.trainable import (
    StartupSpec,
    TrialSpec,
    create_trial_runner,
    write_failed_trial,
)
from mcbert_ray.sweep.store import compact_cell, read_completed_trial
from mcbert_ray.sweep.studies import write_study
from mcbert_ray.sweep.trial_queue import ActiveCell, TrialQueue
from mcbert_ray.sweep.trials import Trial
from mcbert_ray.training.compile_cache import CompileCache

# A trial fails after this many actor failures, and the sweep after this many consecutive startup failures.
MAX_ACTOR_FAILURE_COUNT = 5
MAX_FAILURE_WARNING_COUNT = 10
RESIZE_INTERVAL_SECONDS = 0.25
SHUTDOWN_TIMEOUT_SECONDS = 1  # how long `close` waits for a write that is in progress


def run_sweep(
    experiment: Experiment,
    allocation: ResourceAllocation,
    progress: Progress,
    runner_factory: TrialRunnerFactory = create_trial_runner,
) -> None:
    """Fine-tune each checkpoint of `experiment` once it is complete.

    Return when no checkpoint is pending and every trial has ended, or when `allocation.stop_event` is set.
    """
    if experiment.sweep:
        with closing(
            SweepDriver(experiment, experiment.sweep, allocation, progress, runner_factory)
        ) as driver:
            driver.run()


class SweepDriver:
    """Runs the event loop. One background thread prepares new cells, and a second writes finished cells."""

    def __init__(
        self,
        experiment: Experiment,
        sweep: SweepConfig,
        allocation: ResourceAllocation,
        progress: Progress,
        runner_factory: TrialRunnerFactory,
    ) -> None:
        self._run, self._sweep, self._allocation, self._progress = experiment.run, sweep, allocation, progress
        compile_cache = (
            CompileCache(experiment.run, "finetune") if allocation.device_resource == "GPU" else None
        )
        self._runner_spec = TrialRunnerSpec(
            runner_factory, allocation.device_resource, sweep.cuda_graphs, compile_cache
        )
        self._logged_backend_summaries: set[str] = set()
        self._trial_queue = TrialQueue(sweep, len(list_cells(experiment)))
        self._actor_pool = create_actor_pool(allocation.device_resource, self._pop_trial_spec)
        self._actor_failure_counts: Counter[str] = Counter()  # by trial id
        self._failed_trial_count = 0
        self._has_started_trial = False
        self._startup_failure_count = 0
        self._max_actor_count = sys.maxsize  # lowered after an out-of-memory kill
        self._max_trial_bytes = 1.0  # the largest `gpu_bytes` estimate of any cell so far
        self._min_gpu_bytes: int | None = None  # the memory of the smallest GPU so far
        self._last_resize_time = -math.inf
        self._ready_cells: queue.SimpleQueue[ActiveCell | list[Trial]] = queue.SimpleQueue()
        # None is the sentinel that stops the writer thread.
        self._finished_cells: queue.SimpleQueue[ActiveCell | None] = queue.SimpleQueue()
        self._watcher_future = run_in_background(lambda: self._watch_checkpoints(experiment))
        self._writer_future = run_in_background(self._write_finished_cells)

    def run(self) -> None:
        stop_event = self._allocation.stop_event
        while not stop_event.is_set() and self._run_iteration():
            pass
        self._actor_pool.close()
        self._finished_cells.put(None)
        while _poll_future(self._writer_future) and not stop_event.is_set():
            wait([self._writer_future], 0.1)
        if not stop_event.is_set():
            finished_trial_count, _ = self._trial_queue.get_progress()
            self._progress.update(
                "sweep", finished_trial_count, finished_trial_count, self._append_failure_count("done")
            )

    def close(self) -> None:
        self._actor_pool.close()
        self._finished_cells.put(None)
        wait([self._watcher_future, self._writer_future], SHUTDOWN_TIMEOUT_SECONDS)

    def _run_iteration(self) -> bool:
        """Run one iteration of the event loop, and return whether any trial or checkpoint remains."""
        is_watching = _poll_future(self._watcher_future)
        _poll_future(self._writer_future)  # raises the writer's error
        while not self._ready_cells.empty():
            self._enqueue_cell(self._ready_cells.get())
        self._resize_pool()
        pending_trial_count = self._trial_queue.pending_trial_count
        is_tokenizing = is_watching and not (
            self._has_started_trial or self._allocation.has_pending_checkpoints
        )
        if is_tokenizing and is_local_cluster():
            # Actors start early, to import torch while the tasks are tokenized.
            pending_trial_count = max(pending_trial_count, self._sweep.seeds)
        pending_trial_count = min(
            pending_trial_count, self._max_actor_count - self._actor_pool.running_trial_count
        )
        startup_spec = StartupSpec(self._runner_spec, self._startup_failure_count)
        for trial_result in self._actor_pool.run_iteration(pending_trial_count, startup_spec):
            if isinstance(trial_result.error, OutOfMemoryError):
                self._reduce_concurrency()
            if isinstance(trial_result.spec, StartupSpec):
                self._on_startup_complete(trial_result.spec, trial_result)
            else:
                self._on_trial_complete(trial_result.spec, trial_result)
        while self._trial_queue.finished_cells:
            self._finished_cells.put(self._trial_queue.finished_cells.pop())
        self._update_progress()
        return is_watching or not self._trial_queue.is_empty

    def _enqueue_cell(self, ready_cell: ActiveCell | list[Trial]) -> None:
        if isinstance(ready_cell, ActiveCell):
            self._max_trial_bytes = max(self._max_trial_bytes, ready_cell.gpu_bytes)
            self._trial_queue.add_cell(ready_cell)
        else:
            self._trial_queue.record_finished_cell(len(ready_cell))

    def _resize_pool(self) -> None:
        if time.monotonic() - self._last_resize_time > RESIZE_INTERVAL_SECONDS:
            self._last_resize_time = time.monotonic()
            device_quota = _get_device_quota(self._allocation, self._actor_pool.device_count)
            self._actor_pool.set_device_limits(device_quota, self._get_trials_per_device())

    def _get_trials_per_device(self) -> int:
        if self._allocation.device_resource == "CPU":
            return 1
        return self._sweep.runs_per_gpu or compute_trials_per_gpu(
            self._min_gpu_bytes or 0, self._max_trial_bytes
        )

    def _reduce_concurrency(self) -> None:
        """Lower the actor limit after an out-of-memory kill, since Ray would also kill a replacement."""
        self._max_actor_count = max(1, self._actor_pool.ready_actor_count)
        self._progress.warn(
            f"sweep: a worker ran out of memory, so trial concurrency is limited to {self._max_actor_count}"
        )

    def _pop_trial_spec(self, previous_spec: TrialSpec | StartupSpec) -> TrialSpec | None:
        previous_cell = previous_spec.trial.cell if isinstance(previous_spec, TrialSpec) else None
        if not (cell_and_trial := self._trial_queue.pop_trial(previous_cell)):
            return None
        active_cell, trial = cell_and_trial
        trial = replace(
            trial, device=self._allocation.device_resource, runs_per_device=self._get_trials_per_device()
        )
        return TrialSpec(trial, self._run, active_cell.checkpoint_directory, active_cell.encoded_directory)

    def _on_startup_complete(self, spec: StartupSpec, trial_result: TrialResult) -> None:
        if trial_result.step_output:
            gpu_bytes = trial_result.step_output["gpu_bytes"]
            self._min_gpu_bytes = min(self._min_gpu_bytes or gpu_bytes, gpu_bytes)
            self._startup_failure_count = 0
        elif trial_result.error:  # concurrent startups, such as those on a lost node, count as one failure
            self._startup_failure_count = max(self._startup_failure_count, spec.previous_failure_count + 1)
            if (
                self._startup_failure_count >= MAX_ACTOR_FAILURE_COUNT
                and not self._actor_pool.ready_actor_count
            ):
                raise McbertError(
                    f"sweep: worker startup failed {self._startup_failure_count} consecutive times: "
                    f"{get_first_line(trial_result.error)}"
                )

    def _on_trial_complete(self, spec: TrialSpec, trial_result: TrialResult) -> None:
        step_output = trial_result.step_output
        if step_output and "storage_error" in step_output:
            raise StorageError(step_output["storage_error"])
        if step_output and step_output.get("backends"):
            self._log_backends(step_output["backends"], step_output["warnings"])
        trial = step_output["trial"] if step_output else self._on_actor_failure(spec, trial_result.error)
        if trial is None:
            self._trial_queue.requeue_trial(spec.trial)
            return
        self._trial_queue.finish_trial(trial)
        if trial.status == "failed":
            self._failed_trial_count += 1
            if self._failed_trial_count <= MAX_FAILURE_WARNING_COUNT:
                self._progress.warn(str(trial))

    def _on_actor_failure(self, spec: TrialSpec, error: Exception | None) -> Trial | None:
        """Return the stored trial, a failed trial at `MAX_ACTOR_FAILURE_COUNT`, or None to retry `spec`."""
        if trial := read_completed_trial(self._run, spec.trial):
            return trial
        if error is None:
            return None
        self._actor_failure_counts[spec.trial.id] += 1
        if self._actor_failure_counts[spec.trial.id] < MAX_ACTOR_FAILURE_COUNT:
            return None
        message = f"the worker died {MAX_ACTOR_FAILURE_COUNT} times, possibly from running out of memory"
        return write_failed_trial(spec, message, str(error))

    def _log_backends(self, backend_summary: str, warnings: tuple[str, ...]) -> None:
        for warning in warnings:
            self._progress.warn(f"sweep: {warning}")
        if (
            self._allocation.device_resource == "GPU"
            and backend_summary not in self._logged_backend_summaries
        ):
            self._logged_backend_summaries.add(backend_summary)
            self._progress.log(f"sweep runs on {backend_summary}")

    def _watch_checkpoints(self, experiment: Experiment) -> None:
        for ready_cell in iter_ready_cells(experiment, self._sweep, self._allocation):
            self._ready_cells.put(ready_cell)
            if self._allocation.stop_event.is_set():
                return

    def _write_finished_cells(self) -> None:
        while (active_cell := self._finished_cells.get()) and not self._allocation.stop_event.is_set():
            trials = list(active_cell.trials.values())
            write_experiment_state(self._run, trials)
            write_study(self._run, self._sweep, trials)
            # Compact last, because the next run repeats these writes for an uncompacted cell.
            compact_cell(self._run, active_cell.cell)

    def _update_progress(self) -> None:
        finished_trial_count, max_trial_count = self._trial_queue.get_progress()
        status_text = self._format_status()
        self._has_started_trial |= bool(self._actor_pool.running_trial_count)
        if not self._has_started_trial:  # reporting a trial count would start the ETA timer
            self._progress.update("sweep", note=status_text)
        elif finished_trial_count < max_trial_count:
            self._progress.update(
                "sweep", finished_trial_count, max_trial_count, self._append_failure_count(status_text)
            )

    def _format_status(self) -> str:
        if running_trial_count := self._actor_pool.running_trial_count:
            return f"{running_trial_count} running"
        if not self._trial_queue.is_empty:
            return (
                "starting workers"
                if self._actor_pool.device_count
                else f"waiting for a {self._allocation.device_resource}"
            )
        return "waiting for a checkpoint" if self._allocation.has_pending_checkpoints else "reading the tasks"

    def _append_failure_count(self, status_text: str) -> str:
        return (
            f"{status_text}, {self._failed_trial_count} failed" if self._failed_trial_count else status_text
        )


def _get_device_quota(allocation: ResourceAllocation, held_device_count: int) -> int:
    """Return how many devices the sweep may hold or request, given that it holds `held_device_count`.

    `max_device_count` includes nodes that the autoscaler may never start. So until pre-training has its
    reserved devices, only the devices that exist count.
    """
    device_type, reserved_count = allocation.device_resource, allocation.reserved_device_count
    if reserved_count and nodes.get_used_device_count(device_type) - held_device_count < reserved_count:
        return min(allocation.free_device_count, max(0, nodes.get_device_count(device_type) - reserved_count))
    return allocation.free_device_count


def _poll_future(future: Future[None]) -> bool:
    """Return whether `future` is unfinished. If it has failed, raise its exception."""
    if not future.done():
        return True
    future.result()
    return False
