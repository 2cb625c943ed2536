"""Measure the throughput of the actual training steps on random tokens."""

import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import torch

from mcbert_ray.config.sweep import SweepConfig
from mcbert_ray.corpus.rows import PaddedRows
from mcbert_ray.finetune.dataset import FinetuneBatch
from mcbert_ray.finetune.task_model import TaskModel
from mcbert_ray.finetune.train_step import FinetuneStep
from mcbert_ray.finetune.trainer import FineTuner
from mcbert_ray.model.architecture import Architecture
from mcbert_ray.objectives.base import Objective
from mcbert_ray.objectives.batch import PretrainBatch
from mcbert_ray.planning.throughput import Throughput
from mcbert_ray.planning.workload import TaskSize, Workload
from mcbert_ray.pretrain.metrics import MetricAccumulator
from mcbert_ray.pretrain.micro_batch import CPU_MICRO_BATCH_TOKEN_COUNT
from mcbert_ray.pretrain.plan import PretrainPlan
from mcbert_ray.pretrain.train_step import PretrainStep
from mcbert_ray.tasks.tokenized_examples import TokenizedExamples
from mcbert_ray.training.distributed import DistributedContext
from mcbert_ray.training.precision import select_dtype
from mcbert_ray.training.streams import StreamContext

MIN_MEASUREMENT_SECONDS = 1.0
TASK_VOCAB_SIZE = 10_000  # the assumed number of distinct tokens in a task


def measure_throughput(workload: Workload, device_setting: str) -> Throughput:
    """Return the throughput on `workload` of one GPU or core. `device_setting` is `Experiment.device`."""
    uses_gpu = device_setting != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda" if uses_gpu else "cpu")
    device_count = torch.cuda.device_count() if uses_gpu else os.cpu_count() or 1
    torch.set_num_threads(1)
    with _generate_cpu_load(0 if uses_gpu else device_count - 1):
        seconds_per_step = {
            plan.name: _time_pretrain_step(plan, device) if plan.last_step else 0 for plan in workload.plans
        }
        seconds_per_example = {
            (architecture, task.name): _time_finetune_example(architecture, task, workload.sweep, device)
            for architecture in set(workload.checkpoint_architectures)
            for task in workload.tasks
            if workload.sweep
        }
    conditions_text = (
        f"{torch.cuda.get_device_name()}, one trial at a time"
        if uses_gpu
        else "one core, with the other cores under load"
    )
    return Throughput(
        "GPU" if uses_gpu else "core",
        f"measured on {conditions_text}",
        seconds_per_step,
        seconds_per_example,
        device_count,
    )


def time_call(
    function: Callable[[], object], device: torch.device, min_seconds: float = MIN_MEASUREMENT_SECONDS
) -> float:
    """Return the median duration of `function()` in seconds, over calls that total at least `min_seconds`.

    The first call is excluded, since it may compile.
    """
    call_seconds: list[float] = []
    while len(call_seconds) < 3 or sum(call_seconds[1:]) < min_seconds:
        start_time = time.perf_counter()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize()
        call_seconds.append(time.perf_counter() - start_time)
    return statistics.median(call_seconds[1:])


def create_random_batch(objective: Objective, row_count: int) -> PretrainBatch:
    """Return a batch of `row_count` rows of random tokens, each at least 15/16 of the sequence length."""
    setup, generator = objective.setup, np.random.default_rng(0)
    non_special_ids = np.setdiff1d(np.arange(setup.vocabulary.size), setup.vocabulary.special)
    input_ids = [
        [setup.vocabulary.cls, *generator.choice(non_special_ids, length - 2), setup.vocabulary.sep]
        for length in generator.integers(setup.length * 15 // 16, setup.length + 1, row_count)
    ]
    arrow_table = pa.table({"input_ids": input_ids, "sentence_starts": [[1]] * row_count})
    padded_rows = PaddedRows.from_table(arrow_table, setup.length, setup.vocabulary.pad)
    return objective.make_batch(padded_rows, padded_rows, (0,), 0, setup.mask_rate)


@contextmanager
def _generate_cpu_load(core_count: int) -> Iterator[None]:
    """Run matrix multiplications on `core_count` threads during the `with` block.

    Cores share caches and arithmetic units, so one core is faster on an idle machine than during a run.
    """
    stop_event, matrix = threading.Event(), torch.rand(512, 512)

    def run_matmuls_until_stopped() -> None:
        torch.set_num_threads(1)
        while not stop_event.is_set():
            matrix @ matrix

    with ThreadPoolExecutor(max(1, core_count)) as pool:
        for _ in range(core_count):
            pool.submit(run_matmuls_until_stopped)
        try:
            yield
        finally:
            stop_event.set()


def _time_pretrain_step(plan: PretrainPlan, device: torch.device) -> float:
    """Return the seconds per step of `plan`. On a CPU, the time is extrapolated from one micro-batch."""
    train_step, row_count = PretrainStep(plan, DistributedContext(device)), plan.settings.batch_size
    if device.type == "cpu":  # a full batch of a large model would take minutes
        row_count = min(row_count, max(1, CPU_MICRO_BATCH_TOKEN_COUNT // plan.setup.length))
    batch = create_random_batch(train_step.objective, row_count)
    accumulator = MetricAccumulator(train_step.context)
    step_seconds = time_call(lambda: train_step.train_batch(batch, 0, accumulator), device)
    return step_seconds * plan.settings.batch_size / row_count


def _time_finetune_example(
    architecture: Architecture, task: TaskSize, sweep: SweepConfig, device: torch.device
) -> float:
    """Return the training seconds per example of `task`, at the harmonic mean of `sweep.batch_sizes`."""
    generator, dtype = np.random.default_rng(0), select_dtype(sweep.precision, device)
    vocab_size = min(architecture.vocab_size, TASK_VOCAB_SIZE)
    batch_size = round(statistics.harmonic_mean(sweep.batch_sizes))
    fine_tuner = FineTuner(device, sweep.cuda_graphs and device.type == "cuda")
    train_step = FinetuneStep(
        lambda: TaskModel(architecture, "classification", 2, torch.arange(vocab_size)),
        dtype,
        fine_tuner.select_acceleration(architecture, dtype),
        StreamContext(device),
    )
    train_step.optimizer.reset_state(sweep.weight_decay)
    length_ratios = np.linspace(0.5, 1.5, batch_size + 2)[1:-1]
    lengths = np.rint(task.tokens_per_example * length_ratios).astype(int).clip(1, architecture.positions)
    token_ids, indices = generator.integers(vocab_size, size=lengths.sum()), np.arange(batch_size)
    examples = TokenizedExamples(
        lengths, indices, indices % 2, token_ids, np.zeros_like(token_ids), np.zeros_like(token_ids)
    )

    def run_step() -> None:
        tokens = train_step.collator.collate_tokens(examples, indices)
        batch = FinetuneBatch(tokens, torch.from_numpy(examples.targets), architecture.positions)
        train_step.train_batch(batch, learning_rate=0.0)

    return time_call(run_step, device) / batch_size
