"""Compare pre-training methods for text encoders at equal FLOPs."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mcbert_ray.analysis.results import Results
    from mcbert_ray.config.load import ExperimentSource

# Imports are lazy, so that `mcbert --help` starts quickly.


def run(experiment: "ExperimentSource", *overrides: str) -> "Results":
    """Run every stage of `experiment`, a YAML file, a preset or a dict, and return the run's results.

    Each of `overrides` is a `KEY=VALUE` string such as `"sweep.seeds=3"`.
    """
    from mcbert_ray.config.load import load_experiment
    from mcbert_ray.pipeline.run import run_pipeline
    from mcbert_ray.storage.credentials import validate_no_credentials

    validate_no_credentials(overrides)
    loaded_experiment = load_experiment(experiment, overrides)
    run_pipeline(loaded_experiment)
    return load_results(str(loaded_experiment.run))


def load_results(run: str | os.PathLike[str]) -> "Results":
    """Return the tables, Tune results and Optuna studies of `run` (`<storage>/<name>`), without a cluster."""
    from mcbert_ray.analysis import results

    return results.load_results(run)
