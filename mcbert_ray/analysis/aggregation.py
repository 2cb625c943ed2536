"""Aggregation of a run's trials into one result per model, budget and task."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from mcbert_ray.analysis.baselines import read_majority_predictions
from mcbert_ray.analysis.estimates import ScoreEstimate, average_replicas, average_tasks
from mcbert_ray.analysis.health import read_unhealthy_cells
from mcbert_ray.analysis.selection import (
    CellScore,
    DevSet,
    DivergenceRateEstimator,
    PredictionReader,
    score_cell,
)
from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.config.sweep import SweepProtocol
from mcbert_ray.config.tasks import GLUE_TASK_NAMES
from mcbert_ray.pretrain.health import Health
from mcbert_ray.sweep.queries import list_cells, read_experiment_trials
from mcbert_ray.sweep.store import read_predictions
from mcbert_ray.sweep.strategies import get_next_round
from mcbert_ray.sweep.trials import SweepCell, Trial, group_by_cell
from mcbert_ray.tasks.store import read_evaluator

GLUE_MEAN = "GLUE mean"
SEMANTIC_MEAN = "semantic mean"
SYNTACTIC_MEAN = "syntactic mean"
OVERALL_MEAN = "overall mean"
THREAD_COUNT = 4  # each thread holds one cell's predictions in memory


class ResultKey(NamedTuple):
    model: str
    budget: str
    task: str  # a task name, or the name of a mean such as `GLUE_MEAN`


@dataclass(frozen=True)
class ModelResult:
    """The result of a model at a budget, on a task or on a mean of tasks."""

    flops: float
    replica_estimates: Mapping[int, ScoreEstimate]  # by pre-training seed; empty while no trial is done
    is_complete: bool  # no replica's search has a pending trial
    trials: Sequence[Trial] = ()
    cell_scores: Sequence[CellScore] = ()  # one per replica
    health: Health = Health.OK
    majority_baseline: float = math.nan

    @property
    def estimate(self) -> ScoreEstimate:
        return average_replicas(self.replica_estimates.values())


ResultsByKey = dict[ResultKey, ModelResult]


def analyze_run(run: StoredRun) -> ResultsByKey:
    """Return the result of each model, budget and task of `run` that has a stored trial."""
    if not (trials := read_experiment_trials(run.directory, run.experiment)):
        return {}
    dev_sets = {task: _read_dev_set(run, task) for task in {trial.cell.task for trial in trials}}
    prediction_reader = partial(read_predictions, run.directory)
    return aggregate_trials(
        trials,
        list_cells(run.experiment),
        run.sweep_config,
        dev_sets,
        prediction_reader,
        read_unhealthy_cells(run),
    )


def _read_dev_set(run: StoredRun, task: str) -> DevSet:
    evaluator = read_evaluator(run.directory, task)
    return DevSet.from_evaluator(task, evaluator, read_majority_predictions(run.directory, task, evaluator))


def aggregate_trials(
    trials: Sequence[Trial],
    expected_cells: Iterable[SweepCell],
    protocol: SweepProtocol,
    dev_sets: Mapping[str, DevSet],
    prediction_reader: PredictionReader,
    unhealthy_cells: Mapping[SweepCell, Health] | None = None,
) -> ResultsByKey:
    """Return a result per model, budget and task of `trials`, in the order of `expected_cells`.

    `expected_cells` are all cells of the experiment, `dev_sets` is keyed by task, and `protocol` determines
    whether a cell's search is complete.
    """
    trials_by_cell, divergence_estimator = group_by_cell(trials), DivergenceRateEstimator(trials)
    scores_by_cell = _score_cells(trials_by_cell, dev_sets, prediction_reader)
    cells_by_key = defaultdict(list)
    for cell in expected_cells:
        cells_by_key[ResultKey(cell.model, cell.budget, cell.task)].append(cell)

    def build_result(cells: list[SweepCell]) -> ModelResult:
        result_trials = [trial for cell in cells for trial in trials_by_cell.get(cell, ())]
        cell_scores = {cell.pretrain_seed: scores_by_cell[cell] for cell in cells if cell in scores_by_cell}
        health = _combine_health(
            [Health.CONSTANT if cell_score.is_constant else Health.OK for cell_score in cell_scores.values()]
            + [unhealthy_cells[cell] for cell in cells if unhealthy_cells and cell in unhealthy_cells]
        )
        return ModelResult(
            flops=result_trials[0].flops,
            replica_estimates={
                seed: cell_score.to_score_estimate(divergence_estimator)
                for seed, cell_score in cell_scores.items()
            },
            is_complete=not any(get_next_round(protocol, trials_by_cell.get(cell, ()))[1] for cell in cells),
            trials=result_trials,
            cell_scores=list(cell_scores.values()),
            health=health,
            majority_baseline=dev_sets[cells[0].task].majority_baseline,
        )

    return {
        key: build_result(cells)
        for key, cells in cells_by_key.items()
        if any(cell in trials_by_cell for cell in cells)
    }


def _score_cells(
    trials_by_cell: Mapping[SweepCell, Sequence[Trial]],
    dev_sets: Mapping[str, DevSet],
    prediction_reader: PredictionReader,
) -> dict[SweepCell, CellScore]:
    """Return the score of each cell in `trials_by_cell` that has a trial with status `done`."""
    cells = [
        cell for cell, trials in trials_by_cell.items() if any(trial.status == "done" for trial in trials)
    ]
    # One BLAS thread per pool thread, to avoid oversubscribing the cores.
    with threadpool_limits(1), ThreadPoolExecutor(THREAD_COUNT) as pool:
        cell_scores = pool.map(
            lambda cell: score_cell(trials_by_cell[cell], dev_sets[cell.task], prediction_reader), cells
        )
        return dict(zip(cells, cell_scores, strict=True))


def _combine_health(health_states: Sequence[Health]) -> Health:
    """Return the most severe of `health_states`, or `OK` for a mix of only `CONSTANT` and `OK`."""
    worst_health = max(health_states, key=lambda health: health.severity, default=Health.OK)
    # A constant predictor among healthy results is only a low score.
    return Health.OK if worst_health is Health.CONSTANT and Health.OK in health_states else worst_health


def get_task_groups(tasks: Sequence[str]) -> dict[str, list[str]]:
    """Return the member tasks of each mean over `tasks`, largest group first.

    The GLUE, semantic and syntactic means require all eight GLUE tasks.
    """
    groups = {OVERALL_MEAN: list(tasks)} if len(tasks) > 1 and set(tasks) != set(GLUE_TASK_NAMES) else {}
    if set(tasks) >= set(GLUE_TASK_NAMES):
        semantic_tasks = [task for task in GLUE_TASK_NAMES if task != "cola"]
        groups |= {GLUE_MEAN: GLUE_TASK_NAMES, SEMANTIC_MEAN: semantic_tasks, SYNTACTIC_MEAN: ["cola"]}
    return {mean_name: member_tasks for mean_name, member_tasks in groups.items() if mean_name not in tasks}


def compute_task_means(results: ResultsByKey, tasks: Sequence[str]) -> ResultsByKey:
    """Return the mean of `results` over each group of `tasks`.

    A mean includes only the replicas that have a score on every task of its group.
    """
    means = {}
    for model, budget in dict.fromkeys((key.model, key.budget) for key in results):
        for mean_name, member_tasks in get_task_groups(tasks).items():
            keys = [ResultKey(model, budget, task) for task in member_tasks]
            if all(key in results for key in keys) and (
                mean := _average_results([results[key] for key in keys])
            ):
                means[ResultKey(model, budget, mean_name)] = mean
    return means


def _average_results(task_results: Sequence[ModelResult]) -> ModelResult | None:
    replica_estimates = {
        seed: average_tasks(result.replica_estimates[seed] for result in task_results)
        for seed in task_results[0].replica_estimates
        if all(seed in result.replica_estimates for result in task_results)
    }
    if not replica_estimates:
        return None
    return ModelResult(
        task_results[0].flops,
        replica_estimates,
        all(result.is_complete for result in task_results),
        health=_combine_health([result.health for result in task_results]),
        majority_baseline=fmean(result.majority_baseline for result in task_results),
    )
