"""Writing report.html with its tables and plots, which are cached until a run changes."""

from collections.abc import Sequence
from typing import Any

from mcbert_ray.analysis.output_cache import REPORT_DIRECTORY_NAME, OutputCache
from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.storage.fingerprint import compute_fingerprint
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import RunLayout


def write_report(
    run_directories: Sequence[StoragePath], output_directory: StoragePath | None = None
) -> StoragePath:
    """Write one report on all `run_directories`, and return the path of report.html.

    An up-to-date report is not rewritten. `output_directory` defaults to the first run's directory.
    """
    runs = [StoredRun.from_directory(directory) for directory in dict.fromkeys(run_directories)]
    input_fingerprint = compute_fingerprint([_get_cache_inputs(run) for run in runs])
    cache = OutputCache(output_directory or run_directories[0], "page", input_fingerprint)
    page_file = RunLayout(cache.directory).report_file
    if cache.read_if_current() is None:
        from mcbert_ray.report.render import render_report  # Matplotlib takes half a second to import

        html, attachments = render_report(runs)
        contents_by_path = {
            f"{REPORT_DIRECTORY_NAME}/{file_name}": content for file_name, content in attachments.items()
        }
        cache.write_files(contents_by_path | {page_file.name: html.encode()})
    return page_file


def _get_cache_inputs(run: StoredRun) -> list[Any]:
    task_records = {task: vars(record) for task, record in run.task_records.items()}
    return [
        run.directory.name,
        run.fingerprint,
        run.pretrain_curves,
        run.device_hours,
        task_records,
        run.truncated_counts,
    ]
