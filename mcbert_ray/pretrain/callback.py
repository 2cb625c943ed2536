"""The interface between a `Trainer` and the code that runs it. Needs neither torch nor Ray."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from mcbert_ray.pretrain.health import Health

if TYPE_CHECKING:
    import pyarrow as pa

    from mcbert_ray.pretrain.sampler import DistributedRowSampler


class TrainerControl(NamedTuple):
    should_save: bool = False
    should_stop: bool = False


class TrainingStatus(TypedDict):
    step: int
    saved_step: int | None  # the step of the last resume state that this trainer finished writing
    train_metrics: dict[str, float]  # the latest training metrics; empty before the first finite loss
    validation_metrics: dict[str, float] | None  # the metrics of this step, if it was validated
    validation_health: Health  # the health at the latest validation
    health_warnings: list[str]  # the warnings that apply at this step
    warnings: list[str]
    backend_summary: str  # a summary of the kernel backends, for the log


class TrainerCallback:
    """The default hooks read the corpus in this process, and never interrupt training."""

    def read_windows(self, sampler: "DistributedRowSampler", window_indices: range) -> "Iterable[pa.Table]":
        """Return the rows of each of the sampler's `window_indices`, in order."""
        return map(sampler.read_window, window_indices)

    def get_control(self) -> TrainerControl:
        """Return whether to save or stop. Called on all ranks at each sync step; rank 0's result applies."""
        return TrainerControl()

    def on_step_end(self, status: TrainingStatus, should_flush: bool) -> None:
        """Receive rank 0's `status` after each step. A status may be dropped unless `should_flush` is set."""
