"""`mcbert check`: test each node of the connected cluster before a run starts."""

import os
import socket
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mcbert_ray.cluster import nodes
from mcbert_ray.cluster.allocation import DeviceResource
from mcbert_ray.cluster.connection import is_local_cluster
from mcbert_ray.diagnostics.node_probe import NodeProbe, get_versions
from mcbert_ray.errors import McbertError, get_first_line
from mcbert_ray.progress import Progress
from mcbert_ray.storage.path import StorageError, StoragePath

CHECK_TIMEOUT_SECONDS = 50
AUTOSCALE_TIMEOUT_SECONDS = 900
PAYLOAD_BYTES = 8_000_000
# As under Ray Train, every GPU of a node is visible to each worker, as NCCL's peer-to-peer transfers require.
ALL_GPUS_ENVIRONMENT = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


@dataclass(frozen=True)
class ProbeWorker:
    name: str
    node_id: str
    actor: Any  # a NodeProbe


def check_cluster(
    storage_directory: StoragePath, requested_device: Literal["auto", "cpu", "gpu"], progress: Progress
) -> None:
    """Log one line per check, and raise `McbertError` with the names of the failed checks."""
    device = nodes.select_device(requested_device)
    scratch_directory = storage_directory / f".check-{uuid.uuid4().hex}"
    nodes.validate_outside_working_directory(scratch_directory)
    payload, payload_file = os.urandom(PAYLOAD_BYTES), scratch_directory / "driver"
    with ExitStack() as exit_stack:
        payload_file.write_bytes(payload)
        exit_stack.callback(scratch_directory.delete)
        missing_gpu_count = exit_stack.enter_context(_reserve_all_gpus(progress)) if device == "GPU" else 0
        runner = CheckRunner(progress)
        if missing_gpu_count:
            runner.record_failure(
                "GPUs",
                f"{missing_gpu_count} of the requested GPUs did not join the cluster within the timeout of "
                f"{AUTOSCALE_TIMEOUT_SECONDS} s; see `ray status`",
            )
        node_workers, training_workers = _start_workers(device)
        runner.check_nodes(node_workers, payload_file, payload)
        runner.check_training(training_workers)
    if runner.failed_check_names:
        raise McbertError(f"these checks failed: {'; '.join(runner.failed_check_names)}")
    progress.log("Every check passed.")


@contextmanager
def _reserve_all_gpus(progress: Progress) -> Iterator[int]:
    """Request the maximum GPU count, so that an autoscaler adds nodes, and yield the missing GPU count."""
    if used_gpu_count := nodes.get_used_device_count("GPU"):
        raise McbertError(
            f"running jobs use {used_gpu_count:g} of the cluster's GPUs, but `mcbert check` needs every GPU. "
            "Run the command again after those jobs have finished."
        )
    placement_groups = [placement_group([{"GPU": 1}]) for _ in range(nodes.get_max_device_count("GPU"))]
    try:
        pending_refs = [group.ready() for group in placement_groups]
        deadline = time.monotonic() + AUTOSCALE_TIMEOUT_SECONDS
        while pending_refs and time.monotonic() < deadline:
            if (gpu_count := nodes.get_device_count("GPU")) < len(placement_groups):
                progress.update("waiting for the cluster's GPUs", gpu_count, len(placement_groups))
            _, pending_refs = ray.wait(pending_refs, num_returns=len(pending_refs), timeout=1)
        yield len(pending_refs)
    finally:
        for group in placement_groups:
            remove_placement_group(group)


def _start_workers(device: DeviceResource) -> tuple[list[ProbeWorker], list[ProbeWorker]]:
    """Return one worker per node, and the training workers: one per GPU, or one per node that has CPUs."""
    node_workers, training_workers = [], []
    for node in nodes.list_alive_nodes():
        node_id = node["NodeID"]
        node_name = f"node {node['NodeManagerAddress']} ({node_id[:6]})"
        device_count = int(node["Resources"].get(device, 0))
        gpu_names = [f"cuda:{gpu_index}" for gpu_index in range(device_count)] if device == "GPU" else []
        actor_class = ray.remote(NodeProbe).options(
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            runtime_env={"env_vars": ALL_GPUS_ENVIRONMENT} if gpu_names else None,
        )
        workers = [
            ProbeWorker(f"{node_name} {gpu_name}", node_id, actor_class.remote(gpu_name))
            for gpu_name in gpu_names
        ]
        workers = workers or [ProbeWorker(node_name, node_id, actor_class.remote("cpu"))]
        node_workers.append(ProbeWorker(node_name, node_id, workers[0].actor))
        training_workers += workers if device_count else []
    return node_workers, training_workers


