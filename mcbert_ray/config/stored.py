"""The experiment that a run has recorded, and the defaults of earlier versions."""

from collections.abc import Mapping
from typing import Any

from mcbert_ray.config.base import STORED_CONTEXT
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import RunLayout

FORMAT_1_SWEEP_DEFAULTS = {"dropout": "checkpoint"}


def parse_stored_experiment(raw_values: Mapping[str, Any]) -> Experiment:
    """Return the `Experiment` for `raw_values`, the `experiment` value of experiment.json.

    The experiment's paths need not exist on this machine. `Experiment.run` and `Experiment.layout` refer to
    the directory in which the run was started, even if the run has been copied.
    """
    raw_sweep = raw_values["sweep"] and FORMAT_1_SWEEP_DEFAULTS | raw_values["sweep"]
    return Experiment.model_validate({**raw_values, "sweep": raw_sweep}, context=STORED_CONTEXT)


def read_stored_experiment(run: StoragePath) -> Experiment | None:
    """Return the experiment in `run`'s experiment.json, or None if the file or that key is missing.

    Each command that starts or resumes `run` writes the file, after validating its settings against the
    stored artifacts.
    """
    file = RunLayout(run).experiment_file
    raw_values = file.read_record().get("experiment") if file.exists() else None
    return parse_stored_experiment(raw_values) if raw_values else None


def apply_stored_defaults(experiment: Experiment) -> Experiment:
    """Return `experiment` with each omitted key set to the former default that its stored trials used."""
    has_trials = experiment.layout.trials_directory.exists()
    stored_experiment = read_stored_experiment(experiment.run) if has_trials else None
    if not (experiment.sweep and stored_experiment and stored_experiment.sweep):
        return experiment
    former_defaults = {
        key: value
        for key, value in FORMAT_1_SWEEP_DEFAULTS.items()
        if key not in experiment.sweep.model_fields_set and getattr(stored_experiment.sweep, key) == value
    }
    return experiment.model_copy(update={"sweep": experiment.sweep.model_copy(update=former_defaults)})
