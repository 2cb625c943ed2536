"""Writing and reading a run's CSV files, which are cached until its trials or health change."""

from mcbert_ray.analysis.aggregation import analyze_run
from mcbert_ray.analysis.dataframes import (
    COLUMNS_BY_TABLE_NAME,
    ResultFrames,
    build_result_frames,
    parse_csv,
    serialize_csv,
)
from mcbert_ray.analysis.health import read_unhealthy_cells
from mcbert_ray.analysis.output_cache import OutputCache
from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.storage.fingerprint import compute_fingerprint
from mcbert_ray.storage.path import StoragePath


def write_results(run_directory: StoragePath) -> None:
    """Write trials.csv, scores.csv, means.csv and comparisons.csv to `run_directory`, unless up to date."""
    run = StoredRun.from_directory(run_directory)
    cache = _open_cache(run)
    if cache.read_if_current() is None:
        cache.write_files(_build_csv_files(run))


def read_result_frames(run: StoredRun) -> ResultFrames:
    """Return the tables that `write_results` wrote for `run`, recomputed in memory if stale."""
    csv_by_file_name = _open_cache(run).read_if_current() or _build_csv_files(run)
    return ResultFrames(
        **{
            table_name: parse_csv(csv_by_file_name[f"{table_name}.csv"])
            for table_name in COLUMNS_BY_TABLE_NAME
        }
    )


def _open_cache(run: StoredRun) -> OutputCache:
    health_by_path = {cell.path: health for cell, health in read_unhealthy_cells(run).items()}
    return OutputCache(run.directory, "results", compute_fingerprint([run.fingerprint, health_by_path]))


def _build_csv_files(run: StoredRun) -> dict[str, bytes]:
    frames = build_result_frames(analyze_run(run), run.task_names)
    return {f"{table_name}.csv": serialize_csv(frame) for table_name, frame in vars(frames).items()}
