"""Stores the trials of a hyperparameter search, and selects the best trial. Needs neither torch nor Ray."""

import itertools
from dataclasses import asdict, dataclass
from typing import Any

from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.pretrain import TrainedModelConfig
from mcbert_ray.corpus.manifest import Manifest
from mcbert_ray.errors import McbertError
from mcbert_ray.pretrain.settings_record import build_settings_record, drop_replaced_size
from mcbert_ray.storage.fingerprint import validate_settings_unchanged
from mcbert_ray.storage.path import CorruptedFileError, StoragePath
from mcbert_ray.storage.run_layout import SETTINGS_NAME


@dataclass(frozen=True)
class SearchTrial:
    name: str  # the name of the directory that holds the trial's metric history
    point: dict[str, Any]  # a value for each range, and an index for each list of choices
    percent: int  # the completed percentage of `search.length`; below 100 for a pruned trial
    loss: float | None  # the negated score if the search has a task; None after divergence or collapse
    is_on_plateau: bool = False


def read_search_trials(experiment: Experiment, model_name: str) -> list[SearchTrial]:
    return [
        SearchTrial(**file.read_record())
        for file in _get_trials_directory(experiment, model_name).list_files()
    ]


def write_search_trial(experiment: Experiment, model_name: str, min_index: int, trial: SearchTrial) -> None:
    """Store `trial` under the first unused index from `min_index` on, since a deleted record leaves a gap."""
    directory = _get_trials_directory(experiment, model_name)
    trial_files = (directory / f"{index:06}.json" for index in itertools.count(min_index))
    next(file for file in trial_files if not file.exists()).write_record(asdict(trial))


def list_unfinished_searches(experiment: Experiment) -> list[str]:
    """Return the names of the models whose search has fewer stored trials than `search.trials`."""
    return [
        model_name
        for model_name, settings in experiment.trained_models.items()
        if settings.search and len(read_search_trials(experiment, model_name)) < settings.search.trials
    ]


def get_best_trial(experiment: Experiment, model_name: str) -> SearchTrial | None:
    """Return the best trial, or None without a finished search or if no trial left its first plateau."""
    search = experiment.trained_models[model_name].search
    if (
        not search
        or len(trials := read_search_trials(experiment, model_name)[: search.trials]) < search.trials
    ):
        return None
    complete_trials = [trial for trial in trials if trial.percent == 100 and trial.loss is not None]
    if not complete_trials:
        raise McbertError(
            f"models.{model_name}.search: every trial diverged or collapsed ({search.trials} trials). "
            "Lower learning_rate in search.ranges or search.choices, and use a new model name."
        )
    healthy_trials = [trial for trial in complete_trials if not trial.is_on_plateau]
    return min(healthy_trials, key=lambda trial: trial.loss or 0, default=None)


def resolve_settings(experiment: Experiment, model_name: str) -> TrainedModelConfig:
    """Return the model's settings, overridden by the values of the best search trial, if any."""
    settings, best_trial = experiment.trained_models[model_name], get_best_trial(experiment, model_name)
    if settings.search and best_trial:
        return settings.with_overrides(settings.search.decode_point(best_trial.point))
    return settings


def validate_searches(experiment: Experiment, corpus_fingerprint: str | None) -> None:
    """Raise if stored trials ran with different settings or, if given, a different `corpus_fingerprint`."""
    for model_name, settings in experiment.trained_models.items():
        if not _get_trials_directory(experiment, model_name).list_files():
            continue
        directory = experiment.layout.get_search_directory(model_name)
        settings_file = directory / SETTINGS_NAME
        if not settings_file.exists():
            raise CorruptedFileError.from_file(settings_file, "is missing")
        record = settings_file.read_record()
        validate_settings_unchanged(
            drop_replaced_size(record["settings"]),
            _build_search_record(settings),
            f"models.{model_name}",
            directory,
        )
        if corpus_fingerprint not in (None, record["corpus"]):
            raise McbertError(
                f"corpus: the search trials in {directory} used corpus fingerprint {record['corpus']}, but "
                f"the current one is {corpus_fingerprint}. Restore that corpus or its settings and sources, "
                "or give the model or the experiment a new name."
            )


def write_search_settings(experiment: Experiment, model_name: str) -> None:
    """Validate the stored searches, and record the settings and the corpus of the search of `model_name`."""
    corpus_fingerprint = Manifest.from_directory(experiment.layout.corpus_directory).fingerprint
    validate_searches(experiment, corpus_fingerprint)
    record = {
        "settings": _build_search_record(experiment.trained_models[model_name]),
        "corpus": corpus_fingerprint,
    }
    (experiment.layout.get_search_directory(model_name) / SETTINGS_NAME).write_record(record)


def format_search_summary(experiment: Experiment) -> list[str]:
    """Return one line with the result of each finished search."""
    lines = []
    for model_name, settings in experiment.trained_models.items():
        if not (search := settings.search):
            continue
        if best_trial := get_best_trial(experiment, model_name):
            overrides_text = ", ".join(
                f"{key}={value}" for key, value in search.decode_point(best_trial.point).items()
            )
            result_text = f"{search.task or 'validation ' + search.measure} {abs(best_trial.loss or 0):.4g}"
            lines.append(
                f"{model_name}: the best of {search.trials} trials has {overrides_text} ({result_text})"
            )
        elif model_name not in list_unfinished_searches(experiment):
            lines.append(
                f"{model_name}: no search trial left its first plateau, so the search changed no setting. "
                f"Raise search.length ({search.length}) under a new model name."
            )
    return lines


def _get_trials_directory(experiment: Experiment, model_name: str) -> StoragePath:
    return experiment.layout.get_search_directory(model_name) / "trials"


def _build_search_record(settings: TrainedModelConfig) -> dict[str, Any]:
    """Return the settings record without `search.trials`, which a rerun may increase."""
    record = build_settings_record(settings, settings.seed)
    return record | {"search": (record["search"] or {}) | {"trials": None}}
