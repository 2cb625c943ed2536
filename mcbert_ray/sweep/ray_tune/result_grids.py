"""Converts a sweep's trials to Tune experiments, one per cell. Needs no cluster.

An experiment is built from the stored trials, not from the state of the driver that ran them. The
experiment is therefore complete after any restart, and loads without unpickling.
"""

from collections.abc import Mapping, Sequence

from ray import tune

from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import RunLayout
from mcbert_ray.sweep.queries import LazyCellMapping
from mcbert_ray.sweep.ray_tune.ray_internal.experiment_state import (
    build_result_grid,
    serialize_experiment_state,
)
from mcbert_ray.sweep.trials import SweepCell, Trial

STATE_FILE_NAME = "experiment_state-0.json"


def load_result_grids(run: StoragePath) -> Mapping[str, tune.ResultGrid]:
    """Return the `ResultGrid` of each cell of `run`, by cell name.

    `get_best_result()` returns the best trial, not the best configuration.
    """
    return LazyCellMapping(
        run, lambda _, trials: build_result_grid(_get_state_file(run, trials[0].cell), trials)
    )


def write_experiment_state(run: StoragePath, trials: Sequence[Trial]) -> None:
    """Write the state file with which `ExperimentAnalysis` opens the logs of one cell's `trials`."""
    _get_state_file(run, trials[0].cell).write_bytes(serialize_experiment_state(trials))


def _get_state_file(run: StoragePath, cell: SweepCell) -> StoragePath:
    return RunLayout(run).get_tune_directory(cell.name) / STATE_FILE_NAME
