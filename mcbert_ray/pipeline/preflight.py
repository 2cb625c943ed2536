"""Validate an experiment against its inputs and its stored run, before Ray starts or a model trains."""

from collections.abc import Collection
from contextlib import nullcontext

from mcbert_ray.checkpoints.index import list_expected_checkpoints
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.corpus.preflight import (
    has_manifest,
    is_corpus_prepared,
    validate_corpus_size,
    validate_corpus_sources,
)
from mcbert_ray.errors import McbertError
from mcbert_ray.pipeline import stored_inputs
from mcbert_ray.pipeline.run_directory import claim_run_directory, validate_run_directory
from mcbert_ray.pipeline.synthetic_data import write_synthetic_data
from mcbert_ray.pretrain.search_results import list_unfinished_searches
from mcbert_ray.pretrain.store import is_pretraining_complete, validate_pretraining
from mcbert_ray.progress import Progress
from mcbert_ray.sweep.preflight import is_sweep_complete, validate_sweep
from mcbert_ray.tasks.store import validate_tasks


def is_synthetic(experiment: Experiment) -> bool:
    """Return whether any input of `experiment` is generated data (`synthetic://`)."""
    return f"{experiment.layout.synthetic_directory}/" in str(experiment.model_dump(mode="json"))


def validate_offline(experiment: Experiment, progress: Progress) -> None:
    """Validate `experiment` for `mcbert plan`, without network access."""
    validate_run_directory(experiment)
    with claim_run_directory(experiment) if is_synthetic(experiment) else nullcontext():
        _validate_stored_run(experiment, progress, offline=True)
    validate_corpus_size(experiment)


def get_pending_stages(experiment: Experiment, stages: Collection[str], progress: Progress) -> list[str]:
    """Return the `stages` that have pending work, in execution order.

    Also validate the stages' inputs, and copy the required pretrained models into the run.
    """
    _validate_stored_run(experiment, progress)
    pending_stages = []
    if "prepare" in stages and (experiment.trained_models or "search" not in stages):
        if experiment.corpus is None:
            raise McbertError("corpus: this key is missing; add corpus.sources")
        if not has_manifest(experiment.run):
            validate_corpus_sources(experiment)
            pending_stages.append("prepare")
        validate_corpus_size(experiment)
    else:
        stored_inputs.validate_unprepared_corpus(experiment)
    stored_inputs.copy_initial_models(experiment, existing_copies_only="search" not in stages)
    stored_inputs.validate_trained_checkpoints(experiment)
    if "sweep" not in stages:
        stored_inputs.validate_relabeled_trials(experiment)
    if "search" in stages and (model_names := list_unfinished_searches(experiment)):
        _validate_search_tasks(experiment, model_names)
        pending_stages.append("search")
    if "pretrain" in stages and not is_pretraining_complete(experiment):
        pending_stages.append("pretrain")
    if "sweep" in stages and (experiment.sweep or "pretrain" not in stages):
        _validate_sweep_inputs(experiment, progress, requires_checkpoints="pretrain" not in stages)
        if "pretrain" in pending_stages or not is_sweep_complete(experiment):
            pending_stages.append("sweep")
    return pending_stages


def _validate_stored_run(experiment: Experiment, progress: Progress, offline: bool = False) -> None:
    """Generate any synthetic data, then raise if the stored settings or inputs differ from `experiment`."""
    layout = experiment.layout
    if layout.experiment_file.exists():
        layout.experiment_file.read_record()  # raises for an unrecognized file or a newer format
    if is_synthetic(experiment):
        progress.log(
            "The corpus and the tasks are synthetic, generated from a small grammar: "
            "the scores do not predict results on real text."
        )
        if not layout.synthetic_record_file.exists():
            write_synthetic_data(layout.synthetic_directory)
            layout.synthetic_record_file.write_record({})
    is_corpus_prepared(experiment, offline)  # raises if the corpus's sources or settings have changed
    validate_pretraining(experiment)


def _validate_search_tasks(experiment: Experiment, model_names: list[str]) -> None:
    task_names = {search.task for name in model_names if (search := experiment.trained_models[name].search)}
    if sweep := experiment.sweep:
        sweep = sweep.model_copy(update={"tasks": [task for task in sweep.tasks if task.name in task_names]})
        validate_tasks(experiment.model_copy(update={"sweep": sweep}))


def _validate_sweep_inputs(experiment: Experiment, progress: Progress, requires_checkpoints: bool) -> None:
    if experiment.sweep is None:
        raise McbertError("sweep: this key is missing; add sweep.tasks with the tasks to fine-tune on")
    stored_inputs.copy_pretrained_models(experiment)
    if requires_checkpoints:
        checkpoints = list_expected_checkpoints(experiment)
        missing_checkpoint_count = sum(not checkpoint.is_complete() for checkpoint in checkpoints)
        if missing_checkpoint_count == len(checkpoints):
            raise McbertError(
                f"{experiment.run} has no checkpoint to sweep; use `mcbert pretrain` or `mcbert run`"
            )
        if missing_checkpoint_count:
            progress.warn(
                f"{missing_checkpoint_count} of {len(checkpoints)} checkpoints are not pre-trained yet, "
                "and are skipped"
            )
    validate_sweep(experiment)