class CheckRunner:
    """Runs checks under one shared deadline, so that an unresponsive node is reported as a timeout."""

    def __init__(self, progress: Progress) -> None:
        self.failed_check_names: list[str] = []
        self._progress = progress
        self._deadline = time.monotonic() + CHECK_TIMEOUT_SECONDS

    def record_failure(self, check_name: str, reason: str) -> None:
        self.failed_check_names.append(check_name)
        self._progress.log(f"FAILED  {check_name}: {reason}")

    def check_nodes(self, workers: list[ProbeWorker], payload_file: StoragePath, payload: bytes) -> None:
        """Check each worker's versions, and that the worker's copy of `payload_file` equals `payload`."""
        driver_versions, scratch_directory = get_versions(), payload_file.parent
        version_refs = [worker.actor.check_versions.remote(driver_versions) for worker in workers]
        storage_refs = [
            worker.actor.check_storage.remote(payload_file, scratch_directory / worker.node_id)
            for worker in workers
        ]
        for worker, version_ref, storage_ref in zip(workers, version_refs, storage_refs, strict=True):
            with self._record_failures(check_name := f"versions on {worker.name}"):
                self._log_success(check_name, self._get_result(version_ref))
            with self._record_failures(check_name := f"storage on {worker.name}"):
                throughput = self._get_result(storage_ref)
                if (scratch_directory / worker.node_id).read_bytes() != payload:
                    raise StorageError(f"the node's copy of {payload_file} differs from the original")
                self._log_success(check_name, throughput)

    def check_training(self, workers: list[ProbeWorker]) -> None:
        """Check a training step on each worker, and then an all-reduce across all `workers`."""
        previous_failure_count = len(self.failed_check_names)
        step_refs = [worker.actor.check_training_step.remote() for worker in workers]
        for worker, step_ref in zip(workers, step_refs, strict=True):
            with self._record_failures(check_name := f"fp16 step on {worker.name}"):
                self._log_success(check_name, self._get_result(step_ref))
        if len(self.failed_check_names) > previous_failure_count or len(workers) < 2:
            self._progress.log("skipped all-reduce: it needs at least two workers, and no failed fp16 step")
        else:
            self._check_all_reduce(workers)

    def _check_all_reduce(self, workers: list[ProbeWorker]) -> None:
        with (
            self._record_failures("all-reduce"),
            tempfile.TemporaryDirectory(prefix="mcbert-") as store_directory,
        ):
            # PyTorch's TCP store listens on every interface, which a local cluster must not do.
            rendezvous_url = (
                f"file://{store_directory}/store"
                if is_local_cluster()
                else self._get_result(nodes.submit_to_node(workers[0].node_id, _find_rendezvous_url))
            )
            all_reduce_refs = [
                worker.actor.check_all_reduce.remote(rendezvous_url, rank, len(workers))
                for rank, worker in enumerate(workers)
            ]
            self._log_success("all-reduce", self._get_result(all_reduce_refs)[0])

    def _get_result(self, refs: Any) -> Any:
        return ray.get(refs, timeout=max(0.1, self._deadline - time.monotonic()))

    def _log_success(self, check_name: str, details: str) -> None:
        self._progress.log(f"ok      {check_name}: {details}")

    @contextmanager
    def _record_failures(self, check_name: str) -> Iterator[None]:
        try:
            yield
        except ray.exceptions.GetTimeoutError:
            self.record_failure(check_name, f"no response within the timeout of {CHECK_TIMEOUT_SECONDS} s")
        except ray.exceptions.RayTaskError as error:
            self.record_failure(check_name, get_first_line(error.cause))
        except (ray.exceptions.RayError, StorageError) as error:
            self.record_failure(check_name, get_first_line(error))


def _find_rendezvous_url() -> str:
    """Return a `tcp://` URL with this node's IP address and a free port."""
    with socket.socket() as unused_socket:
        unused_socket.bind(("", 0))
        port = unused_socket.getsockname()[1]
    address = ray.util.get_node_ip_address()
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"
