"""Selects the configurations to retrain for an export. Does not import torch."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from mcbert_ray.analysis.health import read_unhealthy_cells
from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.errors import McbertError, format_suggestion
from mcbert_ray.sweep.queries import get_best_configuration, read_experiment_trials
from mcbert_ray.sweep.trials import Trial, group_by_cell

type ConfigurationTrials = list[Trial]  # the trials of one configuration in one cell, by seed


def list_best_configurations(stored_run: StoredRun, **filters: str | None) -> list[ConfigurationTrials]:
    """Return the best configuration of each cell that matches `filters`, in the order of the run's tasks.

    The keys of `filters` are `model`, `budget` and `task`, and None matches any value. An unhealthy
    checkpoint is included only if no healthy checkpoint matches on that task.
    """
    trials_by_cell = group_by_cell(read_experiment_trials(stored_run.directory, stored_run.experiment))
    best_trials_by_cell = {
        cell: best_trials
        for cell in sorted(trials_by_cell, key=lambda cell: stored_run.task_names.index(cell.task))
        if (best_trials := get_best_configuration(trials_by_cell[cell]))
    }
    if not best_trials_by_cell:
        raise McbertError(f"{stored_run.directory} has no finished trial; run `mcbert sweep` first")
    cells = list(best_trials_by_cell)
    for key, value in filters.items():
        available_values = dict.fromkeys(getattr(cell, key) for cell in cells)
        if value is not None and value not in available_values:
            raise McbertError(
                f"--{key}: no finished trial has the {key} '{value}'; "
                f"{format_suggestion(value, available_values)}"
            )
        cells = [cell for cell in cells if value in (None, getattr(cell, key))]
    unhealthy_cells = read_unhealthy_cells(stored_run)
    healthy_tasks = {cell.task for cell in cells if cell not in unhealthy_cells}
    return [
        best_trials_by_cell[cell]
        for cell in cells
        if cell not in unhealthy_cells or cell.task not in healthy_tasks
    ]


def select_best_per_task(configurations: Iterable[ConfigurationTrials]) -> dict[str, ConfigurationTrials]:
    """Return the best of `configurations` for each task, on any checkpoint."""
    configurations_by_task = defaultdict(list)
    for trials in configurations:
        configurations_by_task[trials[0].cell.task].append(trials)
    return {
        task: max(task_configurations, key=lambda trials: _get_sort_key([trials]))
        for task, task_configurations in configurations_by_task.items()
    }


def select_best_checkpoint(configurations: Iterable[ConfigurationTrials]) -> dict[str, ConfigurationTrials]:
    """Return, by task, the `configurations` of the checkpoint with the highest mean score over tasks."""
    configurations_by_checkpoint = defaultdict(list)
    for trials in configurations:
        cell = trials[0].cell
        configurations_by_checkpoint[cell.model, cell.pretrain_seed, cell.budget].append(trials)
    return select_best_per_task(max(configurations_by_checkpoint.values(), key=_get_sort_key, default=[]))


def compute_mean_score(trials: ConfigurationTrials) -> float:
    return fmean(trial.score for trial in trials)


def _get_sort_key(configurations: Sequence[ConfigurationTrials]) -> tuple[int, int, float, int]:
    """Return the task count, trial count, mean score and negated diverged count of `configurations`.

    Counts precede the score, so that one high-scoring seed cannot outrank a finished search.
    """
    trial_count = sum(map(len, configurations))
    diverged_count = sum(trial.diverged for trials in configurations for trial in trials)
    return len(configurations), trial_count, fmean(map(compute_mean_score, configurations)), -diverged_count
