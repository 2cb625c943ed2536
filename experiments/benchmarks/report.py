"""Time `mcbert report` on the paper's 23,040 trials, each with ten epochs of full predictions.

    python -m experiments.benchmarks.report [DIRECTORY]

The trials are simulated. The first call writes the run to DIRECTORY, and later calls reuse it.
"""

import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from experiments.benchmarks.intervals import TASK_STATISTICS
from mcbert_ray.config.sweep import SweepProtocol
from mcbert_ray.sweep.queries import list_cells
from mcbert_ray.sweep.store import write_cell
from tests.analysis.run_fixtures import (
    PAPER_BUDGETS,
    PAPER_MODELS,
    create_recorded_run,
    simulate_cell,
    store_task,
    write_curve,
)


def write_trials(run: Path) -> None:
    """Write simulated trials to `run`. A task's cells share predictions; the report's time is unaffected."""
    grid_config = SweepProtocol().model_dump(include={"learning_rates", "batch_sizes", "seeds", "epochs"})
    experiment = create_recorded_run(run, budgets=PAPER_BUDGETS, synthetic=True, **grid_config)
    cells_by_task = defaultdict(list)
    for cell in list_cells(experiment):
        cells_by_task[cell.task].append(cell)
    for task_name, (row_count, _) in TASK_STATISTICS.items():
        simulated_trials = simulate_cell(
            experiment, cells_by_task[task_name][0], store_task(experiment.run, task_name, row_count)
        )
        for cell in cells_by_task[task_name]:
            cell_trials = [
                (replace(trial, cell=cell, flops=float(cell.budget)), predictions)
                for trial, predictions in simulated_trials
            ]
            write_cell(experiment.run, cell_trials)
    for model_name in PAPER_MODELS:
        write_curve(experiment.run, model_name, point_count=1000)


def time_report(run: Path) -> float:
    """Return the duration of `mcbert report` on `run`, in seconds."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "mcbert_ray", "report", run], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        run = Path(sys.argv[1] if sys.argv[1:] else temporary_directory) / "simulated"
        if not (run / "pretraining").exists():
            write_trials(run)
        for file_name in ("scores.csv", "report.html"):
            (run / file_name).unlink(missing_ok=True)
        uncached_seconds, cached_seconds = time_report(run), time_report(run)
        trial_count = len((run / "trials.csv").read_text().splitlines()) - 1
        print(f"{trial_count:,} trials: {uncached_seconds:.1f} s, and {cached_seconds:.1f} s when up to date")
        print(f"peak memory {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20:.1f} GiB")
        print(f"report.html {(run / 'report.html').stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
