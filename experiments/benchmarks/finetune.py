"""Compare `mcbert sweep` with Transformers' Trainer, on the same examples and hyperparameters.

python experiments/benchmarks/finetune.py GLUE_DIRECTORY [--task mrpc --epochs 3 --rows N]

Each implementation runs four seeds on the CPU. The script prints the scores and durations, including
start-up time.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Annotated

import numpy as np
import typer

from mcbert_ray.config.load import load_experiment
from mcbert_ray.finetune.hyperparameters import Hyperparameters
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.sweep.queries import read_experiment_trials
from mcbert_ray.tasks.examples import Examples, Task
from mcbert_ray.tasks.readers.glue import GLUE_TASK_SPECS, read_glue_task

LEARNING_RATE, BATCH_SIZE = 5e-5, 32
PROBE_STEP_COUNT = 4
SPAWN_CONTEXT = multiprocessing.get_context("spawn")

app = typer.Typer(add_completion=False)


def run_trainer(
    model_source: str, task: Task, device: str, thread_count: int, hyperparameters: Hyperparameters
) -> tuple[float, float]:
    """Fine-tune `model_source` on `task`; return the best epoch's score and the elapsed seconds."""
    import torch
    import transformers

    torch.set_num_threads(thread_count)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(hyperparameters.seed)
    tokenizer, class_count = (
        transformers.AutoTokenizer.from_pretrained(model_source),
        len(task.evaluator.classes),
    )

    def tokenize_examples(examples: Examples) -> list[dict]:
        encoding = tokenizer(examples.texts, examples.pairs, truncation=True)
        encoding["label"] = (
            examples.labels if class_count else [label / task.label_scale for label in examples.labels]
        )
        return [dict(zip(encoding, row, strict=True)) for row in zip(*encoding.values(), strict=True)]

    def compute_metrics(evaluation: transformers.EvalPrediction) -> dict[str, float]:
        predictions = evaluation.predictions.argmax(-1) if class_count else evaluation.predictions[:, 0]
        return {"score": float(task.evaluator.compute_score(predictions))}

    with tempfile.TemporaryDirectory() as output_directory:
        training_arguments = transformers.TrainingArguments(
            output_directory,
            learning_rate=hyperparameters.learning_rate,
            per_device_train_batch_size=hyperparameters.batch_size,
            per_device_eval_batch_size=hyperparameters.batch_size,
            num_train_epochs=hyperparameters.epochs,
            warmup_steps=hyperparameters.warmup.value / 100,
            weight_decay=hyperparameters.weight_decay,
            adam_beta2=0.98,
            adam_epsilon=1e-6,
            max_grad_norm=0,
            optim="adamw_torch_fused",
            bf16=hyperparameters.precision == "bf16",
            use_cpu=device == "cpu",
            seed=hyperparameters.seed,
            eval_strategy="epoch",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        trainer = transformers.Trainer(
            transformers.AutoModelForSequenceClassification.from_pretrained(
                model_source, num_labels=class_count or 1
            ),
            training_arguments,
            train_dataset=tokenize_examples(task.train),
            eval_dataset=tokenize_examples(task.dev),
            processing_class=tokenizer,
            compute_metrics=compute_metrics,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        start_time = time.perf_counter()
        trainer.train()
        elapsed_seconds = time.perf_counter() - start_time
    return max(
        log_entry["eval_score"] for log_entry in trainer.state.log_history if "eval_score" in log_entry
    ), elapsed_seconds


def time_warm_trainer(
    model_source: str, task: Task, device: str, thread_count: int, hyperparameters: Hyperparameters, barrier
) -> float:
    """Return the seconds of a trial that starts after a warmup trial, once all processes reach `barrier`."""
    run_trainer(
        model_source,
        truncate_task(task, hyperparameters.batch_size, 2),
        device,
        thread_count,
        replace(hyperparameters, epochs=1),
    )
    barrier.wait()
    return run_trainer(model_source, task, device, thread_count, hyperparameters)[1]


def measure_throughput(
    pool: ProcessPoolExecutor, process_count: int, example_count: int, time_trainer: partial
) -> float:
    """Return the total examples per second of `process_count` concurrent calls of `time_trainer`."""
    with SPAWN_CONTEXT.Manager() as manager:
        elapsed_seconds = max(pool.map(time_trainer, [manager.Barrier(process_count)] * process_count))
    return process_count * example_count / elapsed_seconds


def truncate_task(task: Task, train_row_count: int, dev_row_count: int) -> Task:
    """Return `task` with only its first `train_row_count` training rows and `dev_row_count` dev rows."""
    evaluator = replace(task.evaluator, labels=task.evaluator.labels[:dev_row_count], groups={})
    train_row_count = min(train_row_count, len(task.train))
    return replace(
        task,
        train=task.train.select_rows(range(train_row_count)),
        dev=task.dev.select_rows(range(dev_row_count)),
        evaluator=evaluator,
    )


def write_truncated_task(
    glue_directory: Path, task_name: str, output_directory: Path, train_row_count: int
) -> Path:
    """Copy a GLUE task's dev set and first `train_row_count` training rows; return `output_directory`."""
    spec = GLUE_TASK_SPECS[task_name]
    (output_directory / spec.directory_name).mkdir(parents=True)
    row_counts = {"train": train_row_count, **dict.fromkeys(spec.get_split_names("dev"))}
    for split, row_count in row_counts.items():
        relative_path = f"{spec.directory_name}/{split}.tsv"
        lines = (glue_directory / relative_path).read_bytes().split(b"\n")
        (output_directory / relative_path).write_bytes(
            b"\n".join(lines[: row_count and row_count + (task_name != "cola")])
        )
    return output_directory


def write_experiment(storage_directory: Path, model_source: str, device: str, **sweep_config: object) -> Path:
    config = {
        "storage": str(storage_directory),
        "device": device,
        "models": {"model": {"pretrained": model_source}},
    }
    (experiment_file := storage_directory / "benchmark.yaml").write_text(
        json.dumps(config | {"sweep": sweep_config})
    )
    return experiment_file


def find_fastest_trainer_setup(model_source: str, task: Task, core_count: int) -> tuple[str, int]:
    """Return the precision and process count at which Trainer's throughput on `task` is highest."""
    truncated_task, throughputs = truncate_task(task, PROBE_STEP_COUNT * BATCH_SIZE, 2), {}
    with ProcessPoolExecutor(core_count, SPAWN_CONTEXT) as pool:
        for precision in ("bf16", "fp32"):
            for process_count in sorted({core_count, 1}, reverse=True):
                hyperparameters = Hyperparameters(LEARNING_RATE, BATCH_SIZE, 0, 1, precision=precision)
                time_trainer = partial(
                    time_warm_trainer,
                    model_source,
                    truncated_task,
                    "cpu",
                    core_count // process_count,
                    hyperparameters,
                )
                throughputs[precision, process_count] = throughput = measure_throughput(
                    pool, process_count, len(truncated_task.train), time_trainer
                )
                print(
                    f"Trainer, {precision}, {process_count} processes: {throughput:.0f} examples/s",
                    flush=True,
                )
    return max(throughputs, key=throughputs.get)


def print_scores(label: str, elapsed_seconds: float, scores: list[float]) -> None:
    formatted_scores = " ".join(f"{score:.1f}" for score in scores)
    print(
        f"{label}: {elapsed_seconds:.0f} s; scores {formatted_scores}; "
        f"mean {fmean(scores):.2f}, SD {stdev(scores):.2f}",
        flush=True,
    )


@app.command()
def compare_sweep(
    glue_directory: Path,
    task_name: Annotated[str, typer.Option("--task")] = "mrpc",
    epoch_count: Annotated[int, typer.Option("--epochs")] = 3,
    seed_count: Annotated[int, typer.Option("--seeds")] = 4,
    train_row_count: Annotated[int | None, typer.Option("--rows")] = None,
    peer_setup: Annotated[
        tuple[str, int] | None, typer.Option("--peer", help="Trainer's precision and process count.")
    ] = None,
    model_source: Annotated[str, typer.Option("--model")] = "sentence-transformers/all-MiniLM-L6-v2",
) -> None:
    core_count = min(seed_count, len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as temporary_directory:
        glue_directory = (
            write_truncated_task(
                glue_directory, task_name, Path(temporary_directory, "glue"), train_row_count
            )
            if train_row_count
            else glue_directory
        )
        protocol = {
            "learning_rates": LEARNING_RATE,
            "batch_sizes": BATCH_SIZE,
            "seeds": seed_count,
            "epochs": epoch_count,
        }
        experiment_file = write_experiment(
            Path(temporary_directory),
            model_source,
            "cpu",
            data=str(glue_directory),
            tasks=[task_name],
            **protocol,
        )
        start_time = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "mcbert_ray", "sweep", experiment_file], check=True, stdout=subprocess.PIPE
        )
        sweep_seconds = time.perf_counter() - start_time
        experiment = load_experiment(experiment_file)
        trials = sorted(
            read_experiment_trials(experiment.run, experiment), key=lambda trial: trial.settings.seed
        )
        print_scores("mcbert sweep", sweep_seconds, sweep_scores := [trial.score for trial in trials])
        print(f"  trial durations: {' '.join(f'{trial.seconds:.0f}' for trial in trials)} s")
        task = read_glue_task(StoragePath.parse(glue_directory), task_name)

    precision, process_count = peer_setup or find_fastest_trainer_setup(model_source, task, core_count)
    trial_hyperparameters = [
        Hyperparameters(LEARNING_RATE, BATCH_SIZE, seed, epoch_count, precision=precision)
        for seed in range(seed_count)
    ]
    start_time = time.perf_counter()
    with ProcessPoolExecutor(process_count, SPAWN_CONTEXT) as pool:
        scores_and_seconds = pool.map(
            partial(run_trainer, model_source, task, "cpu", core_count // process_count),
            trial_hyperparameters,
        )
        trainer_scores, trainer_seconds = (
            [score for score, _ in scores_and_seconds],
            time.perf_counter() - start_time,
        )
    print_scores(f"Trainer, {precision}, {process_count} processes", trainer_seconds, trainer_scores)
    standard_error = np.sqrt((stdev(sweep_scores) ** 2 + stdev(trainer_scores) ** 2) / seed_count)
    print(f"{trainer_seconds / sweep_seconds:.2f}x as fast")
    print(
        f"mean score minus Trainer's: {fmean(sweep_scores) - fmean(trainer_scores):+.2f}, "
        f"with a standard error of {standard_error:.2f}"
    )


if __name__ == "__main__":
    app()
