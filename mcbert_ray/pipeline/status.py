"""`status.json`: a run's state and progress, readable from any machine that can access its storage."""

import time
from datetime import timedelta
from typing import Literal

from mcbert_ray.errors import McbertError
from mcbert_ray.pipeline.lease import HEARTBEAT_TIMEOUT_SECONDS, read_latest_heartbeat
from mcbert_ray.progress import Progress, ProgressTask
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import RunLayout

type RunState = Literal["running", "finished", "stopped", "failed"]


class StatusWriter:
    """Writes the driver's status. Device hours accumulate over all drivers of the run."""

    def __init__(self, run: StoragePath, progress: Progress) -> None:
        self._status_file, self._progress = RunLayout(run).status_file, progress
        record = self._status_file.read_record() if self._status_file.exists() else {}
        self.device_type: str = record.get("device", "CPU")
        self._hours_by_device: dict[str, float] = record.get("hours", {})

    @property
    def device_hours(self) -> float:
        return self._hours_by_device.get(self.device_type, 0.0)

    def add_device_time(self, device_count: float, elapsed_seconds: float) -> None:
        """Add `device_count` devices, each used for `elapsed_seconds`, to the device hours."""
        self._hours_by_device[self.device_type] = self.device_hours + device_count * elapsed_seconds / 3600

    def write_state(self, state: RunState, message: str = "") -> None:
        """Write `state` and `message`, with the current progress and device hours."""
        record = {
            "state": state,
            "message": message,
            "time": time.time(),
            "device": self.device_type,
            "hours": self._hours_by_device,
        }
        self._status_file.write_record(record | self._progress.get_snapshot())


def format_status(run: StoragePath) -> str:
    """Return the output of `mcbert status` for `run`."""
    status_file = RunLayout(run).status_file
    if not status_file.exists():
        raise McbertError(f"{run} is not a run: it has no {status_file.name}. Pass <storage>/<name>.")
    record, heartbeat = status_file.read_record(), read_latest_heartbeat(run)
    state, status_age = record["state"], timedelta(seconds=max(0, round(time.time() - record["time"])))
    if state == "running":
        if heartbeat and time.time() - heartbeat["time"] < HEARTBEAT_TIMEOUT_SECONDS:
            state = f"running on {heartbeat['host']}"
        else:
            state = "the driver has no heartbeat; run the same command again to resume"
    lines = [
        f"{run}: {state} (as of {status_age} ago)",
        *([record["message"]] if record["message"] else []),
        *(f"  {task['name']}: {ProgressTask(**task).detail_text}" for task in record["activities"]),
        *(f"  used: {hours:,.2f} {device}-hours" for device, hours in record["hours"].items()),
        *(f"  warning: {warning}" for warning in record["problems"]),
    ]
    return "\n".join(lines)
