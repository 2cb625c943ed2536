"""Compare pre-training and fine-tuning throughput with Transformers on one GPU, without data or a network.

    python -m experiments.benchmarks.gpu [--rows mcbert rte] [--no-peers] [--output DIRECTORY]

Each benchmark is one row of the summary table. All benchmarks first compile in parallel on three-layer
models, and are then timed and profiled sequentially. A failure is reported, and does not stop the script.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.pool import Pool
from pathlib import Path

import torch

from experiments.benchmarks.gpu import finetuning, pretraining
from experiments.benchmarks.gpu.timing import DEVICE, Measurement, release_memory
from mcbert_ray.errors import get_first_line, is_out_of_memory

SPAWN_CONTEXT = multiprocessing.get_context("spawn")
SMALL_MODEL_OVERRIDES = ["pretrain.size=small", "corpus.sequence_length=128", "pretrain.batch_size=128"]
PRETRAINING_BENCHMARKS = {  # the objective, its overrides, and whether a Transformers peer exists
    "mcbert": ("mcbert", [], True),
    "electra": ("electra", [], True),
    "roberta": ("roberta", [], True),
    "mcbert-fast": ("mcbert", ["pretrain.recipe=fast"], False),
    "mcbert-small": ("mcbert", SMALL_MODEL_OVERRIDES, True),
}
PEER_PROCESS_COUNT = 6
WARMUP_TIMEOUT_SECONDS, CASE_TIMEOUT_SECONDS = 210, 75


@dataclass
class BenchmarkCase:
    """One benchmark with one library. Its `pools` run concurrently, and their throughputs are summed."""

    benchmark_name: str
    library_name: str
    pools: list[Pool]
    measure_throughput: Callable[..., Measurement]  # takes `duration_seconds`
    warm_up: Callable[..., Measurement] | None


def measure_and_release_memory(
    measure_throughput: Callable[..., Measurement], duration_seconds: float
) -> Measurement:
    """Return `measure_throughput(duration_seconds)`, or a zero measurement that describes the exception.

    Warmups (`duration_seconds` is 0) share the GPU, so they are retried after an out-of-memory error, and
    keep their compiled kernels.
    """
    while True:
        try:
            return measure_throughput(duration_seconds)
        except Exception as error:  # not every exception is picklable
            if duration_seconds or not is_out_of_memory(error):
                return Measurement(0, f"failed: {get_first_line(error)}", traceback.format_exc())
        finally:
            with suppress(RuntimeError):  # after a CUDA error
                release_memory()
        time.sleep(1)


def create_cases(arguments: argparse.Namespace, exit_stack: ExitStack) -> list[BenchmarkCase]:
    """Return the cases that `arguments` selects. `exit_stack` closes their pools and deletes their inputs."""

    def create_pools(pool_count: int) -> list[Pool]:
        return [exit_stack.enter_context(SPAWN_CONTEXT.Pool(1)) for _ in range(pool_count)]

    cases = []
    for benchmark_name, (objective_name, overrides, has_peer) in PRETRAINING_BENCHMARKS.items():
        measure_functions = {"mcbert-ray": pretraining.measure_mcbert_ray}
        measure_functions |= (
            {"Transformers": pretraining.measure_transformers}
            if has_peer and arguments.includes_peers
            else {}
        )
        for library_name, measure_function in (
            measure_functions.items() if benchmark_name in arguments.benchmark_names else ()
        ):
            measure_throughput = partial(measure_function, objective_name, [*overrides, *arguments.overrides])
            cases.append(
                BenchmarkCase(
                    benchmark_name, library_name, create_pools(1), measure_throughput, measure_throughput
                )
            )

    if task_specs := {
        task_name: task_spec
        for task_name, task_spec in finetuning.TASK_SPECS.items()
        if task_name in arguments.benchmark_names
    }:
        # A process is not timed after profiling. Peer processes never profile, so tasks share `peer_pools`.
        pools_by_task = {benchmark_name: create_pools(1) for benchmark_name in task_specs}
        peer_pools = create_pools(PEER_PROCESS_COUNT * arguments.includes_peers)
        inputs_directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        barrier = exit_stack.enter_context(SPAWN_CONTEXT.Manager()).Barrier(PEER_PROCESS_COUNT)
        inputs_by_task = finetuning.write_inputs(inputs_directory / "timed", finetuning.BERT_BASE, task_specs)
        warmup_spec = finetuning.SyntheticTaskSpec(16, 64, 40, 10, 100)
        [warmup_inputs] = finetuning.write_inputs(
            inputs_directory / "warmup", replace(finetuning.BERT_BASE, layers=3), {"short": warmup_spec}
        ).values()
        measure_peer = partial(finetuning.measure_transformers, barrier=barrier)
        for task_index, (benchmark_name, task_spec) in enumerate(task_specs.items()):
            measure_throughput = partial(
                finetuning.measure_mcbert_ray, inputs_by_task[benchmark_name], task_spec
            )
            warm_up = partial(finetuning.measure_mcbert_ray, warmup_inputs, warmup_spec)
            cases.append(
                BenchmarkCase(
                    benchmark_name, "mcbert-ray", pools_by_task[benchmark_name], measure_throughput, warm_up
                )
            )
            if peer_pools:
                warm_up = None if task_index else partial(measure_peer, warmup_inputs, warmup_spec)
                measure_throughput = partial(measure_peer, inputs_by_task[benchmark_name], task_spec)
                cases.append(
                    BenchmarkCase(benchmark_name, "Transformers", peer_pools, measure_throughput, warm_up)
                )
    return cases


def warm_up_cases(cases: list[BenchmarkCase]) -> None:
    """Run the warmups of `cases` concurrently. Failures are ignored, since `measure_case` reports them."""
    deadline = time.monotonic() + WARMUP_TIMEOUT_SECONDS
    async_results = [
        pool.apply_async(measure_and_release_memory, (case.warm_up, 0))
        for case in cases
        for pool in case.pools
        if case.warm_up
    ]
    for async_result in async_results:
        async_result.wait(max(0, deadline - time.monotonic()))


def measure_case(case: BenchmarkCase, duration_seconds: float) -> Measurement:
    """Return the total throughput of the pools of `case`, or the first failed measurement."""
    try:
        async_results = [
            pool.apply_async(measure_and_release_memory, (case.measure_throughput, duration_seconds))
            for pool in case.pools
        ]
        measurements = [async_result.get(CASE_TIMEOUT_SECONDS) for async_result in async_results]
    except multiprocessing.TimeoutError:
        measurements = [Measurement(0, f"failed: no result after {CASE_TIMEOUT_SECONDS} s")]
    failed_measurements = [measurement for measurement in measurements if not measurement.items_per_second]
    if failed_measurements:
        for index, pool in enumerate(case.pools):  # a CUDA error persists in its process
            pool.terminate()
            case.pools[index] = SPAWN_CONTEXT.Pool(1)
        return failed_measurements[0]
    return measurements[0]._replace(
        items_per_second=sum(measurement.items_per_second for measurement in measurements)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    benchmark_names = [*PRETRAINING_BENCHMARKS, *finetuning.TASK_SPECS]
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="overrides of the pre-training config"
    )
    parser.add_argument(
        "--rows", dest="benchmark_names", nargs="+", choices=benchmark_names, default=benchmark_names
    )
    parser.add_argument("--peers", dest="includes_peers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument(
        "--seconds", dest="duration_seconds", type=float, default=3, help="the duration of each measurement"
    )
    parser.add_argument(
        "--output",
        dest="output_directory",
        type=Path,
        default=Path("runs/gpu-profiles"),
        help="the directory for the kernel profiles",
    )
    arguments, start_time = parser.parse_args(), time.monotonic()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    print(torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU", f"with torch {torch.__version__}")

    measurements_by_benchmark: dict[str, dict[str, Measurement]] = {}
    with ExitStack() as exit_stack:
        cases = create_cases(arguments, exit_stack)
        warm_up_cases(cases)
        print(f"{time.monotonic() - start_time:4.0f} s  compiled", flush=True)
        for case in cases:
            measurement = measurements_by_benchmark.setdefault(case.benchmark_name, {})[case.library_name] = (
                measure_case(case, arguments.duration_seconds)
            )
            if measurement.report_text:
                (arguments.output_directory / f"{case.benchmark_name}.{case.library_name}.txt").write_text(
                    measurement.report_text
                )
            log_prefix = f"{time.monotonic() - start_time:4.0f} s  {case.benchmark_name}, {case.library_name}"
            print(
                f"{log_prefix}: {measurement.items_per_second:,.0f}  {measurement.details_text}", flush=True
            )

    print(f"\n{'':14}{'':12}{'Transformers':>14}{'mcbert-ray':>12}{'ratio':>8}")
    for benchmark_name, measurements_by_library in measurements_by_benchmark.items():
        throughput, peer_throughput = (
            measurements_by_library.get(library_name, Measurement(0)).items_per_second
            for library_name in ("mcbert-ray", "Transformers")
        )
        unit = "tokens/s" if benchmark_name in PRETRAINING_BENCHMARKS else "examples/s"
        formatted_throughputs = [
            f"{items_per_second:,.0f}" if items_per_second else "-"
            for items_per_second in (peer_throughput, throughput)
        ]
        print(
            f"{benchmark_name:14}{unit:12}{formatted_throughputs[0]:>14}{formatted_throughputs[1]:>12}"
            + (f"{throughput / peer_throughput:7.2f}x" if peer_throughput else "")
        )
    print(f"Profiles: {arguments.output_directory}")
    sys.exit(
        any(
            not measurement.items_per_second
            for measurements_by_library in measurements_by_benchmark.values()
            for measurement in measurements_by_library.values()
        )
    )


if __name__ == "__main__":
    main()
