"""Verify that an experiment's inputs match the inputs of the run's stored checkpoints and trials."""

from mcbert_ray.checkpoints.index import PUBLISHED_BUDGET, list_expected_checkpoints
from mcbert_ray.checkpoints.integrity import validate_checkpoint_files, validate_model_source
from mcbert_ray.checkpoints.pretrained import cache_pretrained_model
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.pretrain import PretrainedModelConfig
from mcbert_ray.config.stored import read_stored_experiment
from mcbert_ray.corpus.preflight import has_manifest
from mcbert_ray.errors import McbertError
from mcbert_ray.pretrain.store import depends_on_corpus
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import CHECKPOINT_RECORD_NAME
from mcbert_ray.sweep.preflight import validate_sweep
from mcbert_ray.sweep.store import read_trials


def validate_unprepared_corpus(experiment: Experiment) -> None:
    """Raise if the corpus section has changed and the corpus is missing, so its rows cannot be compared."""
    if has_manifest(experiment.run) or not depends_on_corpus(experiment):
        return
    stored_experiment = read_stored_experiment(experiment.run)
    corpus_settings = experiment.model_dump(include={"corpus"})
    if not stored_experiment or stored_experiment.model_dump(include={"corpus"}) != corpus_settings:
        raise McbertError(
            f"corpus: this section has changed, and {experiment.layout.corpus_directory} is missing. "
            "Revert the change, or use `mcbert prepare` to verify that the new settings reproduce the "
            "models' training corpus."
        )


def validate_trained_checkpoints(experiment: Experiment) -> None:
    """Raise if a file of a completed pre-training checkpoint is corrupted."""
    for checkpoint in list_expected_checkpoints(experiment):
        if checkpoint.model_name in experiment.trained_models and checkpoint.is_complete():
            validate_checkpoint_files(checkpoint.directory, experiment.run, allow_missing=True)


def validate_relabeled_trials(experiment: Experiment) -> None:
    """Validate the stored trials if the tasks or pretrained models differ from the recorded experiment.

    Commands that do not sweep need this validation, because the report labels every trial with the settings
    in experiment.json, which each command overwrites.
    """
    stored_experiment, sweep = read_stored_experiment(experiment.run), experiment.sweep
    trial_sources = _get_trial_sources(experiment)
    if not sweep or (stored_experiment and _get_trial_sources(stored_experiment) == trial_sources):
        return
    cells = {trial.cell for trial in read_trials(experiment.run)}
    model_names, task_names = {cell.model for cell in cells}, {cell.task for cell in cells}
    model_configs = {
        name: model_config for name, model_config in experiment.models.items() if name in model_names
    }
    sweep = sweep.model_copy(update={"tasks": [task for task in sweep.tasks if task.name in task_names]})
    experiment_with_trials = experiment.model_copy(update={"models": model_configs, "sweep": sweep})
    copy_pretrained_models(experiment_with_trials)
    validate_sweep(experiment_with_trials)


def copy_initial_models(experiment: Experiment, existing_copies_only: bool) -> None:
    """Copy and verify each `init_from` model. With `existing_copies_only`, create no new copy."""
    for model_name, model_config in experiment.trained_models.items():
        model_directory = experiment.layout.get_initial_model_directory(model_name)
        if model_config.init_from and (
            not existing_copies_only or (model_directory / CHECKPOINT_RECORD_NAME).exists()
        ):
            _copy_model(experiment, model_name, "init_from", model_directory)


def copy_pretrained_models(experiment: Experiment) -> None:
    """Copy each `pretrained` model into the run as a checkpoint, and verify the copy."""
    for model_name, model_config in experiment.models.items():
        if isinstance(model_config, PretrainedModelConfig):
            model_directory = experiment.layout.get_checkpoint_directory(model_name, PUBLISHED_BUDGET)
            _copy_model(experiment, model_name, "pretrained", model_directory)


def _copy_model(
    experiment: Experiment, model_name: str, source_key: str, model_directory: StoragePath
) -> None:
    """Copy `models.<model_name>.<source_key>` to `model_directory` if needed, and verify the copy."""
    model_config, record_file = experiment.models[model_name], model_directory / CHECKPOINT_RECORD_NAME
    source, is_new_copy = getattr(model_config, source_key), not record_file.exists()
    cache_pretrained_model(source, model_directory, f"models.{model_name}", source_key)
    if not is_new_copy:
        validate_checkpoint_files(model_directory, experiment.run, allow_missing=True)
        return
    try:
        validate_model_source(model_directory, experiment.run, f"models.{model_name}.{source_key}: {source}")
        if (
            isinstance(model_config, PretrainedModelConfig)
            and (experiment.layout.trials_directory / model_name).exists()
        ):
            validate_sweep(experiment.model_copy(update={"models": {model_name: model_config}}))
    except McbertError:
        # The rejected copy is deleted so that the run does not treat it as the stored model.
        for file_name in (record_file.name, *record_file.read_record()["files"]):
            (model_directory / file_name).delete_file()
        raise


def _get_trial_sources(experiment: Experiment) -> list[object]:
    sweep = experiment.sweep
    model_sources = {
        name: model_config.pretrained
        for name, model_config in experiment.models.items()
        if isinstance(model_config, PretrainedModelConfig)
    }
    return [sweep and [task.model_dump() for task in sweep.tasks], sweep and sweep.data, model_sources]
