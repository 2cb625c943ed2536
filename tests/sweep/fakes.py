"""Sweeps with a fake `TrialRunner`. Only the runner is fake, and its scores are simulated."""

import json
import math
import os
import random
import signal
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.console import Console
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from mcbert_ray.checkpoints.index import list_expected_checkpoints
from mcbert_ray.cluster.allocation import ResourceAllocation
from mcbert_ray.cluster.threads import run_in_background
from mcbert_ray.config.load import load_experiment
from mcbert_ray.config.stored import parse_stored_experiment
from mcbert_ray.finetune.hyperparameters import FinetuneResult
from mcbert_ray.model.architecture import Architecture
from mcbert_ray.progress import Progress
from mcbert_ray.storage.run_layout import MODEL_CONFIG_NAME, TOKENIZER_NAME, RunLayout
from mcbert_ray.sweep.queries import read_experiment_trials
from mcbert_ray.sweep.strategies import get_next_round
from mcbert_ray.sweep.trials import SweepCell, Trial
from mcbert_ray.tasks.store import get_run_and_task_name

TRAIN_ROW_COUNTS = {"short": 8, "long": 40, "extra": 16}
DEV_ROW_COUNT = 4
DEFAULT_CELL = SweepCell("a", 0, "published", "short")
START_LOG_NAME = "starts.jsonl"


class TrialKey(NamedTuple):
    model: str
    task: str
    learning_rate: float
    batch_size: int
    seed: int


class TrialStartEvent(NamedTuple):
    trial_key: TrialKey
    process_id: int


def get_trial_key(trial):
    hyperparameters = trial.settings
    return TrialKey(
        trial.cell.model,
        trial.cell.task,
        hyperparameters.learning_rate,
        hyperparameters.batch_size,
        hyperparameters.seed,
    )


def simulate_score(hyperparameters):
    """Return a score that peaks near a learning rate of 3e-5, with noise seeded by `hyperparameters`."""
    noise_seed = repr((hyperparameters.learning_rate, hyperparameters.batch_size, hyperparameters.seed))
    noise = random.Random(noise_seed).gauss(0, 0.5)
    return 80 - 4 * math.log(hyperparameters.learning_rate / 3e-5) ** 2 + noise


def create_completed_trial(hyperparameters, compute_score=simulate_score, **trial_fields):
    return Trial(
        DEFAULT_CELL, hyperparameters, status="done", scores=(compute_score(hyperparameters),), **trial_fields
    )


def mark_trial_failed(trial):
    return replace(trial, status="failed", scores=(), error="out of memory")


def simulate_search(protocol, compute_score=simulate_score, stored_trials=()):
    """Return `stored_trials`, followed by every trial that the search of `protocol` then runs."""
    trials = list(stored_trials)
    while True:
        round_index, pending_hyperparameters = get_next_round(protocol, trials)
        if not pending_hyperparameters:
            return trials
        trials += [
            create_completed_trial(hyperparameters, compute_score, round=round_index)
            for hyperparameters in pending_hyperparameters
        ]


def read_current_trials(run):
    """Return the trials that belong to the experiment that `run` has recorded."""
    record = RunLayout(run).experiment_file.read_record()
    return read_experiment_trials(run, parse_stored_experiment(record["experiment"]))


class FakeTrialRunner:
    """Logs each trial's start in `directory`, and simulates the faults of `SweepHarness.inject_fault`."""

    def __init__(self, directory, device_type, use_cuda_graphs):
        self.directory = directory
        if (directory / "fail-startup").exists():
            raise RuntimeError("the driver is too old")

    def run_to_completion(self, checkpoint_directory, encoded_directory, hyperparameters):
        seed, epoch_count = hyperparameters.seed, hyperparameters.epochs
        _, task_name = get_run_and_task_name(encoded_directory)
        key = TrialKey(
            checkpoint_directory.parent.name,
            task_name,
            hyperparameters.learning_rate,
            hyperparameters.batch_size,
            seed,
        )
        with (self.directory / START_LOG_NAME).open("a") as file:
            file.write(json.dumps(TrialStartEvent(key, os.getpid())) + "\n")
        if (self.directory / f"fail-{seed}").exists():
            raise RuntimeError("out of memory\nand more detail")
        if (self.directory / f"crash-{seed}").exists() or _try_unlink(self.directory / f"crash-once-{seed}"):
            os.kill(os.getpid(), signal.SIGKILL)
        while (self.directory / f"hang-{seed}").exists():
            time.sleep(0.02)
        best_score = simulate_score(hyperparameters)
        scores = [best_score - abs(epoch_index - 1) for epoch_index in range(epoch_count)]
        predictions = np.full((epoch_count, DEV_ROW_COUNT), seed, np.uint8)
        return FinetuneResult(scores, predictions, diverged=False, elapsed_seconds=0.5)


