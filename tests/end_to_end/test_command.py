import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.command import McbertProcess, have_processes_exited, run_mcbert, wait_until, write_experiment
from tests.end_to_end.examples import add_sweep
from tests.support import create_small_experiment, prepare_plan, train_without_ray

PRINT_HEAVY_IMPORTS_SCRIPT = """
import sys
from mcbert_ray import cli
cli.app(sys.argv[1:], standalone_mode=False)
print(sorted({"ray", "torch"} & set(sys.modules)))
"""


@pytest.fixture
def experiment_file(tmp_path):
    return write_experiment(tmp_path, add_sweep(create_small_experiment(tmp_path), tmp_path))


def test_help_plan_status_and_finished_stage_import_neither_ray_nor_torch(tmp_path, experiment_file):
    train_without_ray(prepare_plan(experiment_file))
    for arguments in (
        ["--help"],
        ["plan", "paper"],
        ["pretrain", experiment_file],
        ["status", tmp_path / "small"],
    ):
        output = subprocess.check_output(
            [sys.executable, "-c", PRINT_HEAVY_IMPORTS_SCRIPT, *arguments], cwd=tmp_path, text=True
        )
        assert output.endswith("[]\n"), arguments


def test_plan_of_paper_preset_prints_steps_and_stores_nothing(tmp_path):
    output = run_mcbert("plan", "paper", "sweep.search=grid", "price_per_gpu_hour=2", cwd=tmp_path)
    for expected_text in (
        "765,349",
        "582,601",
        "546,669",
        "30,614",
        "23,304",
        "21,867",
        "110.62M",
        "23,040 trials",
    ):
        assert expected_text in output
    assert "at $2 an hour" in output and "assumed, not measured" in output
    assert list(tmp_path.iterdir()) == []


def test_plan_with_measure_prints_measured_time(experiment_file):
    output = run_mcbert("plan", experiment_file, "--measure")
    assert "measured on one core" in output and "time: about 0:0" in output


def test_sigint_saves_state_terminates_children_and_prints_resume_hint(tmp_path, experiment_file):
    with McbertProcess("run", experiment_file, "pretrain.steps=1000000") as driver:
        driver.wait_until(
            lambda: (
                "tokens/s"
                in "".join(status_file.read_text() for status_file in tmp_path.glob("small/status.json"))
            )
        )
        assert "running on" in run_mcbert("status", tmp_path / "small")
        assert "holds the lease on" in run_mcbert("run", experiment_file, exit_status=1)
        child_processes, start_time = (
            psutil.Process(driver.process.pid).children(recursive=True),
            time.monotonic(),
        )
        os.killpg(driver.process.pid, signal.SIGINT)
        assert driver.wait(60) == 130
        print(f"stopped in {time.monotonic() - start_time:.1f} s")
        assert "Run the same command again" in driver.output and "Traceback" not in driver.output
    assert wait_until(lambda: have_processes_exited(child_processes), 10)
    assert list(tmp_path.rglob("step-*.safetensors"))
    assert "stopped" in run_mcbert("status", tmp_path / "small")
