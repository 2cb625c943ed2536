"""Progress reporting: progress bars on a terminal, and plain lines in a job's log."""

import threading
import time
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

import rich.progress
from rich.console import Console, RenderableType

LOG_INTERVAL_SECONDS = 15
MIN_ESTIMATION_SECONDS = 10  # a shorter measurement does not predict the throughput of later steps


@dataclass
class ProgressTask:
    """The state of one progress bar: `done` of `total` items. status.json stores these fields."""

    name: str
    done: float = 0
    total: float | None = None
    note: str = ""
    seconds_left: float | None = None

    @property
    def is_finished(self) -> bool:
        return self.total is not None and self.done >= self.total

    @property
    def detail_text(self) -> str:
        """The text after the bar: the item counts, the note and the remaining time."""
        counts_text = f"{self.done:,.0f}/{self.total:,.0f}" if self.total else ""
        remaining_time = f"{timedelta(seconds=round(self.seconds_left))} left" if self.seconds_left else ""
        return ", ".join(part for part in (counts_text, self.note, remaining_time) if part)


class Progress:
    """A thread-safe reporter of progress and warnings. It shows bars while used as a context manager."""

    def __init__(self, console: Console | None = None) -> None:
        self.console = console or Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TextColumn("{task.fields[detail]}", markup=False),
            console=self.console,
            transient=True,
            refresh_per_second=2,
        )
        self._lock = threading.Lock()
        self._tasks: dict[str, ProgressTask] = {}
        self._bar_ids: dict[str, rich.progress.TaskID] = {}
        # By task name: (time, `done`) at the first update, and at the first update that increased `done`.
        self._first_updates: dict[str, tuple[float, float]] = {}
        self._first_advances: dict[str, tuple[float, float]] = {}
        self._last_log_times: dict[str, float] = {}
        self._warnings: list[str] = []

    def __enter__(self) -> "Progress":
        if self.console.is_terminal:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.console.is_terminal:
            self._bars.stop()

    def log(self, message: RenderableType) -> None:
        self.console.print(message)

    def warn(self, message: str) -> None:
        """Print `message` unless it is a duplicate, and record the message for `mcbert status`."""
        with self._lock:
            if message in self._warnings:
                return
            self._warnings.append(message)
        self.console.print(f"warning: {message}", style="yellow")

    def update(self, name: str, done: float = 0, total: float | None = None, note: str = "") -> None:
        """Update the task `name`. It finishes at `done >= total`; without a `total` it shows only `note`."""
        now = time.monotonic()
        with self._lock:
            task = ProgressTask(name, done, total, note)
            if total and not task.is_finished:
                seconds_per_item = self._estimate_seconds_per_item(name, done, now)
                task.seconds_left = (total - done) * seconds_per_item if seconds_per_item else None
            if task != self._tasks.get(name):
                self._tasks[name] = task
                self._render_task(task, now)

    def get_snapshot(self) -> dict[str, Any]:
        """Return the tasks and the warnings, under their keys in status.json."""
        with self._lock:
            tasks = [asdict(task) for task in self._tasks.values()]
            return {"activities": tasks, "problems": list(self._warnings)}

    def _estimate_seconds_per_item(self, task_name: str, done_count: float, now: float) -> float | None:
        """Return the seconds per item since the first item completed, which excludes the start-up time.

        Items that start concurrently also complete together, so the result is None until about the first
        item's duration has elapsed again.
        """
        start_time, initial_count = self._first_updates.setdefault(task_name, (now, done_count))
        if done_count <= initial_count:
            return None
        advance_time, advance_count = self._first_advances.setdefault(task_name, (now, done_count))
        min_elapsed_seconds = max(MIN_ESTIMATION_SECONDS, 0.75 * (advance_time - start_time))
        if done_count <= advance_count or now - advance_time <= min_elapsed_seconds:
            return None
        return (now - advance_time) / (done_count - advance_count)

    def _render_task(self, task: ProgressTask, now: float) -> None:
        name = task.name
        if name not in self._bar_ids:
            self._bar_ids[name] = self._bars.add_task(name, total=None, detail="")
        self._bars.update(
            self._bar_ids[name],
            completed=task.done,
            total=task.total,
            detail=task.detail_text,
            visible=not task.is_finished,
        )
        is_log_due = now - self._last_log_times.get(name, -LOG_INTERVAL_SECONDS) >= LOG_INTERVAL_SECONDS
        if task.is_finished or (is_log_due and not self.console.is_terminal):
            self._last_log_times[name] = now
            self.console.print(f"{name}: {task.detail_text}")