def _try_unlink(file):
    """Delete `file`, and return whether it existed."""
    try:
        file.unlink()
    except FileNotFoundError:
        return False
    return True


@dataclass
class SweepHarness:
    """Creates tasks and experiments in `directory`, and sweeps them with `FakeTrialRunner`."""

    directory: Path
    storage: str = ""  # defaults to `directory`

    def create_experiment(self, models=("a",), tasks=("short",), write_checkpoints=True, **sweep_overrides):
        sweep = {
            "learning_rates": [1e-5, 3e-5],
            "batch_sizes": [16],
            "seeds": 2,
            "epochs": 3,
            "search": "grid",
            "tasks": [self._write_task(name) for name in tasks],
        }
        experiment = load_experiment(
            {
                "name": "run",
                "storage": self.storage or str(self.directory),
                "models": {name: {"pretrained": f"fake/{name}"} for name in models},
                "sweep": sweep | sweep_overrides,
            }
        )
        record = {"experiment": experiment.model_dump(mode="json"), "versions": {}, "synthetic": True}
        experiment.layout.experiment_file.write_record(record)
        if write_checkpoints:
            for checkpoint in list_expected_checkpoints(experiment):
                write_fake_checkpoint(checkpoint)
        return experiment

    def run_sweep(self, experiment, allocation=None, progress=None):
        from mcbert_ray.sweep.ray_tune.launch import run_sweep

        allocation, progress = (
            allocation or ResourceAllocation("CPU", 2),
            progress or create_silent_progress(),
        )
        run_sweep(experiment, allocation, progress, partial(FakeTrialRunner, self.directory))
        return progress

    @contextmanager
    def run_sweep_in_background(self, experiment, allocation, progress=None):
        """Yield the sweep's future, and stop the sweep on exit."""
        future = run_in_background(lambda: self.run_sweep(experiment, allocation, progress))
        try:
            yield future
        finally:
            allocation.stop_event.set()
            future.result(30)

    def inject_fault(self, fault_name):
        """Create and return the file that enables a fault. Deleting the file disables the fault.

        `fault_name` is `fail-startup`, `fail-SEED`, `crash-SEED`, `crash-once-SEED` or `hang-SEED`.
        """
        (fault_file := self.directory / fault_name).touch()
        return fault_file

    def read_trial_start_events(self):
        """Return a `TrialStartEvent` for each time that a trial started, in order."""
        log_file = self.directory / START_LOG_NAME
        lines = log_file.read_text().splitlines() if log_file.exists() else []
        return [TrialStartEvent(TrialKey(*key), process_id) for key, process_id in map(json.loads, lines)]

    def count_trial_start_events(self):
        return Counter(start_event.trial_key for start_event in self.read_trial_start_events())

    def read_process_ids(self):
        return {start_event.process_id for start_event in self.read_trial_start_events()}

    def _write_task(self, task_name):
        files_by_split = {}
        for split, row_count in (("train", TRAIN_ROW_COUNTS[task_name]), ("dev", DEV_ROW_COUNT)):
            files_by_split[split] = file = self.directory / f"{task_name}-{split}.csv"
            if not file.exists():
                lines = (
                    f"{split} word {row_index},{'yes' if row_index % 2 else 'no'}\n"
                    for row_index in range(row_count)
                )
                file.write_text("text,label\n" + "".join(lines))
        return {"name": task_name} | {split: str(file) for split, file in files_by_split.items()}


def write_fake_checkpoint(checkpoint, step=0):
    """Write the tokenizer, config and record of `checkpoint`, which is then complete but has no weights."""
    tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "word": 3}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    config = Architecture(4, 16, 1, 8, 8, 1, 8).to_transformers("bert")
    (checkpoint.directory / TOKENIZER_NAME).write_bytes(tokenizer.to_str().encode())
    (checkpoint.directory / MODEL_CONFIG_NAME).write_bytes(json.dumps(config).encode())
    checkpoint.record_file.write_record({"flops": 0, "step": step, "settings": {}})


def create_silent_progress():
    return Progress(Console(file=StringIO()))


def get_status_text(progress):
    return "".join(progress_task["note"] for progress_task in progress.get_snapshot()["activities"])
