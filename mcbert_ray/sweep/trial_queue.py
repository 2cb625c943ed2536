"""The order in which trials start. The order affects only speed: `strategies` decides which trials run."""

from collections import deque
from dataclasses import dataclass, field

from mcbert_ray.config.sweep import SweepProtocol
from mcbert_ray.finetune.hyperparameters import Hyperparameters
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.sweep.space import get_search_name
from mcbert_ray.sweep.strategies import compute_max_trial_count, get_next_round
from mcbert_ray.sweep.trials import SweepCell, Trial


@dataclass
class ActiveCell:
    """A cell whose checkpoint is complete and whose task is tokenized."""

    cell: SweepCell
    checkpoint_directory: StoragePath
    encoded_directory: StoragePath  # the directory of the tokenized task
    flops: float
    input_fingerprint: str  # the value of `Trial.inputs`
    epoch_cost: float  # in arbitrary units, since it only ranks cells
    gpu_bytes: float  # the estimated peak memory of one trial
    trials: dict[Hyperparameters, Trial]  # the done and failed trials
    pending_trials: deque[Trial] = field(default_factory=deque)
    running_trial_count: int = 0


class TrialQueue:
    """Orders trials by descending cost, but keeps an actor on the cell whose weights and data it caches."""

    def __init__(self, protocol: SweepProtocol, cell_count: int) -> None:
        self._protocol = protocol
        self._max_trials_per_cell = compute_max_trial_count(protocol)
        self._active_cells: dict[SweepCell, ActiveCell] = {}
        self._unfinished_cell_count = cell_count
        self._finished_cells_trial_count = 0
        self._failed_trial_ids: set[str] = set()  # not retried until the next run
        self.finished_cells: list[ActiveCell] = []  # the caller pops the cells

    @property
    def is_empty(self) -> bool:
        return not self._active_cells

    @property
    def pending_trial_count(self) -> int:
        """The number of trials that could start now."""
        return sum(len(active_cell.pending_trials) for active_cell in self._active_cells.values())

    def get_progress(self) -> tuple[int, int]:
        """Return the number of finished trials, and an upper bound on the total trial count."""
        max_trial_count, base_trial_count = self._max_trials_per_cell, self._finished_cells_trial_count
        active_trial_count = sum(
            min(len(active_cell.trials), max_trial_count - 1) for active_cell in self._active_cells.values()
        )
        return (
            base_trial_count + active_trial_count,
            base_trial_count + self._unfinished_cell_count * max_trial_count,
        )

    def add_cell(self, active_cell: ActiveCell) -> None:
        self._active_cells[active_cell.cell] = active_cell
        self._enqueue_next_round(active_cell)

    def record_finished_cell(self, trial_count: int) -> None:
        """Count a cell that has finished with `trial_count` trials, in this run or an earlier one."""
        self._unfinished_cell_count -= 1
        self._finished_cells_trial_count += trial_count

    def pop_trial(self, previous_cell: SweepCell | None = None) -> tuple[ActiveCell, Trial] | None:
        """Return the next trial for an actor that last ran `previous_cell`, or None if none is pending.

        Actors are distributed evenly over cells of equal `epoch_cost`.
        """
        active_cell = self._active_cells.get(previous_cell) if previous_cell else None
        if active_cell is None or not active_cell.pending_trials:
            active_cell = min(
                (candidate for candidate in self._active_cells.values() if candidate.pending_trials),
                key=lambda candidate: (-candidate.epoch_cost, candidate.running_trial_count),
                default=None,
            )
        if active_cell is None:
            return None
        active_cell.running_trial_count += 1
        return active_cell, active_cell.pending_trials.popleft()

    def requeue_trial(self, trial: Trial) -> None:
        """Insert an interrupted `trial` at the front of its cell's queue."""
        active_cell = self._active_cells[trial.cell]
        active_cell.running_trial_count -= 1
        active_cell.pending_trials.appendleft(trial)

    def finish_trial(self, trial: Trial) -> None:
        """Record a done or failed `trial`. After the last trial of a round, enqueue the next round."""
        active_cell = self._active_cells[trial.cell]
        active_cell.running_trial_count -= 1
        active_cell.trials[trial.settings] = trial
        if trial.status == "failed":
            self._failed_trial_ids.add(trial.id)
        if not active_cell.pending_trials and not active_cell.running_trial_count:
            self._enqueue_next_round(active_cell)

    def _enqueue_next_round(self, active_cell: ActiveCell) -> None:
        round_index, pending_hyperparameters = get_next_round(self._protocol, active_cell.trials.values())
        pending_hyperparameters.sort(
            key=lambda hyperparameters: (-hyperparameters.epochs, hyperparameters.batch_size)
        )
        search_name = get_search_name(self._protocol)
        planned_trials = (
            Trial(
                active_cell.cell,
                hyperparameters,
                active_cell.flops,
                search_name,
                round_index,
                active_cell.input_fingerprint,
            )
            for hyperparameters in pending_hyperparameters
        )
        active_cell.pending_trials.extend(
            trial for trial in planned_trials if trial.id not in self._failed_trial_ids
        )
        if not active_cell.pending_trials:
            self.finished_cells.append(self._active_cells.pop(active_cell.cell))
            self.record_finished_cell(len(active_cell.trials))
