"""Measure the false-positive rate of the report's comparisons between identical methods.

    python -m experiments.benchmarks.identical_models simulate
    python -m experiments.benchmarks.identical_models replicates STORAGE [OVERRIDE...]

Both commands build pools of replicates of one method. An experiment assigns random replicates of a pool to
several models, and is a false positive if any row of its comparisons.csv is distinguishable.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from experiments.benchmarks.intervals import (
    CELL_BUDGET,
    EPOCH_COUNT,
    TASK_STATISTICS,
    SimulatedTask,
    create_dev_set,
)
from experiments.benchmarks.simulated_glue import run_search
from mcbert_ray.analysis.aggregation import ResultsByKey, aggregate_trials, analyze_run, compute_task_means
from mcbert_ray.analysis.comparisons import PUBLISHED_PRETRAIN_SD, compare_results
from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.checkpoints.index import Checkpoint, list_expected_checkpoints
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.load import load_experiment
from mcbert_ray.config.sweep import SweepProtocol
from mcbert_ray.corpus.build import CorpusBuilder
from mcbert_ray.finetune.trainer import FineTuner
from mcbert_ray.pipeline import run as pipeline
from mcbert_ray.pipeline.preflight import get_pending_stages
from mcbert_ray.pretrain.health import Health
from mcbert_ray.pretrain.ray_train.worker import write_untrained_checkpoints
from mcbert_ray.pretrain.store import prepare_unfinished_plans
from mcbert_ray.progress import Progress
from mcbert_ray.sweep.preflight import TrialInputValidator, list_checkpoint_cells
from mcbert_ray.sweep.store import read_trials, write_cell
from mcbert_ray.sweep.trials import SweepCell, Trial
from mcbert_ray.tasks.store import ensure_task_tokenized
from tests.support import train_without_ray

MODEL_COUNTS, SEED_COUNTS = (2, 4), (1, 2, 3, 5)
REPLICATE_OVERRIDES = (
    "models={roberta: {objective: roberta}}",
    "pretrain.flops=1e11",
    "pretrain.seeds=40",
)

app = typer.Typer(add_completion=False)


def measure_false_positive_rate(
    pools: Sequence[ResultsByKey], model_count: int, seed_count: int, experiment_count: int
) -> float:
    """Return the fraction of `experiment_count` experiments with a significant comparison.

    Each of `pools` holds replicates of one model. `health` is set to `OK`, so no replicate is excluded.
    """
    generator, false_positive_count = np.random.default_rng(0), 0
    for experiment_index in range(experiment_count):
        pool = pools[experiment_index % len(pools)]
        seeds_by_model = generator.choice(
            list(next(iter(pool.values())).replica_estimates), (model_count, seed_count), False
        )
        results = {
            key._replace(model=f"model{model_index}"): replace(
                model_result,
                replica_estimates={seed: model_result.replica_estimates[seed] for seed in model_seeds},
                health=Health.OK,
            )
            for model_index, model_seeds in enumerate(seeds_by_model.tolist())
            for key, model_result in pool.items()
        }
        false_positive_count += any(comparison.distinguishable for comparison in compare_results(results))
    return false_positive_count / experiment_count


def simulate_pool(
    replicate_count: int, protocol: SweepProtocol, generator: np.random.Generator
) -> ResultsByKey:
    """Return the results of a simulated GLUE sweep on each of `replicate_count` replicates.

    Each replicate's pre-training adds one random offset to the scores of all tasks.
    """
    pretrain_offsets = generator.normal(0, PUBLISHED_PRETRAIN_SD, replicate_count)
    tasks = {name: SimulatedTask(name, protocol, 1, generator, pretrain_offsets) for name in TASK_STATISTICS}
    cells = [
        SweepCell("first", seed, CELL_BUDGET, name)
        for seed in range(replicate_count)
        for name in TASK_STATISTICS
    ]
    trials = [
        trial for cell in cells for trial in run_search(protocol, partial(tasks[cell.task].run_trial, cell))
    ]
    dev_sets = {name: create_dev_set(name) for name in TASK_STATISTICS}
    results = aggregate_trials(
        trials,
        cells,
        protocol,
        dev_sets,
        lambda trials: [tasks[trial.cell.task].get_predictions(trial) for trial in trials],
    )
    return compute_task_means(results, list(TASK_STATISTICS)) | results


def run_without_ray(experiment: Experiment) -> None:
    """Run the missing pre-training and trials of `experiment` in this process, on one thread."""
    torch.set_num_threads(1)
    if "prepare" in get_pending_stages(experiment, ("prepare", "search", "pretrain"), Progress()):
        CorpusBuilder(experiment.corpus, experiment.run, Progress()).build_corpus()
    pipeline.write_experiment_record(experiment)
    for plan in prepare_unfinished_plans(experiment):
        (train_without_ray if plan.last_step else write_untrained_checkpoints)(plan)
    fine_tuner, swept_cells = FineTuner("cpu"), {trial.cell for trial in read_trials(experiment.run)}
    for checkpoint in list_expected_checkpoints(experiment):
        for cell in set(list_checkpoint_cells(experiment.sweep, checkpoint)) - swept_cells:
            run_cell_search(experiment, fine_tuner, checkpoint, cell)


def run_cell_search(
    experiment: Experiment, fine_tuner: FineTuner, checkpoint: Checkpoint, cell: SweepCell
) -> None:
    """Run the search of `cell` on `checkpoint` with `fine_tuner`, and store the trials."""
    encoded_directory, predictions = ensure_task_tokenized(experiment, cell.task, checkpoint), []
    inputs_fingerprint, flops = (
        TrialInputValidator(experiment).validate_cell(checkpoint, cell, []),
        checkpoint.read_record()["flops"],
    )

    def run_trial(hyperparameters) -> Trial:
        finetune_result = fine_tuner.run_to_completion(
            checkpoint.directory, encoded_directory, hyperparameters
        )
        predictions.append(finetune_result.predictions)
        result_fields = {
            "scores": tuple(finetune_result.scores),
            "diverged": finetune_result.diverged,
            "seconds": finetune_result.elapsed_seconds,
        }
        return Trial(
            cell,
            hyperparameters,
            flops,
            inputs=inputs_fingerprint,
            status="done",
            device="CPU",
            **result_fields,
        )

    write_cell(experiment.run, zip(run_search(experiment.sweep, run_trial), predictions, strict=True))


def print_false_positive_rates(pools: Sequence[ResultsByKey], experiment_count: int) -> None:
    print(f"models  pretrain.seeds  false positives in {experiment_count} experiments")
    for model_count, seed_count in product(MODEL_COUNTS, SEED_COUNTS):
        false_positive_rate = measure_false_positive_rate(pools, model_count, seed_count, experiment_count)
        print(f"{model_count:6}  {seed_count:14}  {false_positive_rate:.1%}", flush=True)


@app.command("simulate")
def measure_simulated_pools(
    experiment_count: Annotated[int, typer.Option("--experiments")] = 500,
    pool_count: Annotated[int, typer.Option("--pools")] = 5,
    replicate_count: Annotated[int, typer.Option("--replicates")] = 40,
) -> None:
    """Simulate the race search on eight tasks with a pre-training SD of 0.57. Each pool has new dev rows."""
    protocol, generator = SweepProtocol(epochs=EPOCH_COUNT), np.random.default_rng(0)
    print_false_positive_rates(
        [simulate_pool(replicate_count, protocol, generator) for _ in range(pool_count)], experiment_count
    )


@app.command("replicates")
def measure_replicates(
    storage_directory: Path,
    overrides: Annotated[list[str] | None, typer.Argument()] = None,
    experiment_count: Annotated[int, typer.Option("--experiments")] = 1000,
) -> None:
    """Train replicates of the demo's RoBERTa at 1e11 FLOPs. Each task is also tested separately."""
    experiment = load_experiment(
        "demo", [f"storage={storage_directory}", *REPLICATE_OVERRIDES, *(overrides or ())]
    )
    run_without_ray(experiment)
    stored_run = StoredRun.from_directory(experiment.run)
    results = analyze_run(stored_run)
    for key, model_result in results.items():
        scores = np.array([estimate.score.value for estimate in model_result.replica_estimates.values()])
        print(f"{key.task}: scores {scores.min():.1f} to {scores.max():.1f}, SD {scores.std(ddof=1):.2f}")
        print_false_positive_rates([{key: model_result}], experiment_count)
    print("all tasks and their mean")
    print_false_positive_rates(
        [compute_task_means(results, stored_run.task_names) | results], experiment_count
    )


if __name__ == "__main__":
    app()
