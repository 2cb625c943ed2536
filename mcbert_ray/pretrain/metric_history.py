"""A model's training and validation metrics, stored as `curve.json` and as TensorBoard events."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from mcbert_ray.pretrain.health import Health
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import CURVE_NAME
from mcbert_ray.storage.tensorboard import create_scalars_event, encode_events

SPLIT_NAMES = ("train", "validation")


class MetricHistory:
    """Loads the history in `directory` if it exists, and appends to it."""

    def __init__(self, directory: StoragePath, flops_per_step: int, device_type: str) -> None:
        self._directory, self._flops_per_step, self._device_type = directory, flops_per_step, device_type
        self._curve_file = directory / CURVE_NAME
        history_record = self._curve_file.read_record() if self._curve_file.exists() else {}
        self.points_by_split = {
            split: {point["step"]: point for point in history_record.get(split, [])} for split in SPLIT_NAMES
        }
        self.health_warnings: list[str] = history_record.get("health", [])
        self.checkpoint_health: dict[str, str] = history_record.get("checkpoint_health", {})  # by budget
        default_health = Health.COLLAPSED if self.health_warnings else Health.OK
        self.latest_health: str = history_record.get("latest_health", default_health)
        self.elapsed_seconds: float = history_record.get("seconds", 0.0)
        self.device_seconds: float = history_record.get("device_seconds", 0.0)
        self.backend_summary = ""  # set after the first step
        self._unwritten_events: list[Any] = []

    def add_point(self, split: str, step: int, metrics: Mapping[str, float]) -> None:
        coordinates = {"step": step, "flops": step * self._flops_per_step, "seconds": self.elapsed_seconds}
        self.points_by_split[split][step] = coordinates | dict(metrics)
        scalars = {f"{split}/{name}": value for name, value in metrics.items()}
        self._unwritten_events.append(create_scalars_event(step, scalars))

    def prepare_write(self) -> Callable[[], None]:
        """Return a function, callable from any thread, that writes a snapshot of the history."""
        history_record = {
            **{
                split: [points[step] for step in sorted(points)]
                for split, points in self.points_by_split.items()
            },
            "health": list(self.health_warnings),
            "checkpoint_health": dict(self.checkpoint_health),
            "latest_health": self.latest_health,
            "seconds": self.elapsed_seconds,
            "device": self._device_type,
            "device_seconds": self.device_seconds,
            "backends": self.backend_summary,
        }
        events, self._unwritten_events = self._unwritten_events, []

        def write_snapshot() -> None:
            self._curve_file.write_record(history_record)
            if events:  # an object store cannot append, so each write creates an event file
                event_file = self._directory / f"events.out.tfevents.{time.time():.6f}.mcbert"
                event_file.write_bytes(encode_events(events))

        return write_snapshot
