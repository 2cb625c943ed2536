"""Compare pre-training throughput with Transformers, eager and compiled, on the same architecture.

    python experiments/benchmarks/pretrain.py pretrain.size=base
    python experiments/benchmarks/pretrain.py pretrain.size=small corpus.sequence_length=128 --text DIRECTORY

--text adds a timing of `mcbert pretrain`. Each measurement runs in a new process, configured like a worker.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import yaml
from torch.utils.flop_counter import FlopCounterMode

from mcbert_ray.cluster.memory import MALLOC_ENVIRONMENT
from mcbert_ray.config.load import load_experiment
from mcbert_ray.planning.benchmark import create_random_batch, time_call
from mcbert_ray.pretrain.metrics import MetricAccumulator
from mcbert_ray.pretrain.plan import PretrainPlan
from mcbert_ray.pretrain.store import create_expected_plans
from mcbert_ray.pretrain.train_step import PretrainStep
from mcbert_ray.training.distributed import DistributedContext
from mcbert_ray.training.precision import select_dtype

BENCHMARK_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class StepTiming(NamedTuple):
    tokens_per_second: float
    peak_memory_gib: float
    micro_batch_size: int


def measure_step(
    plan: PretrainPlan, run_step: Callable[[], object], min_seconds: float
) -> tuple[float, float]:
    """Return the tokens per second of `run_step` over at least `min_seconds`, and the peak memory in GiB."""
    throughput = plan.tokens_per_step / time_call(run_step, BENCHMARK_DEVICE, min_seconds)
    peak_host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return throughput, (
        torch.cuda.max_memory_allocated() if BENCHMARK_DEVICE.type == "cuda" else peak_host_bytes
    ) / 2**30


def time_train_step(plan: PretrainPlan, min_seconds: float, memory_limit_gib: float | None) -> StepTiming:
    """Return the timing of `PretrainStep` on random tokens, within `memory_limit_gib` of GPU memory."""
    if memory_limit_gib:
        torch.cuda.set_per_process_memory_fraction(memory_limit_gib * 2**30 / torch.cuda.mem_get_info()[1])
    train_step = PretrainStep(plan, DistributedContext(BENCHMARK_DEVICE))
    batch = create_random_batch(train_step.objective, plan.settings.batch_size)
    accumulator = MetricAccumulator(train_step.context)
    return StepTiming(
        *measure_step(plan, lambda: train_step.train_batch(batch, 0, accumulator), min_seconds),
        train_step.micro_batch_size,
    )


def profile_train_step(plan: PretrainPlan) -> str:
    """Return the profiler's table of the 20 most expensive operators in one step of `plan`."""
    train_step = PretrainStep(plan, DistributedContext(BENCHMARK_DEVICE))
    batch = create_random_batch(train_step.objective, plan.settings.batch_size)
    accumulator = MetricAccumulator(train_step.context)
    time_call(lambda: train_step.train_batch(batch, 0, accumulator), BENCHMARK_DEVICE)
    with torch.profiler.profile() as profiler:
        train_step.train_batch(batch, 0, accumulator)
    sort_key = "self_device_time_total" if BENCHMARK_DEVICE.type == "cuda" else "self_cpu_time_total"
    return profiler.key_averages().table(sort_by=sort_key, row_limit=20)


def time_peer(
    plan: PretrainPlan, min_seconds: float, should_compile: bool, micro_batch_size: int
) -> StepTiming:
    """Return the timing of `PeerTrainer` for `plan` on random tokens, with throughput 0 if out of memory."""
    from peers import PeerTrainer

    batch = create_random_batch(plan.objective.load_class()(plan.setup), plan.settings.batch_size)
    peer = PeerTrainer(
        plan, BENCHMARK_DEVICE, select_dtype(plan.settings.precision, BENCHMARK_DEVICE), should_compile
    )
    try:
        return StepTiming(
            *measure_step(plan, lambda: peer.train_batch(batch, 0, micro_batch_size), min_seconds),
            micro_batch_size,
        )
    except torch.OutOfMemoryError:
        return StepTiming(0, 0, micro_batch_size)


def time_command(plan: PretrainPlan, experiment_file: Path, overrides: list[str]) -> tuple[float, float]:
    """Run `mcbert pretrain` on `experiment_file`; return the median tokens/s and data-wait fraction.

    The medians exclude the first two log points of `plan`.
    """
    command = [sys.executable, "-m", "mcbert_ray", "pretrain", experiment_file, *overrides]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    log_points = (plan.directory / "curve.json").read_record()["train"][2:]
    return tuple(
        statistics.median(log_point[key] for log_point in log_points)
        for key in ("tokens_per_second", "waiting_for_data")
    )


def count_executed_flops(plan: PretrainPlan) -> float:
    """Return the matmul FLOPs per token of `plan`.

    Unlike in the budgets, a backward pass counts as two forward passes.
    """
    objective = plan.objective.load_class()(plan.setup)
    batch = create_random_batch(objective, 16).to(torch.device("meta"))
    with FlopCounterMode(display=False) as flop_counter:
        loss_sums = objective.to("meta")(batch)
        sum(loss_sums[name] for name in objective.weights).backward()
    return flop_counter.get_total_flops() / batch.ids.numel()


