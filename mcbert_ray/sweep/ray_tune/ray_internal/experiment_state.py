"""Builds Tune's experiment state from stored trials, for which Tune has no public API."""

import json
import tempfile
from collections.abc import Sequence
from typing import Any

import pandas as pd
from ray import tune
from ray.train._internal.storage import StorageContext
from ray.tune.experiment import Trial as TuneTrial

from mcbert_ray.storage.path import FORMAT_VERSION, StoragePath
from mcbert_ray.sweep.trial_logs import ERROR_FILE_NAME, build_epoch_results, build_trial_config
from mcbert_ray.sweep.trials import Trial, sort_trials


def build_result_grid(state_file: StoragePath, trials: Sequence[Trial]) -> tune.ResultGrid:
    """Return the `ResultGrid` of one cell's `trials`. `state_file` locates their logs, and is not read."""
    return tune.ResultGrid(_StoredTrialAnalysis(state_file, trials))


def serialize_experiment_state(trials: Sequence[Trial]) -> bytes:
    """Return the content of the state file from which `ExperimentAnalysis` reads one cell's `trials`."""
    # The pickles in the state do not have the run's path: a reader substitutes the directory that it opens.
    storage_context = create_storage_context()
    trial_states = [_to_tune_trial(trial, storage_context).get_json_state() for trial in sort_trials(trials)]
    experiment_state = {"format": FORMAT_VERSION, "trial_data": trial_states, "runner_data": {}, "stats": {}}
    return json.dumps(experiment_state).encode()


def create_storage_context() -> StorageContext:
    """Return a placeholder `StorageContext`. Its constructor writes a file, so its path is temporary."""
    with tempfile.TemporaryDirectory() as directory:
        return StorageContext(directory, "sweep")


class _StoredTrialAnalysis(tune.ExperimentAnalysis):
    def __init__(self, state_file: StoragePath, trials: Sequence[Trial]) -> None:
        self._trials_by_id = {trial.id: trial for trial in trials}
        directory, storage_context = state_file.parent, create_storage_context()
        storage_context.storage_filesystem = directory.filesystem
        storage_context.storage_fs_path, storage_context.experiment_dir_name = (
            directory.parent.path,
            directory.name,
        )
        super().__init__(
            state_file.path,
            storage_filesystem=directory.filesystem,
            trials=[_to_tune_trial(trial, storage_context) for trial in sort_trials(trials)],
            default_metric="score",
            default_mode="max",
        )

    def _fetch_trial_dataframe(self, trial: TuneTrial) -> pd.DataFrame:
        return pd.json_normalize(build_epoch_results(self._trials_by_id[trial.trial_id]), sep="/")


def _to_tune_trial(trial: Trial, storage_context: StorageContext) -> Any:
    tune_trial: Any = TuneTrial(
        "finetune", config=build_trial_config(trial), trial_id=trial.id, storage=storage_context, stub=True
    )
    tune_trial.create_placement_group_factory()
    tune_trial.relative_logdir = tune_trial.storage.trial_dir_name = trial.id
    if trial.status == "done":
        tune_trial.set_status(TuneTrial.TERMINATED)
        *earlier_results, last_result = build_epoch_results(trial)
        for epoch_result in (*earlier_results, last_result | {"time_total_s": trial.seconds}):
            tune_trial.update_last_result(epoch_result)
    else:
        tune_trial.set_status(TuneTrial.ERROR)
        tune_trial.run_metadata.error_filename = ERROR_FILE_NAME
        tune_trial.run_metadata.last_result = {"config": tune_trial.config}
    return tune_trial
