"""The Python API for a run's results. It does not require a Ray cluster."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from mcbert_ray.analysis.dataframes import ResultFrames
from mcbert_ray.analysis.result_files import read_result_frames
from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.storage.path import StoragePath

if TYPE_CHECKING:
    from optuna import Study
    from ray.tune import ResultGrid


@dataclass(frozen=True)
class Results(ResultFrames):
    """`trials`, `scores`, `means` and `comparisons` are DataFrames with the columns of the CSV files."""

    run: StoragePath

    @cached_property
    def result_grids(self) -> Mapping[str, "ResultGrid"]:
        """Each cell's Tune `ResultGrid`, by `<model>_seed<n>_<budget>_<task>`."""
        from mcbert_ray.sweep.ray_tune.result_grids import load_result_grids

        return load_result_grids(self.run)

    @cached_property
    def studies(self) -> Mapping[str, "Study"]:
        """Each cell's Optuna study, by the same names as `result_grids`."""
        from mcbert_ray.sweep.studies import load_studies

        return load_studies(self.run)


def load_results(run: "str | os.PathLike[str] | StoragePath") -> Results:
    """Return the results in `run`, which is `<storage>/<name>` or a copy. No file is written."""
    run_directory = run if isinstance(run, StoragePath) else StoragePath.parse(run)
    return Results(**vars(read_result_frames(StoredRun.from_directory(run_directory))), run=run_directory)
