"""The time per pre-training step and per fine-tuning example, and the resulting duration of a workload."""

import statistics
from dataclasses import dataclass
from typing import Literal

from mcbert_ray.model.architecture import Architecture
from mcbert_ray.planning.workload import CHARACTERS_PER_TOKEN, Workload

ASSUMED_PRETRAIN_FLOPS_PER_SECOND = 250e12  # counted by ELECTRA's FLOP convention, as budgets are
ASSUMED_FINETUNE_FLOPS_PER_SECOND = 50e12  # in executed FLOPs
PREDICTION_TIME_RATIO = 0.3  # the time to predict an example, relative to its training time
VALIDATION_TIME_RATIO = 0.02  # relative to the time of the pre-training steps
RAY_OVERHEAD_CORE_COUNT = 0.25  # used by Ray's system processes during a run
# The following durations are in core-seconds.
PREPARATION_SECONDS_PER_BYTE = 2e-7
TRAINER_STARTUP_SECONDS = 18
SWEEP_WORKER_STARTUP_SECONDS = 5
TRIAL_STARTUP_SECONDS = 0.1
RAY_STARTUP_AND_REPORT_SECONDS = 12


@dataclass(frozen=True)
class Throughput:
    """The speed of one device. Every duration is in device-seconds, unless it is named wall-clock."""

    device_type: Literal["GPU", "core"]
    provenance: str  # how the values were obtained, for the summary
    seconds_per_step: dict[str, float]  # by plan name
    seconds_per_example: dict[tuple[Architecture, str], float]  # by architecture and task name
    device_count: int = 0  # the measured machine's GPU or core count; 0 for assumed values

    def estimate_sweep_seconds(self, workload: Workload) -> float:
        """Return the duration of all fine-tuning trials of `workload`."""
        sweep = workload.sweep
        if sweep is None:
            return 0
        epoch_range = sweep.tpe.epochs if sweep.search == "tpe" else None
        epochs_per_cell = workload.trials_per_cell * statistics.mean(epoch_range or [sweep.epochs])
        return TRIAL_STARTUP_SECONDS * workload.trial_count + epochs_per_cell * sum(
            self.seconds_per_example[architecture, task.name]
            * (task.train_row_count + PREDICTION_TIME_RATIO * task.dev_row_count)
            for architecture in workload.checkpoint_architectures
            for task in workload.tasks
        )

    def estimate_pretrain_seconds(self, workload: Workload) -> dict[str, float]:
        """Return the duration of each plan of `workload` by name, including its search and validation."""
        return {
            plan.name: (1 + VALIDATION_TIME_RATIO)
            * (plan.last_step + workload.search_step_counts[plan.name])
            * self.seconds_per_step[plan.name]
            for plan in workload.plans
        }

    def estimate_total_seconds(self, workload: Workload) -> float:
        """Return the duration of the pre-training and the sweep of `workload`."""
        return sum(self.estimate_pretrain_seconds(workload).values()) + self.estimate_sweep_seconds(workload)

    def estimate_wall_clock_seconds(self, workload: Workload) -> float:
        """Return the wall-clock duration of `workload` on the measured machine, including startup."""
        startup_seconds = TRAINER_STARTUP_SECONDS * sum(plan.last_step > 0 for plan in workload.plans)
        startup_seconds += SWEEP_WORKER_STARTUP_SECONDS * self.device_count * bool(workload.tasks)
        corpus = workload.corpus
        unprepared_token_count = corpus.token_count if corpus and not corpus.is_prepared else 0
        preparation_seconds = PREPARATION_SECONDS_PER_BYTE * CHARACTERS_PER_TOKEN * unprepared_token_count
        device_seconds = self.estimate_total_seconds(workload) + startup_seconds + preparation_seconds
        available_device_count = self.device_count - RAY_OVERHEAD_CORE_COUNT * (self.device_type == "core")
        return RAY_STARTUP_AND_REPORT_SECONDS + device_seconds / available_device_count


def estimate_throughput(workload: Workload) -> Throughput:
    """Return the throughput on `workload` of a GPU that reaches the assumed FLOPs per second."""
    pretrain_flops_per_second, finetune_flops_per_second = (
        ASSUMED_PRETRAIN_FLOPS_PER_SECOND,
        ASSUMED_FINETUNE_FLOPS_PER_SECOND,
    )
    return Throughput(
        "GPU",
        f"assumed, not measured: a GPU that pre-trains at {pretrain_flops_per_second / 1e12:.0f} TFLOP/s and "
        f"fine-tunes at {finetune_flops_per_second / 1e12:.0f} TFLOP/s. "
        "Add --measure to benchmark this machine",
        {plan.name: plan.flops_per_step / pretrain_flops_per_second for plan in workload.plans},
        {
            (architecture, task.name): (
                6 * architecture.layers * architecture.layer_matrix_parameter_count * task.tokens_per_example
            )
            / finetune_flops_per_second
            for architecture in workload.checkpoint_architectures
            for task in workload.tasks
        },
    )
