"""Run the stages on a connected cluster, and monitor the storage, the lease and the device hours."""

import contextlib
import pkgutil
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import partial
from typing import Any

from mcbert_ray.cluster import nodes
from mcbert_ray.cluster.allocation import ResourceAllocation
from mcbert_ray.cluster.connection import has_cluster_ended
from mcbert_ray.cluster.threads import run_in_background
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.errors import StoppedError
from mcbert_ray.pipeline.lease import Lease
from mcbert_ray.pipeline.status import StatusWriter
from mcbert_ray.pretrain.worker_allocation import allocate_workers
from mcbert_ray.progress import Progress

POLL_INTERVAL_SECONDS = 1
STATUS_INTERVAL_SECONDS = 5
# The time to write two resume states of 1.5 GB at 5 MB/s, since a periodic save may be in progress.
SAVE_TIMEOUT_SECONDS = 600
STAGE_ENTRY_POINTS = {
    "prepare": "mcbert_ray.corpus.ray_data:prepare_corpus",
    "search": "mcbert_ray.search.launch:run_searches",
    "pretrain": "mcbert_ray.pretrain.ray_train.launch:run_pretraining",
    "sweep": "mcbert_ray.sweep.ray_tune.launch:run_sweep",
}


class Supervisor:
    """Runs each stage in a thread, while the calling thread polls the cluster and handles interrupts."""

    def __init__(
        self, experiment: Experiment, progress: Progress, status_writer: StatusWriter, lease: Lease
    ) -> None:
        self._experiment, self._progress = experiment, progress
        self._status_writer, self._lease = status_writer, lease
        status_writer.device_type = device = nodes.select_device(experiment.device)
        self._allocation = ResourceAllocation(device, nodes.get_max_device_count(device))
        self._storage_check = nodes.SharedStorageCheck(experiment.run)
        self._last_usage_time = self._last_status_time = time.monotonic()

    def run_stages(self, stages: list[str]) -> list[str]:
        """Run `stages`, with `pretrain` and `sweep` concurrently, and return the failure messages.

        Raise `StoppedError` when the device hours reach `max_gpu_hours`.
        """
        experiment, allocation, progress = self._experiment, self._allocation, self._progress
        # Ray's libraries import each other, which two threads must not do at once.
        entry_points = {stage: pkgutil.resolve_name(STAGE_ENTRY_POINTS[stage]) for stage in stages}
        self._storage_check.poll_nodes(block=True)
        self._poll_cluster()
        if "pretrain" in stages:  # an infeasible worker count must raise before hours of corpus preparation
            allocate_workers(experiment, allocation, nodes.get_min_cores_per_node())
        if "prepare" in stages:
            self._run_until_done(partial(entry_points["prepare"], experiment, progress), saves_on_stop=False)
        if "search" in stages:
            self._run_until_done(partial(entry_points["search"], experiment, allocation, progress))
        if "pretrain" in stages:
            allocation.reserved_device_count, allocation.has_pending_checkpoints = (
                allocation.max_device_count,
                True,
            )
        concurrent_stages = [stage for stage in ("pretrain", "sweep") if stage in stages]
        failures_by_stage = self._run_until_done(
            *(partial(entry_points[stage], experiment, allocation, progress) for stage in concurrent_stages)
        )
        return [failure for failures in failures_by_stage for failure in failures or ()]

    def _run_until_done(self, *stage_functions: Callable[[], Any], saves_on_stop: bool = True) -> list[Any]:
        """Call `stage_functions` concurrently, and return their results. An exception stops every stage."""
        futures = [run_in_background(function) for function in stage_functions]
        try:
            while wait(futures, POLL_INTERVAL_SECONDS, FIRST_EXCEPTION).not_done:
                for future in futures:
                    if future.done():
                        future.result()
                # In the main thread, a call to a dead cluster would block the signal handlers.
                run_in_background(self._poll_cluster).result()
        except BaseException:
            self._allocation.stop_event.set()
            if saves_on_stop and not all(future.done() for future in futures):
                self._progress.log("Stopping after the current state is saved. Ctrl-C skips the wait.")
                with contextlib.suppress(KeyboardInterrupt):
                    _wait_for_save(futures)
                if not all(future.done() for future in futures):
                    self._progress.log("Stopped waiting. The run will resume from the last completed save.")
            raise
        finally:
            if not has_cluster_ended():
                self._record_device_usage()
        return [future.result() for future in futures]

    def _poll_cluster(self) -> None:
        self._lease.validate_ownership()
        self._storage_check.poll_nodes()
        self._allocation.max_device_count = nodes.get_max_device_count(self._allocation.device_resource)
        self._record_device_usage()
        max_device_hours, device_hours = self._experiment.max_gpu_hours, self._status_writer.device_hours
        if max_device_hours and device_hours >= max_device_hours:
            raise StoppedError(
                f"stopped after {device_hours:.4g} {self._allocation.device_resource}-hours, at the limit of "
                f"{max_device_hours:g}; raise max_gpu_hours to resume"
            )
        is_status_due = time.monotonic() - self._last_status_time > STATUS_INTERVAL_SECONDS
        if is_status_due and not self._allocation.stop_event.is_set():
            self._last_status_time = time.monotonic()
            self._status_writer.write_state("running")

    def _record_device_usage(self) -> None:
        current_time = time.monotonic()
        device_count = nodes.get_used_device_count(self._allocation.device_resource)
        self._status_writer.add_device_time(device_count, current_time - self._last_usage_time)
        self._last_usage_time = current_time


def _wait_for_save(futures: list[Future[Any]]) -> None:
    """Return when `futures` are done, when the cluster has ended, or after `SAVE_TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + SAVE_TIMEOUT_SECONDS
    while wait(futures, POLL_INTERVAL_SECONDS).not_done:
        if time.monotonic() >= deadline or has_cluster_ended():
            return
