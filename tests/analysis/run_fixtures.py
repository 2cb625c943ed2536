"""Run directories with simulated trials, written through the package's stores. All scores are synthetic."""

import zlib
from dataclasses import asdict, replace

import numpy as np

from mcbert_ray.config.load import load_experiment
from mcbert_ray.config.tasks import GLUE_TASK_NAMES
from mcbert_ray.storage.run_layout import CURVE_NAME, ENCODED_RECORD_NAME, TASK_RECORD_NAME, RunLayout
from mcbert_ray.sweep.queries import list_cells
from mcbert_ray.sweep.space import list_grid_configurations
from mcbert_ray.sweep.store import write_cell
from mcbert_ray.sweep.trials import Trial
from mcbert_ray.tasks.metrics import TaskEvaluator
from mcbert_ray.tasks.store import EncodedRecord, TaskRecord

PAPER_MODELS = {name: {"objective": name} for name in ("roberta", "electra", "mcbert")}
ELECTRA_AND_MCBERT = {name: PAPER_MODELS[name] for name in ("electra", "mcbert")}
PRETRAINED_MODEL = {"pretrained": "google-bert/bert-base-uncased"}
PAPER_BUDGETS = ["4%", "8%", "16%", "32%", "64%", "100%"]
KIND_AND_METRICS_BY_TASK = {
    "cola": ("classification", ("matthews",)),
    "mrpc": ("classification", ("accuracy", "f1")),
    "qqp": ("classification", ("accuracy", "f1")),
    "stsb": ("regression", ("pearson", "spearman")),
    "entities": ("tagging", ("entity_f1",)),
    "questions": ("qa", ("exact_match", "f1")),
}


def create_recorded_run(
    run_directory,
    models=PAPER_MODELS,
    tasks=GLUE_TASK_NAMES,
    budgets=("50%", "100%"),
    synthetic=False,
    pretrain=None,
    sources=("/nonexistent/wikipedia",),
    **sweep_overrides,
):
    """Return an experiment whose `run_directory` holds only experiment.json."""
    task_entries = [
        task if task in GLUE_TASK_NAMES else {"name": task, "train": "/nonexistent/train.csv"}
        for task in tasks
    ]
    sweep_settings = {"learning_rates": [1e-5, 2e-5, 3e-5], "batch_sizes": [16], "seeds": 4, "epochs": 2}
    experiment = load_experiment(
        {
            "name": run_directory.name,
            "storage": str(run_directory.parent),
            "corpus": {"sources": list(sources)},
            "pretrain": {"flops": 5e19, "checkpoints": list(budgets)} | (pretrain or {}),
            "models": models,
            "sweep": sweep_settings | {"tasks": task_entries, "search": "grid"} | sweep_overrides,
        }
    )
    record = {"experiment": experiment.model_dump(mode="json"), "versions": {"numpy": np.__version__}}
    experiment.layout.experiment_file.write_record(record | {"synthetic": synthetic})
    return experiment


def store_task(run, task, row_count=200, is_subset=False, overlap_count=0, truncated_count=0):
    """Write the records of a `task` with `row_count` random dev labels, and return its evaluator."""
    kind, metrics = KIND_AND_METRICS_BY_TASK.get(task, ("classification", ("accuracy",)))
    rng = np.random.default_rng(row_count)
    labels_by_kind = {"regression": rng.random(row_count), "classification": rng.integers(2, size=row_count)}
    evaluator = TaskEvaluator(kind, metrics, labels_by_kind.get(kind, np.ones(row_count, int)), ("no", "yes"))
    record = TaskRecord(
        name=task,
        kind=kind,
        metrics=list(metrics),
        fingerprint=f"{task}-{row_count}",
        train_rows=1000,
        dev_rows=row_count,
        subset=is_subset,
        overlap=overlap_count,
        max_length=None,
        offset=0,
        scale=1,
        origin="",
    )
    task_directory = RunLayout(run).get_task_directory(task)
    (task_directory / "answers.json").write_record(evaluator.to_record())
    if kind == "qa":  # every fourth question is unanswerable
        labels = [{"texts": ["word"] if index % 4 else []} for index in range(row_count)]
        examples = {"texts": [""] * row_count, "pairs": [""] * row_count, "labels": labels}
        (task_directory / "dev.json").write_record(examples)
    (task_directory / TASK_RECORD_NAME).write_record(asdict(record))
    encoded_record = EncodedRecord(512, 9000, truncated_count, 900, 0)
    (task_directory / "encoded/a-512" / ENCODED_RECORD_NAME).write_record(asdict(encoded_record))
    return evaluator


