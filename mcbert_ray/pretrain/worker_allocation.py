"""Divides the cluster's devices among the replicas and their workers. Needs no Ray."""

import math
from dataclasses import dataclass

from mcbert_ray.cluster.allocation import ResourceAllocation
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.errors import McbertError
from mcbert_ray.pretrain.plan import PretrainPlan
from mcbert_ray.pretrain.store import create_expected_plans

MIN_ROWS_PER_WORKER = 4


@dataclass(frozen=True)
class WorkerAllocation:
    min_workers: int
    max_workers: int
    devices_per_worker: int

    @property
    def min_device_count(self) -> int:
        return self.min_workers * self.devices_per_worker

    @property
    def max_device_count(self) -> int:
        return self.max_workers * self.devices_per_worker


def allocate_workers(
    experiment: Experiment, resources: ResourceAllocation, cores_per_node: int
) -> dict[str, WorkerAllocation]:
    """Return each replica's allocation by name, or raise if `workers` exceeds the devices of `resources`."""
    plans = [plan for plan in create_expected_plans(experiment) if plan.last_step]
    # A CPU's rounding depends on its thread count, which a rerun must keep.
    if resources.device_resource == "GPU":
        plans = [plan for plan in plans if not plan.is_done]
    allocations = {}
    for plan_index, plan in enumerate(plans):
        # The devices are divided evenly, since the models' FLOPs are equal.
        device_quota = max(
            1,
            resources.max_device_count // len(plans) + (plan_index < resources.max_device_count % len(plans)),
        )
        allocations[plan.name] = _create_allocation(plan, resources, device_quota, cores_per_node)
    return allocations


def _create_allocation(
    plan: PretrainPlan, resources: ResourceAllocation, device_quota: int, cores_per_node: int
) -> WorkerAllocation:
    settings = plan.settings
    max_devices_per_worker = 1 if resources.device_resource == "GPU" else cores_per_node
    if settings.workers == "auto":
        min_workers = 1
        max_workers = min(
            math.ceil(device_quota / max_devices_per_worker),
            max(1, settings.batch_size // MIN_ROWS_PER_WORKER),
        )
    else:
        min_workers, max_workers = settings.workers[0], min(settings.workers[1], settings.batch_size)
    if min_workers > resources.max_device_count:
        device_unit = "GPUs" if resources.device_resource == "GPU" else "cores"
        raise McbertError(
            f"models.{plan.model_name}.workers: {min_workers} workers need {min_workers} {device_unit}, "
            f"but the cluster's capacity is {resources.max_device_count}. Lower workers, or add nodes."
        )
    devices_per_worker = max(1, min(max_devices_per_worker, device_quota // max_workers))
    return WorkerAllocation(min_workers, max_workers, devices_per_worker)
