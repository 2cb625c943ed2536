"""The allocation of a cluster's devices between the concurrent stages of one run."""

import threading
from dataclasses import dataclass, field
from typing import Literal

type DeviceResource = Literal["CPU", "GPU"]  # Ray's name for the resource


@dataclass
class ResourceAllocation:
    """State that pre-training and the sweep share. Counts are GPUs, or cores if the run uses no GPU."""

    device_resource: DeviceResource
    max_device_count: int  # includes the nodes that an autoscaler may add
    reserved_device_count: int = 0  # devices that pre-training holds or requests; unavailable to the sweep
    has_pending_checkpoints: bool = False  # True while pre-training is running
    # When `stop_event` is set, each stage stops scheduling tasks and returns.
    stop_event: threading.Event = field(default_factory=threading.Event)

    @property
    def free_device_count(self) -> int:
        return max(0, self.max_device_count - self.reserved_device_count)