def simulate_predictions(evaluator, accuracies, rng):
    """Return predictions [*accuracies.shape, row_count, ...], with row difficulties shared by all models."""
    noise = rng.random((*accuracies.shape, evaluator.row_count), np.float32) - 0.5
    difficulties = np.linspace(0, 1, evaluator.row_count, dtype=np.float32) + 0.1 * noise
    is_correct = difficulties < accuracies[..., None].astype(np.float32)
    if evaluator.kind == "classification":
        return (is_correct == evaluator.labels.astype(bool)).astype(np.uint8)
    if evaluator.kind == "regression":
        incorrect_predictions = np.roll(evaluator.labels, 1) + noise / 9
        return np.where(is_correct, evaluator.labels, incorrect_predictions).astype(np.float16)
    f1_or_entity_counts = is_correct if evaluator.kind == "qa" else np.ones_like(is_correct)
    return np.stack([is_correct, f1_or_entity_counts], axis=-1).astype(np.uint8)


def get_cell_flops(cell):
    if cell.budget.startswith("step-"):
        return int(cell.budget.removeprefix("step-")) * 1e13 * len(cell.model)
    return 0 if cell.budget in ("untrained", "published") else float(cell.budget)


def simulate_accuracy(cell, hyperparameters):
    """Return an accuracy for `cell` that increases with FLOPs and peaks at a learning rate of 2.4e-5."""
    flops = get_cell_flops(cell)
    intercept = 0.74 + zlib.crc32(cell.task.encode()) % 12 / 100 + zlib.crc32(cell.model.encode()) % 7 / 200
    gain = 0.025 * np.log(flops / 1e19) if flops else {"untrained": -0.2, "published": 0.03}[cell.budget]
    return intercept + gain - 0.02 * np.log(hyperparameters.learning_rate / 2.4e-5) ** 2


def simulate_cell(experiment, cell, evaluator, get_accuracy=simulate_accuracy):
    """Return a (trial, predictions) pair for every configuration and seed of `cell`'s grid."""
    rng, sweep = np.random.default_rng(zlib.crc32(cell.path.encode())), experiment.sweep
    grid_hyperparameters = [
        replace(configuration, seed=seed)
        for configuration in list_grid_configurations(sweep)
        for seed in range(sweep.seeds)
    ]
    accuracies = np.array(
        [[get_accuracy(cell, hyperparameters)] * sweep.epochs for hyperparameters in grid_hyperparameters]
    )
    predictions = simulate_predictions(
        evaluator, accuracies + rng.normal(0, 0.004, (len(grid_hyperparameters), 1)), rng
    )
    flops = get_cell_flops(cell)
    trials = [
        Trial(cell, hyperparameters, flops, status="done", scores=tuple(scores), seconds=9, device="CPU")
        for hyperparameters, scores in zip(
            grid_hyperparameters, evaluator.compute_score(predictions).tolist(), strict=True
        )
    ]
    return list(zip(trials, predictions, strict=True))


def write_simulated_trials(
    experiment, get_accuracy=simulate_accuracy, transform_trial=lambda trial: trial, **task_options
):
    """Store every task and trial of `experiment`, and return its run directory.

    `transform_trial` returns the trial to store, or None to omit the trial.
    `task_options` are passed to `store_task`.
    """
    run = experiment.run
    evaluators = {task.name: store_task(run, task.name, **task_options) for task in experiment.sweep.tasks}
    for cell in list_cells(experiment):
        if trial_results := [
            (transformed_trial, predictions)
            for trial, predictions in simulate_cell(experiment, cell, evaluators[cell.task], get_accuracy)
            if (transformed_trial := transform_trial(trial))
        ]:
            write_cell(run, trial_results)
    return run


def write_curve(run, replica_name, health=(), point_count=50, **extra_fields):
    """Write a curve.json with a decreasing loss and the warning messages `health`."""
    flops = np.linspace(0, 5e19, point_count + 1)[1:]
    losses = 1.5 + len(replica_name) / 7 + 6 / np.sqrt(1 + flops / 5e17)
    points = [
        {"step": 100 * (index + 1), "flops": flops[index], "loss": losses[index]}
        for index in range(point_count)
    ]
    record = {
        "train": [point | {"seconds": point["step"], "tokens_per_second": 1000.0} for point in points],
        "validation": [point | {"mlm": point["loss"] / 2, "recall": 1 / point["loss"]} for point in points],
        "health": list(health),
        "device": "CPU",
        "device_seconds": 7200,
    }
    (RunLayout(run).get_pretraining_directory(replica_name) / CURVE_NAME).write_record(record | extra_fields)
