"""Time every command and Python call, at two input sizes, on a local disk and on S3 (moto).

    python -m experiments.benchmarks.interfaces TEXT_DIRECTORY GLUE_DIRECTORY

The larger input has ten times as many text files, steps and trials. `ray job submit` needs a Ray head node,
which listens on every interface, so run this script where only the loopback interface exists.
"""

import argparse
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

from mcbert_ray.storage.path import StoragePath
from tests.clusters.cluster_fixtures import BIN_DIRECTORY, read_ray_environment, require_loopback_only
from tests.command import kill_process_tree, wait_until, write_experiment
from tests.s3 import run_s3_server

MCBERT_COMMAND = [sys.executable, "-m", "mcbert_ray"]
SCALE_FACTORS = (1, 10)


def create_config(
    text_directory: Path, glue_directory: Path, storage_directory: StoragePath, scale_factor: int
) -> dict[str, object]:
    return {
        "name": f"times{scale_factor}",
        "storage": str(storage_directory),
        "corpus": {
            "sources": [{"path": str(text_directory), "max_files": 2 * scale_factor}],
            "vocab_size": 3000,
            "sequence_length": 48,
        },
        "pretrain": {"size": {"layers": 2, "width": 48}, "steps": 30 * scale_factor, "batch_size": 24},
        "models": {"electra": {"objective": "electra"}},
        "sweep": {
            "data": str(glue_directory),
            "tasks": ["cola"],
            "learning_rates": 3e-4,
            "batch_sizes": 128,
            "epochs": 1,
            "seeds": 2 * scale_factor,
        },
    }


def get_local_commands(experiment_file: Path, run: StoragePath) -> dict[str, list[object]]:
    def get_python_command(code: str) -> list[object]:
        return [sys.executable, "-c", f"import mcbert_ray; {code}"]

    return {
        "--help": [*MCBERT_COMMAND, "--help"],
        **{
            name: [*MCBERT_COMMAND, name, experiment_file]
            for name in ("plan", "prepare", "pretrain", "sweep")
        },
        "run, up to date": [*MCBERT_COMMAND, "run", experiment_file],
        "mcbert_ray.run, up to date": get_python_command(f"mcbert_ray.run({str(experiment_file)!r})"),
        **{name: [*MCBERT_COMMAND, name, run] for name in ("status", "report", "export")},
        "submission": [*MCBERT_COMMAND, "submission", run, "--partial"],
        "load_results": get_python_command(f"assert len(mcbert_ray.load_results({str(run)!r}).trials)"),
    }


def get_job_commands(experiment_file: Path, run: StoragePath) -> dict[str, list[object]]:
    submit_command = [BIN_DIRECTORY / "ray", "job", "submit", "--working-dir", experiment_file.parent, "--"]
    return {
        "ray job submit, every stage": [
            *submit_command,
            *MCBERT_COMMAND,
            "run",
            experiment_file.name,
            f"name={run.name}-job",
        ]
    }


@contextmanager
def run_ray_head():
    os.environ.update(read_ray_environment(), RAY_AUTH_TOKEN=secrets.token_hex(32))
    head_process = subprocess.Popen(
        [BIN_DIRECTORY / "ray", "start", "--head", "--block"], stdout=subprocess.DEVNULL
    )
    try:
        wait_until(
            lambda: (
                not subprocess.run([BIN_DIRECTORY / "ray", "job", "list"], capture_output=True).returncode
            ),
            60,
        )
        yield
    finally:
        kill_process_tree(head_process)


def time_command(command: list[object]) -> float:
    """Return the duration of `command` in seconds. If it fails, exit with its output."""
    start_time = time.perf_counter()
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stdout + process.stderr)
    return time.perf_counter() - start_time


def print_durations(get_commands, experiment_paths: list[tuple[Path, StoragePath]]) -> None:
    """Time the commands of `get_commands` for each experiment file and run in `experiment_paths`."""
    seconds_by_command = defaultdict(list)
    for experiment_file, run in experiment_paths:
        for command_name, command in get_commands(experiment_file, run).items():
            seconds_by_command[command_name].append(time_command(command))
    for command_name, durations in seconds_by_command.items():
        print(f"{command_name:30}", *(f"{elapsed_seconds:9.1f}" for elapsed_seconds in durations), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text_directory", type=Path)
    parser.add_argument("glue_directory", type=Path)
    arguments, experiment_paths = parser.parse_args(), []
    require_loopback_only()
    with tempfile.TemporaryDirectory() as temporary_directory, run_s3_server() as s3_server:
        for storage_directory in (StoragePath.parse(temporary_directory), s3_server.create_bucket()):
            for scale_factor in SCALE_FACTORS:
                config = create_config(
                    arguments.text_directory.resolve(),
                    arguments.glue_directory.resolve(),
                    storage_directory,
                    scale_factor,
                )
                experiment_file = write_experiment(Path(tempfile.mkdtemp(dir=temporary_directory)), config)
                experiment_paths.append((experiment_file, storage_directory / f"times{scale_factor}"))
        print(f"{'seconds':30}", *(f"{heading:>9}" for heading in ("disk", "disk x10", "S3", "S3 x10")))
        print_durations(get_local_commands, experiment_paths)
        with run_ray_head():
            print_durations(get_job_commands, experiment_paths)


if __name__ == "__main__":
    main()