def measure_peak_flops(dtype: torch.dtype) -> float:
    """Return the FLOPs per second of a matmul of two large square matrices of `dtype`."""
    matrix_size = 8192 if BENCHMARK_DEVICE.type == "cuda" else 2048
    matrix = torch.randn(matrix_size, matrix_size, device=BENCHMARK_DEVICE, dtype=dtype)
    return 2 * matrix_size**3 / time_call(lambda: matrix @ matrix, BENCHMARK_DEVICE)


def run_in_subprocess(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare_objective(objective_name: str, storage_directory: Path, arguments: argparse.Namespace) -> None:
    config = {
        "storage": str(storage_directory),
        "corpus": {"sources": arguments.text_directory or "unused"},
        "pretrain": {"steps": 20, "warmup": 2},
        "models": {objective_name: {"objective": objective_name}},
    }
    (experiment_file := storage_directory / "speed.yaml").write_text(yaml.safe_dump(config))
    [plan] = create_expected_plans(load_experiment(experiment_file, arguments.overrides))
    if arguments.should_profile:
        print(objective_name, run_in_subprocess(profile_train_step, plan), sep="\n")
        return
    micro_batch_sizes = arguments.micro_batch_sizes or (
        [32, 64, 128] if BENCHMARK_DEVICE.type == "cuda" else [4, 8, 16]
    )
    eager_timings = sorted(
        (
            run_in_subprocess(time_peer, plan, arguments.min_seconds, False, candidate_size)
            for candidate_size in micro_batch_sizes
        ),
        reverse=True,
    )
    timings = {"Transformers": eager_timings[0]}
    if compile_candidates := eager_timings[: arguments.compile_candidate_count]:
        timings["compiled"] = max(
            run_in_subprocess(time_peer, plan, arguments.min_seconds, True, timing.micro_batch_size)
            for timing in compile_candidates
        )
    timings["train step"] = step_timing = run_in_subprocess(
        time_train_step, plan, arguments.min_seconds, arguments.memory_limit_gib
    )
    data_wait_fraction = None
    if arguments.text_directory:
        throughput, data_wait_fraction = time_command(plan, experiment_file, arguments.overrides)
        timings["command"] = step_timing._replace(tokens_per_second=throughput)
        # A shared machine's speed drifts, so both implementations are timed before and after the command.
        timings["train step, after"] = run_in_subprocess(
            time_train_step, plan, arguments.min_seconds, arguments.memory_limit_gib
        )
        timings["Transformers, after"] = run_in_subprocess(
            time_peer, plan, arguments.min_seconds, False, eager_timings[0].micro_batch_size
        )
    dtype = select_dtype(plan.settings.precision, BENCHMARK_DEVICE)
    peak_flops_per_second = run_in_subprocess(measure_peak_flops, dtype)
    flops_per_token = count_executed_flops(plan)
    mcbert_throughput = timings.get("command", step_timing).tokens_per_second
    print(
        f"{objective_name}: {flops_per_token / 1e6:.0f} executed MFLOP per token; "
        f"peak matmul throughput: {peak_flops_per_second / 1e12:.2f} TFLOP/s"
    )
    for label, (throughput, peak_memory_gib, micro_batch_size) in timings.items():
        print(
            f"  {label:20}{throughput:10,.0f} tokens/s   speedup {mcbert_throughput / throughput:.2f}x   "
            f"utilization {throughput * flops_per_token / peak_flops_per_second:4.0%}   "
            f"{peak_memory_gib:5.1f} GiB   micro-batch {micro_batch_size}",
            flush=True,
        )
    if data_wait_fraction is not None:
        print(f"  data-wait fraction of `mcbert pretrain`: {data_wait_fraction:.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument(
        "--objectives", dest="objective_names", nargs="+", default=["roberta", "electra", "mcbert"]
    )
    parser.add_argument(
        "--text", dest="text_directory", help="the corpus on which `mcbert pretrain` is timed"
    )
    parser.add_argument(
        "--micro-batches",
        dest="micro_batch_sizes",
        nargs="+",
        type=int,
        help="the peer's candidate micro-batch sizes; the fastest is reported",
    )
    parser.add_argument(
        "--compiled",
        dest="compile_candidate_count",
        type=int,
        default=3,
        help="the number of the peer's fastest micro-batch sizes to time with torch.compile",
    )
    parser.add_argument(
        "--seconds",
        dest="min_seconds",
        type=float,
        default=5,
        help="the minimum duration of each measurement",
    )
    parser.add_argument(
        "--memory-cap", dest="memory_limit_gib", type=float, help="the train step's GPU memory limit in GiB"
    )
    parser.add_argument(
        "--profile", dest="should_profile", action="store_true", help="only profile the train step"
    )
    arguments = parser.parse_args()
    os.environ.update(MALLOC_ENVIRONMENT)
    with tempfile.TemporaryDirectory() as storage_directory:
        for objective_name in arguments.objective_names:
            compare_objective(objective_name, Path(storage_directory), arguments)


if __name__ == "__main__":
    main()
