"""The output of `mcbert plan`."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

from rich import box, filesize
from rich.table import Table

from mcbert_ray.cluster.connection import override_environment
from mcbert_ray.cluster.memory import MALLOC_ENVIRONMENT
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.pipeline.preflight import validate_offline
from mcbert_ray.planning.throughput import Throughput, estimate_throughput
from mcbert_ray.planning.workload import CorpusSize, Workload, estimate_workload
from mcbert_ray.pretrain.plan import PretrainPlan
from mcbert_ray.progress import Progress


def print_plan(experiment: Experiment, should_measure: bool) -> None:
    """Validate `experiment`, and print its estimated steps, trials, device-hours, cost and disk usage.

    With `should_measure`, the throughput is benchmarked on this machine instead of assumed.
    """
    progress = Progress()
    experiment.run.validate_writable()
    validate_offline(experiment, progress)
    workload = estimate_workload(experiment)
    throughput = (
        _measure_in_subprocess(workload, experiment.device)
        if should_measure
        else estimate_throughput(workload)
    )
    if workload.plans:
        progress.log(_format_corpus_size(workload.corpus))
        progress.log(_build_model_table(workload, throughput))
    for plan in workload.plans:
        if plan.last_step:
            progress.log(_format_checkpoint_steps(plan))
    for line in _format_totals(workload, throughput, experiment.price_per_gpu_hour):
        progress.log(line)


def _measure_in_subprocess(workload: Workload, device_setting: str) -> Throughput:
    """Return the throughput on `workload`, measured in a new process so that `MALLOC_ENVIRONMENT` applies."""
    spawn_context = multiprocessing.get_context("spawn")
    with override_environment(MALLOC_ENVIRONMENT), ProcessPoolExecutor(1, spawn_context) as pool:
        return pool.submit(_run_benchmark, workload, device_setting).result()


def _run_benchmark(workload: Workload, device_setting: str) -> Throughput:
    from mcbert_ray.planning.benchmark import measure_throughput  # only the subprocess imports torch

    return measure_throughput(workload, device_setting)


def _format_corpus_size(corpus: CorpusSize | None) -> str:
    if corpus is None:
        return "corpus: size unknown until it is prepared; set corpus.expected_tokens"
    return f"corpus: {corpus.token_count:,.0f} tokens, {corpus.provenance}"


def _format_checkpoint_steps(plan: PretrainPlan) -> str:
    descriptions = (
        f"{checkpoint.budget_name} at step {plan.get_checkpoint_step(checkpoint):,}"
        for checkpoint in plan.checkpoints
    )
    return f"{plan.name}: checkpoint {', '.join(descriptions)}"


def _build_model_table(workload: Workload, throughput: Throughput) -> Table:
    table = Table("model", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in ("parameters", "FLOPs per step", "steps", "epochs", f"{throughput.device_type}-hours"):
        table.add_column(heading, justify="right", no_wrap=True)
    seconds_by_plan, corpus = throughput.estimate_pretrain_seconds(workload), workload.corpus
    for plan in workload.plans:
        table.add_row(
            plan.name,
            f"{plan.setup.main.parameter_count / 1e6:,.2f}M",
            f"{plan.flops_per_step:,}",
            f"{plan.last_step:,}",
            f"{plan.last_step * plan.tokens_per_step / corpus.token_count:,.1f}" if corpus else "?",
            _format_hours(seconds_by_plan[plan.name]),
        )
    return table


def _format_totals(workload: Workload, throughput: Throughput, hourly_price: float | None) -> list[str]:
    """Return the lines that report the trials, device-hours, cost, disk usage and time of `workload`."""
    total_seconds, device_type = throughput.estimate_total_seconds(workload), throughput.device_type
    lines = (
        ["FLOPs are in ELECTRA's convention. Parameter counts are for the main encoder."]
        if workload.plans
        else []
    )
    if sweep := workload.sweep:
        trials_text = f"{'' if sweep.search == 'grid' else 'at most '}{workload.trial_count:,} trials"
        cells_text = f"{len(workload.checkpoint_architectures)} checkpoints x {len(workload.tasks)} tasks"
        sweep_hours_text = _format_hours(throughput.estimate_sweep_seconds(workload))
        lines.append(
            f"sweep: {trials_text} ({cells_text}, by {sweep.search}), {sweep_hours_text} {device_type}-hours"
        )
    cost_text = (
        f", ${hourly_price * total_seconds / 3600:,.2f} at ${hourly_price:g} an hour" if hourly_price else ""
    )
    lines.append(f"total: {_format_hours(total_seconds)} {device_type}-hours{cost_text}")
    lines.append(f"disk: about {filesize.decimal(round(workload.estimate_disk_bytes()))}")
    if throughput.device_count:
        wall_clock_time = timedelta(seconds=round(throughput.estimate_wall_clock_seconds(workload)))
        devices_text = f"{throughput.device_count} {device_type}s"
        lines.append(f"time: about {wall_clock_time} on this machine's {devices_text}, start-up included")
    return [*lines, f"throughput: {throughput.provenance}."]


def _format_hours(duration_seconds: float) -> str:
    return f"{duration_seconds / 3600:,.{1 if duration_seconds > 3600 else 3}f}"
