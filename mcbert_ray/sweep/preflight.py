"""Validates a sweep's stored trials, and reports its state. Imports neither torch nor Ray."""

import functools
from collections.abc import Mapping
from typing import Any

from mcbert_ray.checkpoints.index import Checkpoint, list_expected_checkpoints
from mcbert_ray.checkpoints.integrity import validate_checkpoint_files
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.sweep import SweepConfig
from mcbert_ray.errors import McbertError
from mcbert_ray.storage.fingerprint import compute_fingerprint
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import CHECKPOINT_RECORD_NAME
from mcbert_ray.sweep.queries import read_experiment_trials
from mcbert_ray.sweep.store import get_cell_directory, list_uncompacted_cells, read_trials
from mcbert_ray.sweep.strategies import compute_max_trial_count, get_next_round
from mcbert_ray.sweep.trials import SweepCell, Trial, group_by_cell, sort_trials
from mcbert_ray.tasks.store import compute_task_record, ensure_task_stored, read_task_record, validate_tasks


class TrialInputValidator:
    """Compares stored trials with their checkpoint and task, reading each record once."""

    def __init__(self, experiment: Experiment) -> None:
        self._run = experiment.run
        self.get_task_record = functools.cache(functools.partial(ensure_task_stored, experiment))
        self._get_checkpoint_record = functools.cache(Checkpoint.read_record)

    def validate_cell(self, checkpoint: Checkpoint, cell: SweepCell, stored_trials: list[Trial]) -> str:
        """Return `Trial.inputs` for `cell`, and raise if one of `stored_trials` has a different value."""
        checkpoint_record = self._get_checkpoint_record(checkpoint)
        task_fingerprint = self.get_task_record(cell.task).fingerprint
        return _validate_input_fingerprint(
            self._run, checkpoint.directory, checkpoint_record, task_fingerprint, stored_trials
        )


def validate_sweep(experiment: Experiment) -> None:
    """Raise if a task cannot be read, or if a stored trial has a different input fingerprint."""
    validate_tasks(experiment)
    run, stored_trials = experiment.run, group_by_cell(read_trials(experiment.run))
    task_fingerprints: dict[str, str] = {}
    for checkpoint in list_expected_checkpoints(experiment):
        cells = [
            cell for cell in list_checkpoint_cells(experiment.sweep, checkpoint) if cell in stored_trials
        ]
        checkpoint_record = checkpoint.read_record() if cells and checkpoint.is_complete() else None
        for cell in cells:
            if cell.task not in task_fingerprints:
                task_fingerprints[cell.task] = compute_task_record(experiment, cell.task).fingerprint
            task_fingerprint, trials = task_fingerprints[cell.task], stored_trials[cell]
            if checkpoint_record:
                _validate_input_fingerprint(
                    run, checkpoint.directory, checkpoint_record, task_fingerprint, trials
                )
            else:
                _validate_task_fingerprint(run, task_fingerprint, trials)
    # Store the tasks only after validation, so changed examples never replace the stored trials' examples.
    for task_name in task_fingerprints:
        ensure_task_stored(experiment, task_name)


def validate_trial_inputs(run: StoragePath, checkpoint_directory: StoragePath, trial: Trial) -> None:
    """Raise unless `checkpoint_directory` and the stored task are those that `trial` ran on."""
    validate_checkpoint_files(checkpoint_directory, run)
    if trial.inputs:
        checkpoint_record = (checkpoint_directory / CHECKPOINT_RECORD_NAME).read_record()
        task_fingerprint = read_task_record(run, trial.cell.task).fingerprint
        _validate_input_fingerprint(run, checkpoint_directory, checkpoint_record, task_fingerprint, [trial])


def is_sweep_complete(experiment: Experiment) -> bool:
    """Return whether every cell of `experiment` has finished its search and has been compacted."""
    if experiment.sweep is None:
        return True
    checkpoints = list_expected_checkpoints(experiment)
    if not all(checkpoint.is_complete() for checkpoint in checkpoints):
        return False
    trials_by_cell = group_by_cell(read_experiment_trials(experiment.run, experiment))
    uncompacted_paths = list_uncompacted_cells(experiment.run)
    return all(
        cell in trials_by_cell
        and cell.path not in uncompacted_paths
        and not get_next_round(experiment.sweep, trials_by_cell[cell])[1]
        for checkpoint in checkpoints
        for cell in list_checkpoint_cells(experiment.sweep, checkpoint)
    )


def get_max_trial_count(experiment: Experiment) -> int:
    """Return the maximum number of trials in one cell, or 0 if `experiment` has no sweep."""
    return compute_max_trial_count(experiment.sweep) if experiment.sweep else 0


def list_failed_trials(experiment: Experiment) -> list[Trial]:
    """Return the failed trials that the next run will retry. `str(trial)` is a one-line description."""
    if experiment.sweep is None:
        return []
    retryable_trials = []
    for trials in group_by_cell(read_experiment_trials(experiment.run, experiment)).values():
        if failed_trials := [trial for trial in trials if trial.status == "failed"]:
            pending_hyperparameters = set(get_next_round(experiment.sweep, trials)[1])
            retryable_trials += sort_trials(
                trial for trial in failed_trials if trial.settings in pending_hyperparameters
            )
    return retryable_trials


def list_checkpoint_cells(sweep: SweepConfig | None, checkpoint: Checkpoint) -> list[SweepCell]:
    """Return the cells of `checkpoint`: one for each of `sweep.tasks`."""
    return [
        SweepCell(checkpoint.model_name, checkpoint.pretrain_seed, checkpoint.budget_name, task.name)
        for task in (sweep.tasks if sweep else ())
    ]


def _validate_input_fingerprint(
    run: StoragePath,
    checkpoint_directory: StoragePath,
    checkpoint_record: Mapping[str, Any],
    task_fingerprint: str,
    trials: list[Trial],
) -> str:
    """Return `Trial.inputs` for one cell, after verifying that each of its stored `trials` has that value.

    The format is `SETTINGS:TASK:FILES`, three fingerprints. A stored trial may have only `SETTINGS`.
    """
    _validate_task_fingerprint(run, task_fingerprint, trials)
    settings_fingerprint = compute_fingerprint(
        [checkpoint_record["settings"], checkpoint_record["step"], task_fingerprint]
    )
    files_fingerprint = compute_fingerprint(checkpoint_record.get("files"))
    input_fingerprint = f"{settings_fingerprint}:{task_fingerprint}:{files_fingerprint}"
    for trial in trials:
        if trial.inputs not in (input_fingerprint, settings_fingerprint):
            raise McbertError(
                f"{checkpoint_directory} or the task {trial.cell.task} has changed since the trials in "
                f"{get_cell_directory(run, trial.cell)} ran. Restore the checkpoint or the task, or rename "
                "the model or the experiment. To repeat the trials, move their directory out of the run."
            )
    return input_fingerprint


def _validate_task_fingerprint(run: StoragePath, task_fingerprint: str, trials: list[Trial]) -> None:
    for trial in trials:
        if trial.inputs.split(":")[1:2] not in ([], [task_fingerprint]):
            raise McbertError(
                f"sweep.tasks.{trial.cell.task}: the examples, metric or max_length have changed since the "
                f"trials in {get_cell_directory(run, trial.cell)} ran. Restore the task's files and "
                "settings, or rename the task or the experiment."
            )
