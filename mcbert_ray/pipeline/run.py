"""Execute a run: validate the experiment, run its pending stages, and write the results."""

import importlib.metadata
import platform
from collections.abc import Collection

from mcbert_ray.cluster.connection import connect_to_ray
from mcbert_ray.cluster.signals import raise_interrupt_on_sigterm
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.stored import apply_stored_defaults
from mcbert_ray.errors import McbertError, StoppedError, get_first_line
from mcbert_ray.pipeline.lease import Lease
from mcbert_ray.pipeline.preflight import get_pending_stages, is_synthetic
from mcbert_ray.pipeline.run_directory import claim_run_directory
from mcbert_ray.pipeline.status import StatusWriter
from mcbert_ray.pretrain.search_results import format_search_summary
from mcbert_ray.pretrain.store import depends_on_corpus, validate_pretraining
from mcbert_ray.progress import Progress
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import RunLayout
from mcbert_ray.sweep.preflight import list_failed_trials

PIPELINE_STAGES = ("prepare", "search", "pretrain", "sweep")
RECORDED_PACKAGES = ("mcbert-ray", "torch", "ray", "tokenizers", "optuna", "pyarrow", "numpy")


def run_pipeline(
    experiment: Experiment, stages: Collection[str] = PIPELINE_STAGES, progress: Progress | None = None
) -> None:
    """Run the pending work of `stages`. Without `pretrain`, `sweep` uses the existing checkpoints."""
    with (
        raise_interrupt_on_sigterm(),
        progress or Progress() as progress,
        claim_run_directory(experiment),
        Lease(experiment.run, progress.log) as lease,
    ):
        experiment.run.delete_temporary_files()
        experiment = apply_stored_defaults(experiment)
        pending_stages = get_pending_stages(experiment, stages, progress)
        status_writer = StatusWriter(experiment.run, progress)
        try:
            status_writer.write_state("running")
            _run_stages(experiment, stages, pending_stages, progress, status_writer, lease)
        except BaseException as error:
            lease.validate_ownership()
            is_stopped = isinstance(error, StoppedError | KeyboardInterrupt)
            status_writer.write_state("stopped" if is_stopped else "failed", get_first_line(error))
            raise
        status_writer.write_state("finished")


def write_experiment_record(experiment: Experiment) -> None:
    """Store `experiment` in its run, with the versions of Python and of `RECORDED_PACKAGES`."""
    versions = {"python": platform.python_version()}
    versions |= {
        distribution.name: distribution.version
        for name in RECORDED_PACKAGES
        for distribution in importlib.metadata.distributions(name=name)
    }
    record = {"experiment": experiment.model_dump(mode="json"), "versions": versions}
    experiment.layout.experiment_file.write_record(record | {"synthetic": is_synthetic(experiment)})


def _run_stages(
    experiment: Experiment,
    requested_stages: Collection[str],
    pending_stages: list[str],
    progress: Progress,
    status_writer: StatusWriter,
    lease: Lease,
) -> None:
    failure_messages, stopped_error = [], None
    # The report labels stored work with the recorded settings, so a missing corpus is reproduced first.
    must_reproduce_corpus = "prepare" in pending_stages and depends_on_corpus(experiment)
    if not must_reproduce_corpus:
        write_experiment_record(experiment)
    if pending_stages:
        with connect_to_ray():
            from mcbert_ray.pipeline.supervisor import Supervisor

            supervisor = Supervisor(experiment, progress, status_writer, lease)
            if must_reproduce_corpus:
                supervisor.run_stages([pending_stages.pop(0)])
                _validate_reproduced_corpus(experiment)
                write_experiment_record(experiment)
            try:
                failure_messages = supervisor.run_stages(pending_stages)
            except StoppedError as error:
                stopped_error = error
    for line in format_search_summary(experiment):
        progress.log(line)
    if "sweep" in requested_stages and experiment.sweep:
        status_writer.write_state("running")  # the report reads the device hours from the status
        _write_results_and_report(experiment.run, progress)
        if failed_trials := list_failed_trials(experiment):
            failure_messages.append(
                f"{len(failed_trials)} trials failed (see trials.csv); run again to retry them"
            )
    elif not stopped_error and not failure_messages:
        progress.log(f"Done: {experiment.run}")
    if stopped_error or failure_messages:
        raise stopped_error or McbertError("; ".join(failure_messages))


def _validate_reproduced_corpus(experiment: Experiment) -> None:
    try:
        validate_pretraining(experiment)
    except McbertError:
        # Deleting the manifest lets the next invocation replace the mismatched corpus.
        experiment.layout.manifest_file.delete_file()
        raise


def _write_results_and_report(run: StoragePath, progress: Progress) -> None:
    from mcbert_ray.analysis.result_files import write_results
    from mcbert_ray.report.console import build_console_summary
    from mcbert_ray.report.page import write_report

    write_results(run)
    progress.log(build_console_summary(run))
    write_report([run])
    progress.log(f"Report: {RunLayout(run).report_file}")
