"""The connected cluster's nodes and devices, at its current and maximum size."""

import os
import uuid
from collections.abc import Callable
from typing import Any, Literal

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mcbert_ray.cluster.allocation import DeviceResource
from mcbert_ray.errors import McbertError
from mcbert_ray.storage.path import StoragePath

STORAGE_PROBE_TIMEOUT_SECONDS = 60


def list_alive_nodes() -> list[dict[str, Any]]:
    """Return the entries of `ray.nodes()` whose `Alive` value is true."""
    return [node for node in ray.nodes() if node["Alive"]]


def get_device_count(device: DeviceResource) -> int:
    """Return the total count of the resource `device` on the alive nodes."""
    return int(ray.cluster_resources().get(device, 0))


def get_used_device_count(device: DeviceResource) -> float:
    """Return the amount of the resource `device` that is allocated to any job. It may be fractional."""
    return float(ray.cluster_resources().get(device, 0) - ray.available_resources().get(device, 0))


def get_max_device_count(device: DeviceResource) -> int:
    """Return the total count of the resource `device`, including every node that an autoscaler may add.

    Ray does not expose that limit, so the cluster files set `MCBERT_MAX_GPUS` or `MCBERT_MAX_CPUS`.
    """
    variable_name = f"MCBERT_MAX_{device}S"
    raw_value = os.environ.get(variable_name, "0")
    if not raw_value.isdecimal():
        raise McbertError(
            f"{variable_name} is '{raw_value}', but must be an integer: the cluster's maximum {device} count"
        )
    return max(get_device_count(device), int(raw_value))


def get_min_cores_per_node() -> int:
    """Return the smallest core count among the nodes that have cores."""
    core_counts = [node["Resources"].get("CPU") for node in list_alive_nodes()]
    return int(min(filter(None, core_counts), default=1))


def select_device(requested_device: Literal["auto", "cpu", "gpu"]) -> DeviceResource:
    """Return the Ray resource for `requested_device`. `auto` selects GPU if the maximum GPU count is > 0."""
    uses_gpu = requested_device == "gpu" or (requested_device == "auto" and get_max_device_count("GPU"))
    device: DeviceResource = "GPU" if uses_gpu else "CPU"
    if not get_max_device_count(device):
        raise McbertError(
            f"device is {requested_device}, but the cluster has 0 {device}s and "
            f"MCBERT_MAX_{device}S is 0 or unset. Change device, or add a node."
        )
    return device


def submit_to_node(node_id: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Run `function(*arguments)` on node `node_id`, reserving no resources, and return the `ObjectRef`."""
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    remote_function = ray.remote(function).options(num_cpus=0, max_retries=0, scheduling_strategy=strategy)
    return remote_function.remote(*arguments)


def validate_outside_working_directory(storage_directory: StoragePath) -> None:
    """Raise if `storage_directory` is inside a Ray job's temporary copy of `--working-dir`."""
    if storage_directory.is_local and "/runtime_resources/working_dir_files/" in storage_directory.path:
        raise McbertError(
            f"storage: a relative path resolves to {storage_directory}, inside the job's copy of "
            "--working-dir, which Ray deletes. Use s3://... or an absolute path."
        )


class SharedStorageCheck:
    """Verifies that every node can read the run's storage. Call `poll_nodes` periodically for new nodes."""

    def __init__(self, run: StoragePath) -> None:
        validate_outside_working_directory(run)
        self._run = run
        self._probed_node_ids = {ray.get_runtime_context().get_node_id()}
        self._pending_probes: dict[Any, tuple[str, StoragePath]] = {}  # ObjectRef -> (address, probe file)

    def poll_nodes(self, block: bool = False) -> None:
        """Probe each new node, and raise for a probe that has failed. With `block`, wait for the probes."""
        self._probe_new_nodes()
        if not (probe_refs := list(self._pending_probes)):
            return
        timeout_seconds = STORAGE_PROBE_TIMEOUT_SECONDS if block else 0
        ready_refs, _ = ray.wait(probe_refs, num_returns=len(probe_refs), timeout=timeout_seconds)
        for probe_ref in ready_refs:
            node_address, probe_file = self._pending_probes.pop(probe_ref)
            probe_file.delete()
            try:
                failure_reason = ray.get(probe_ref)
            except ray.exceptions.RayTaskError as error:
                failure_reason = str(error.cause)
            except ray.exceptions.RayError:
                continue  # the node has left the cluster
            if failure_reason:
                raise McbertError(
                    f"storage: the node at {node_address} does not share {self._run.parent} "
                    f"({failure_reason}). Use s3://... or a directory that every node mounts."
                )

    def _probe_new_nodes(self) -> None:
        for node in list_alive_nodes():
            if (node_id := node["NodeID"]) not in self._probed_node_ids:
                self._probed_node_ids.add(node_id)
                probe_file = self._run / f".probe-{uuid.uuid4().hex}"
                probe_file.write_bytes(b"")
                probe_ref = submit_to_node(node_id, _find_storage_failure, probe_file)
                self._pending_probes[probe_ref] = (node["NodeManagerAddress"], probe_file)


def _find_storage_failure(probe_file: StoragePath) -> str | None:
    return None if probe_file.exists() else f"the driver's probe file {probe_file.name} is missing"
