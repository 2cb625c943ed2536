"""Validate that the run's directory, where the stages overwrite and delete files, has no user files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.pretrain import PretrainedModelConfig
from mcbert_ray.corpus.tokenizer import is_hub_id
from mcbert_ray.errors import McbertError
from mcbert_ray.storage.path import StorageError, StoragePath
from mcbert_ray.storage.run_layout import RunLayout


def validate_run_directory(experiment: Experiment) -> None:
    """Raise unless `experiment.run` is a run directory or is empty, and contains no experiment input."""
    _validate_inputs_outside_run(experiment)
    if not experiment.layout.is_run_directory():
        _validate_directory_empty(experiment.run)


@contextmanager
def claim_run_directory(experiment: Experiment) -> Iterator[None]:
    """Validate `experiment.run`, and write a marker file that identifies a new directory as a run.

    On exit, the marker is kept only if the `with` block has written files but no experiment.json.
    """
    validate_run_directory(experiment)
    layout = experiment.layout
    if not layout.is_run_directory():
        layout.start_marker_file.write_record({"mcbert_ray": True})
    try:
        yield
    finally:
        with suppress(StorageError):  # must not mask an exception from the `with` block
            _remove_unneeded_marker(layout)


def _validate_directory_empty(run: StoragePath) -> None:
    run.validate_writable()
    files = run.list_files() or run.list_files(recursive=True)
    if (
        not files or RunLayout(run).is_run_directory()
    ):  # another driver may have started the run in the meantime
        return
    raise McbertError(
        f"{run} is neither empty nor a run: {files[0]} was not written by mcbert-ray. "
        "Change the `name` or `storage` setting."
    )


def _remove_unneeded_marker(layout: RunLayout) -> None:
    marker_file = layout.start_marker_file
    if marker_file.exists() and (
        layout.experiment_file.exists() or layout.root.list_files(recursive=True) == [marker_file]
    ):
        marker_file.delete_file()


def _validate_inputs_outside_run(experiment: Experiment) -> None:
    run_paths = {str(experiment.run), _resolve_links(str(experiment.run))}
    synthetic_name = experiment.layout.synthetic_directory.name
    for key, path in _iter_input_paths(experiment):
        path_variants = (f"{path}/", f"{_resolve_links(path)}/")
        is_inside = any(
            variant.startswith(f"{run_path}/") for variant in path_variants for run_path in run_paths
        )
        is_generated = any(path.startswith(f"{run_path}/{synthetic_name}/") for run_path in run_paths)
        if is_inside and not is_generated:
            raise McbertError(
                f"{key}: {path} is inside the run's directory {experiment.run}, whose files mcbert-ray "
                "overwrites and deletes. Move the input out of that directory, "
                "or change the `name` or `storage` setting."
            )


def _resolve_links(path: str) -> str:
    storage_path = StoragePath.parse(path)
    return os.path.realpath(storage_path.path) if storage_path.is_local else str(storage_path)


def _iter_input_paths(experiment: Experiment) -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the value of every setting of `experiment` that is a path or a URI."""
    path_settings: list[tuple[str, str | None]] = []
    for model_name, model_config in experiment.models.items():
        keys = (
            ("pretrained",) if isinstance(model_config, PretrainedModelConfig) else ("init_from", "objective")
        )
        path_settings += [(f"models.{model_name}.{key}", getattr(model_config, key)) for key in keys]
    if corpus := experiment.corpus:
        path_settings += [("corpus.sources", source.path) for source in corpus.sources]
        path_settings.append(("corpus.tokenizer", corpus.tokenizer))
    if sweep := experiment.sweep:
        path_settings.append(("sweep.data", sweep.data))
        for task in sweep.tasks:
            path_settings += [
                (f"sweep.tasks.{task.name}.{key}", getattr(task, key)) for key in ("train", "dev")
            ]
    return ((key, path) for key, path in path_settings if path and not is_hub_id(path))
