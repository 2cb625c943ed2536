"""Measure the sweep's overhead on the paper's 23,040 trials, each of which returns immediately.

python experiments/benchmarks/sweep_overhead.py [--checkpoints 18]

Only fine-tuning is stubbed. Ray, Tune and the writes of trial and cell files run unmodified.
"""

import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
import yaml
from rich.console import Console
from tokenizers import Tokenizer, models, processors

from mcbert_ray.checkpoints.index import PUBLISHED_BUDGET
from mcbert_ray.checkpoints.pretrained import cache_pretrained_model
from mcbert_ray.cluster.allocation import ResourceAllocation
from mcbert_ray.cluster.connection import connect_to_ray
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.load import load_experiment
from mcbert_ray.finetune.hyperparameters import FinetuneResult, Hyperparameters
from mcbert_ray.model.architecture import Architecture
from mcbert_ray.pipeline.run import write_experiment_record
from mcbert_ray.progress import Progress
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.sweep import preflight, store

TASK_COUNT, DEV_ROW_COUNT, WINDOW_TRIAL_COUNT = 8, 277, 1000


class EmptyTrialRunner:
    """A `TrialRunner` stub that logs each trial's start time, in one file per worker."""

    def __init__(self, log_directory: Path, device: str, uses_cuda_graphs: bool) -> None:
        log_file = Path(tempfile.mkstemp(dir=log_directory, suffix=".times")[1])
        self.log_stream = log_file.open("w", buffering=1)
        self.generator = np.random.default_rng(0)

    def run_to_completion(
        self,
        checkpoint_directory: StoragePath,
        encoded_directory: StoragePath,
        hyperparameters: Hyperparameters,
    ) -> FinetuneResult:
        print(time.time(), file=self.log_stream)
        predictions = self.generator.integers(2, size=(hyperparameters.epochs, DEV_ROW_COUNT), dtype=np.uint8)
        scores = 100 * (predictions == np.arange(DEV_ROW_COUNT) % 2).mean(axis=1)
        return FinetuneResult(scores.tolist(), predictions, False, 0)


def main(checkpoint_count: Annotated[int, typer.Option("--checkpoints")] = 18) -> None:
    with tempfile.TemporaryDirectory() as storage_directory:
        experiment_file = _write_experiment(Path(storage_directory), checkpoint_count)
        experiment = load_experiment(experiment_file)
        write_experiment_record(experiment)
        for model_name in experiment.models:
            cache_pretrained_model(
                f"{storage_directory}/model",
                experiment.layout.get_checkpoint_directory(model_name, PUBLISHED_BUDGET),
                model_name,
                "pretrained",
            )
        _time_sweep(experiment, Path(storage_directory))
        start_time = time.perf_counter()
        preflight.validate_sweep(experiment)
        assert preflight.is_sweep_complete(experiment)
        print(f"loading the stored trials: {time.perf_counter() - start_time:.1f} s")
        start_time = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "mcbert_ray", "sweep", experiment_file],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        print(f"a rerun of `mcbert sweep`, with the report: {time.perf_counter() - start_time:.1f} s")


def _time_sweep(experiment: Experiment, log_directory: Path) -> None:
    with connect_to_ray():
        from mcbert_ray.cluster import nodes
        from mcbert_ray.sweep.ray_tune.launch import run_sweep

        start_time = time.time()
        run_sweep(
            experiment,
            ResourceAllocation("CPU", nodes.get_device_count("CPU")),
            Progress(Console(stderr=True)),
            partial(EmptyTrialRunner, log_directory),
        )
        total_seconds = time.time() - start_time
    worker_start_times = [np.array(file.read_text().split(), float) for file in log_directory.glob("*.times")]
    start_times, trial_interval_seconds = (
        np.sort(np.concatenate(worker_start_times)),
        np.concatenate([np.diff(worker_times) for worker_times in worker_start_times]),
    )
    peak_memory_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        2**30 if sys.platform == "darwin" else 2**20
    )
    print(
        f"{len(start_times):,} trials on {len(worker_start_times)} workers, "
        f"{len(store.read_trials(experiment.run)):,} stored"
    )
    print(f"total {total_seconds:.0f} s, of which {start_times[0] - start_time:.1f} s before the first trial")
    print(
        f"per trial on a warm worker: mean {trial_interval_seconds.mean():.3f} s, "
        f"99th percentile {np.quantile(trial_interval_seconds, 0.99):.3f} s"
    )
    print(
        f"trials per second: "
        f"first {WINDOW_TRIAL_COUNT} trials {_compute_throughput(start_times[:WINDOW_TRIAL_COUNT]):.0f}, "
        f"last {WINDOW_TRIAL_COUNT} trials {_compute_throughput(start_times[-WINDOW_TRIAL_COUNT:]):.0f}"
    )
    print(f"the driver's peak memory: {peak_memory_gib:.2f} GiB")


def _compute_throughput(start_times: np.ndarray) -> float:
    return float((len(start_times) - 1) / (start_times[-1] - start_times[0]))


def _write_experiment(storage_directory: Path, checkpoint_count: int) -> Path:
    """Write an experiment with `checkpoint_count` models to `storage_directory`; return its YAML file.

    The weights file is empty, since no trial reads it.
    """
    tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0, "[CLS]": 1, "[SEP]": 2}, "[UNK]"))
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    model_directory = StoragePath.parse(storage_directory / "model")
    (model_directory / "tokenizer.json").write_bytes(tokenizer.to_str().encode())
    (model_directory / "config.json").write_record(Architecture(3, 16, 1, 8, 8, 1, 8).to_transformers("bert"))
    (model_directory / "model.safetensors").write_bytes(b"")
    split_files = {split: str(storage_directory / f"{split}.csv") for split in ("train", "dev")}
    for split, file in split_files.items():
        Path(file).write_text(
            "text,label\n"
            + "".join(f"{split} {row_index},{row_index % 2}\n" for row_index in range(DEV_ROW_COUNT))
        )
    config = {
        "storage": str(storage_directory),
        "models": {
            f"model{index}": {"pretrained": str(model_directory)} for index in range(checkpoint_count)
        },
        "sweep": {
            "search": "grid",
            "tasks": [{"name": f"task{index}", **split_files} for index in range(TASK_COUNT)],
        },
    }
    (storage_directory / "overhead.yaml").write_text(yaml.safe_dump(config))
    return storage_directory / "overhead.yaml"


if __name__ == "__main__":
    typer.run(main)
