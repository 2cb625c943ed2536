"""`mcbert export`: writes each task's best model as a directory that Transformers loads."""

from typing import Any, NamedTuple

from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.errors import McbertError
from mcbert_ray.export.directory import MODEL_CARD_NAME, validate_export_directory, write_export
from mcbert_ray.export.model_card import build_model_card
from mcbert_ray.export.retrain import RetrainedTrial, retrain_best_trial
from mcbert_ray.export.selection import list_best_configurations, select_best_per_task
from mcbert_ray.export.serialization import build_model_files
from mcbert_ray.progress import Progress
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.sweep.trials import to_flat_dict


class ExportedModel(NamedTuple):
    directory: StoragePath
    score: float


def export_models(
    run: StoragePath,
    task_filter: str | None = None,
    model_filter: str | None = None,
    budget_filter: str | None = None,
    output_directory: StoragePath | None = None,
) -> dict[str, ExportedModel]:
    """Retrain and export the best trial of each task, and return the exports by task name.

    `task_filter` defaults to every task, and `model_filter` and `budget_filter` to the checkpoint with the
    best score on each task. `output_directory` is the model's directory if one task is exported, and
    otherwise the parent of one directory per task.
    """
    stored_run = StoredRun.from_directory(run)
    best_configurations = list_best_configurations(
        stored_run, task=task_filter, model=model_filter, budget=budget_filter
    )
    trials_by_task = select_best_per_task(best_configurations)
    parent_directory = output_directory or stored_run.layout.export_directory
    directories_by_task = {
        task_name: output_directory
        if output_directory and len(trials_by_task) == 1
        else parent_directory / task_name
        for task_name in trials_by_task
    }
    for directory in directories_by_task.values():
        validate_export_directory(directory)
    exported_models, constant_trial_descriptions = {}, []
    with Progress() as progress:
        for task_name, directory in directories_by_task.items():
            retrained_trial = retrain_best_trial(stored_run, trials_by_task[task_name], progress)
            if retrained_trial.is_constant:
                constant_trial_descriptions.append(str(retrained_trial))
                continue
            file_contents = build_model_files(retrained_trial)
            file_contents[MODEL_CARD_NAME] = build_model_card(stored_run, retrained_trial).encode()
            write_export(directory, file_contents, _build_export_record(retrained_trial))
            progress.log(f"{retrained_trial}\nModel: {directory}")
            exported_models[task_name] = ExportedModel(directory, retrained_trial.score)
    if constant_trial_descriptions:
        raise McbertError(
            "cannot export a model whose dev predictions are constant: "
            f"{', and '.join(constant_trial_descriptions)}. "
            "Change sweep.learning_rates, raise sweep.epochs, or select a different --model or --budget."
        )
    return exported_models


def _build_export_record(retrained_trial: RetrainedTrial) -> dict[str, Any]:
    return {
        **vars(retrained_trial.trial.cell),
        **to_flat_dict(retrained_trial.trial.settings),
        "epoch": retrained_trial.best_epoch,
        "score": retrained_trial.score,
        "scores": retrained_trial.scores,
        "majority_baseline": retrained_trial.majority_baseline,
        "health": retrained_trial.checkpoint_health,
    }
