"""Reserves whole devices for Tune's actors, and fills one device before reserving the next.

By default Ray distributes fractional-GPU actors over all GPUs, leaving no GPU for pre-training.
"""

import math
from collections import Counter

import ray
from ray.air.execution.resources.placement_group import PlacementGroupAcquiredResources
from ray.air.execution.resources.request import AcquiredResources, ResourceRequest
from ray.air.execution.resources.resource_manager import ResourceManager
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from mcbert_ray.sweep.ray_tune.gpu_engine import launch_engine_server


class DeviceResourceManager(ResourceManager):
    """Holds up to `max_device_count` placement groups of one device, each for `actors_per_device` actors."""

    def __init__(self, device_type: str) -> None:
        self.max_device_count = 0
        self.actors_per_device = 1
        self._device_type = device_type
        self._request_count = 0  # the number of actors that are waiting for a device
        self._pending_groups: dict[ray.ObjectRef[PlacementGroup], PlacementGroup] = {}
        self._actor_counts: Counter[PlacementGroup] = Counter()  # every ready group, even with no actor
        self._engine_servers: dict[PlacementGroup, object] = {}

    def list_placement_groups(self) -> list[PlacementGroup]:
        """Return the ready placement groups, by descending actor count."""
        return [group for group, _ in self._actor_counts.most_common()]

    def release_placement_group(self, group: PlacementGroup) -> None:
        del self._actor_counts[group]
        self._engine_servers.pop(group, None)
        remove_placement_group(group)

    def reconcile_placement_groups(self) -> None:
        """Request the devices that waiting actors need, and release those that no actor needs."""
        if not self._request_count:
            for group in [group for group, actor_count in self._actor_counts.items() if not actor_count]:
                self.release_placement_group(group)
        free_slot_count = sum(
            max(0, self.actors_per_device - actor_count) for actor_count in self._actor_counts.values()
        )
        device_deficit = math.ceil((self._request_count - free_slot_count) / self.actors_per_device)
        target_pending_count = max(0, min(device_deficit, self.max_device_count - len(self._actor_counts)))
        while len(self._pending_groups) > target_pending_count:
            remove_placement_group(self._pending_groups.popitem()[1])
        while len(self._pending_groups) < target_pending_count:
            group = placement_group([{self._device_type: 1}])
            self._pending_groups[group.ready()] = group

    # ResourceManager's interface.

    def request_resources(self, resource_request: ResourceRequest) -> None:
        self._request_count += 1
        self.reconcile_placement_groups()

    def cancel_resource_request(self, resource_request: ResourceRequest) -> None:
        self._request_count -= 1

    def has_resources_ready(self, resource_request: ResourceRequest) -> bool:
        return self._request_count > 0 and any(map(self._has_free_slot, self._actor_counts))

    def acquire_resources(self, resource_request: ResourceRequest) -> AcquiredResources:
        group = next(filter(self._has_free_slot, self.list_placement_groups()))
        self._request_count -= 1
        self._actor_counts[group] += 1
        return PlacementGroupAcquiredResources(resource_request, group)

    def free_resources(self, acquired_resource: AcquiredResources) -> None:
        group = get_placement_group(acquired_resource)
        if group in self._actor_counts:
            self._actor_counts[group] -= 1
            if not self._actor_counts[group]:
                self.release_placement_group(group)

    def get_resource_futures(self) -> list[ray.ObjectRef[PlacementGroup]]:
        return list(self._pending_groups)

    def update_state(self) -> None:
        futures = self.get_resource_futures()
        ready_futures, _ = ray.wait(futures, num_returns=len(futures), timeout=0)
        for future in ready_futures:
            group = self._pending_groups.pop(future)
            self._actor_counts[group] = 0
            if self._device_type == "GPU":
                self._engine_servers[group] = launch_engine_server(group)

    def clear(self) -> None:
        self._request_count = 0
        self.reconcile_placement_groups()

    def _has_free_slot(self, group: PlacementGroup) -> bool:
        return self._actor_counts[group] < self.actors_per_device


def get_placement_group(resources: AcquiredResources) -> PlacementGroup:
    assert isinstance(resources, PlacementGroupAcquiredResources)
    return resources.placement_group
