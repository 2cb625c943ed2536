"""The `mcbert` command. Imports are lazy, so that `--help` starts quickly.

Typer derives each command's name from its function, and each option's name from its parameter.
"""

import os
import sys
from typing import Annotated, NoReturn

import typer

from mcbert_ray.errors import McbertError, StoppedError
from mcbert_ray.storage.credentials import validate_no_credentials

EXIT_FAILED, EXIT_STOPPED, EXIT_INTERRUPTED = 1, 3, 130

app = typer.Typer(
    help="Compare pre-training methods for text encoders at equal FLOPs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ExperimentArgument = Annotated[
    str, typer.Argument(metavar="EXPERIMENT", help="A YAML file, or a preset's name such as demo.")
]
OverridesArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Setting overrides, such as sweep.seeds=3."),
]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="<storage>/<name>")]
ModelOption = Annotated[str | None, typer.Option(help="One of the run's models. Default: the best.")]
BudgetOption = Annotated[
    str | None, typer.Option(help="A checkpoint's budget such as 2e18. Default: the best.")
]


def _exit_process(exit_status: int) -> NoReturn:
    """Exit with `exit_status`.

    If Ray is imported, skip interpreter finalization, which a stage's thread in a Ray call would abort.
    """
    if "ray" not in sys.modules:
        sys.exit(exit_status)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_status)


def _run_stages(experiment_source: str, overrides: list[str] | None, *stages: str) -> None:
    from mcbert_ray.config.load import load_experiment

    experiment = load_experiment(experiment_source, overrides or ())
    from mcbert_ray.pipeline.run import run_pipeline

    try:
        run_pipeline(experiment, stages)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to resume.", file=sys.stderr)
        _exit_process(EXIT_INTERRUPTED)


@app.command()
def run(experiment: ExperimentArgument, overrides: OverridesArgument = None) -> None:
    """Run every stage, or resume an interrupted run."""
    _run_stages(experiment, overrides, "prepare", "search", "pretrain", "sweep")


@app.command()
def prepare(experiment: ExperimentArgument, overrides: OverridesArgument = None) -> None:
    """Tokenize the corpus into shuffled shards."""
    _run_stages(experiment, overrides, "prepare")


@app.command()
def search(experiment: ExperimentArgument, overrides: OverridesArgument = None) -> None:
    """Search the hyperparameters in pretrain.search with short runs."""
    _run_stages(experiment, overrides, "prepare", "search")


@app.command()
def pretrain(experiment: ExperimentArgument, overrides: OverridesArgument = None) -> None:
    """Pre-train every model, with a checkpoint at each budget."""
    _run_stages(experiment, overrides, "prepare", "search", "pretrain")


@app.command()
def sweep(experiment: ExperimentArgument, overrides: OverridesArgument = None) -> None:
    """Fine-tune every checkpoint on every task."""
    _run_stages(experiment, overrides, "sweep")


@app.command()
def check(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[EXPERIMENT] [KEY=VALUE]...", help="Only storage and device are used."),
    ] = None,
) -> None:
    """Test each node's versions, GPUs, network and storage, in under a minute."""
    from mcbert_ray.cluster.connection import connect_to_ray
    from mcbert_ray.config.load import load_experiment
    from mcbert_ray.progress import Progress
    from mcbert_ray.storage.path import StoragePath

    experiment_source, *overrides = (
        arguments if arguments and "=" not in arguments[0] else ["demo", *(arguments or ())]
    )
    experiment = load_experiment(experiment_source, overrides)
    experiment.run.parent.validate_writable()
    with Progress() as progress, connect_to_ray():
        from mcbert_ray.diagnostics.cluster_check import check_cluster

        check_cluster(StoragePath.parse(experiment.storage), experiment.device, progress)


@app.command()
def plan(
    experiment: ExperimentArgument,
    overrides: OverridesArgument = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="Measure the throughput on this machine.")
    ] = False,
) -> None:
    """Validate an experiment, and print its steps, trials, hours and disk usage. Nothing is trained."""
    from mcbert_ray.config.load import load_experiment
    from mcbert_ray.planning.summary import print_plan

    print_plan(load_experiment(experiment, overrides or ()), measure)


@app.command()
def status(run: RunArgument) -> None:
    """Show a run's progress, from any machine that can access its storage."""
    from mcbert_ray.pipeline.status import format_status
    from mcbert_ray.storage.path import StoragePath

    print(format_status(StoragePath.parse(run)))


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="One or more <storage>/<name> paths.")],
    output: Annotated[str | None, typer.Option(help="The output directory. Default: the first RUN.")] = None,
) -> None:
    """Write report.html with its tables and plots, from the trials that have finished."""
    from mcbert_ray.analysis.result_files import write_results
    from mcbert_ray.progress import Progress
    from mcbert_ray.report.console import build_console_summary
    from mcbert_ray.report.page import write_report
    from mcbert_ray.storage.path import StoragePath

    run_paths = [StoragePath.parse(run) for run in runs]
    if output:
        StoragePath.parse(output).validate_writable()
    if len(run_paths) == 1 and not output:
        write_results(run_paths[0])
        Progress().log(build_console_summary(run_paths[0]))
    print(f"Report: {write_report(run_paths, StoragePath.parse(output) if output else None)}")


@app.command()
def export(
    run: RunArgument,
    task: Annotated[str | None, typer.Option(help="The task to export. Default: all.")] = None,
    model: ModelOption = None,
    budget: BudgetOption = None,
    output: Annotated[str | None, typer.Option(help="The output directory. Default: RUN/export.")] = None,
) -> None:
    """Repeat each task's best trial, and save its model in the Transformers format."""
    from mcbert_ray.export.model import export_models
    from mcbert_ray.storage.path import StoragePath

    export_models(StoragePath.parse(run), task, model, budget, StoragePath.parse(output) if output else None)


@app.command()
def submission(
    run: RunArgument,
    model: ModelOption = None,
    budget: BudgetOption = None,
    output: Annotated[str | None, typer.Option(help="The output file. Default: RUN/submission.zip.")] = None,
    data: Annotated[
        str | None, typer.Option(help="The directory of GLUE's test sets. Default: sweep.data.")
    ] = None,
    partial: Annotated[
        bool, typer.Option("--partial", help="Write the zip even if tasks are missing.")
    ] = False,
) -> None:
    """Write the zip of test-set predictions for GLUE's evaluation server."""
    from mcbert_ray.export.submission import write_submission
    from mcbert_ray.storage.path import StoragePath

    output_file, data_directory = (StoragePath.parse(path) if path else None for path in (output, data))
    write_submission(StoragePath.parse(run), model, budget, output_file, data_directory, partial)


def main() -> None:
    try:
        validate_no_credentials(sys.argv[1:])  # Typer's usage errors print the invalid argument
        app(prog_name="mcbert")
    except McbertError as error:
        is_stopped = isinstance(error, StoppedError)
        print(error if is_stopped else f"error: {error}", file=sys.stderr)
        _exit_process(EXIT_STOPPED if is_stopped else EXIT_FAILED)
