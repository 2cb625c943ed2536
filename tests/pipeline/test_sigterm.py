"""SIGTERM saves a resume state and ends the run within `MAX_EXIT_SECONDS`, for any set of recipients."""

import contextlib
import os
import signal
import sys
import threading
import time
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

from tests.command import McbertProcess, have_processes_exited, run_mcbert, wait_until, write_experiment
from tests.support import create_small_experiment

MAX_EXIT_SECONDS = 30  # Ray waits 60 s for a cluster that has died


@contextlib.contextmanager
def start_training(directory):
    experiment_file = write_experiment(directory, create_small_experiment(directory, "roberta"))
    status_file = directory / "small" / "status.json"
    with McbertProcess("pretrain", experiment_file, "pretrain.steps=1000000", "pretrain.workers=1") as driver:
        driver.wait_until(lambda: status_file.exists() and "tokens/s" in status_file.read_text())
        yield driver, psutil.Process(driver.process.pid).children(recursive=True)


def send_signal(processes, signal_number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


def assert_run_stopped(driver, child_processes, run_directory):
    start_time = time.monotonic()
    assert driver.wait(MAX_EXIT_SECONDS) == 130, driver.output
    print(f"exited after {time.monotonic() - start_time:.1f} s")
    assert "Run the same command again" in driver.output and "Traceback" not in driver.output
    assert "stopped" in run_mcbert("status", run_directory)
    wait_until(lambda: have_processes_exited(child_processes), 10)


@pytest.mark.skipif(sys.platform != "linux", reason="Ray's processes block SIGTERM only on Linux")
def test_sigterm_to_every_process_saves_resume_state(tmp_path):
    with start_training(tmp_path) as (driver, child_processes):
        os.killpg(driver.process.pid, signal.SIGTERM)  # `timeout` signals the process group
        send_signal(child_processes, signal.SIGTERM)  # Slurm signals every process
        wait_until(lambda: "Stopping" in driver.output)
        driver.process.terminate()
        assert_run_stopped(driver, child_processes, tmp_path / "small")
    assert list(tmp_path.glob("small/pretraining/model/resume/step-*.safetensors"))


@pytest.mark.slow
def test_sigterm_after_coordinator_restart_saves_resume_state(tmp_path):
    with start_training(tmp_path) as (driver, child_processes):

        def find_actor_processes(class_name):
            processes = psutil.process_iter(["cmdline"])
            return [
                process
                for process in processes
                if process in child_processes and f"ray::{class_name}" in "".join(process.info["cmdline"])
            ]

        [worker], [coordinator] = map(find_actor_processes, ("RayTrainWorker", "TrainingCoordinator"))
        worker.suspend()  # the restarted coordinator must receive no status from the worker
        coordinator.kill()
        driver.process.terminate()
        time.sleep(8)
        worker.resume()
        assert_run_stopped(driver, child_processes, tmp_path / "small")
    assert list(tmp_path.glob("small/pretraining/model/resume/step-*.safetensors"))


def test_sigterm_exits_within_timeout_if_ray_has_died(tmp_path):
    with start_training(tmp_path) as (driver, child_processes):
        send_signal(child_processes, signal.SIGKILL)
        driver.process.terminate()
        assert_run_stopped(driver, child_processes, tmp_path / "small")


def test_interrupt_waits_for_slow_save(monkeypatch):
    """Saving 1.5 GB at 10 MB/s takes 150 s. The test runs the supervisor's clock 100 times faster."""
    from mcbert_ray.pipeline import supervisor

    real_wait, saved_event = supervisor.wait, threading.Event()
    monkeypatch.setattr(
        supervisor,
        "wait",
        lambda futures, timeout_seconds, *options: real_wait(futures, timeout_seconds / 100, *options),
    )
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: 100 * time.monotonic()))
    monkeypatch.setattr(supervisor, "nodes", Mock())
    monkeypatch.setattr(supervisor, "has_cluster_ended", lambda: False, raising=False)
    stage_supervisor = supervisor.Supervisor(SimpleNamespace(device="cpu", run=None), Mock(), Mock(), Mock())
    monkeypatch.setattr(stage_supervisor, "_poll_cluster", Mock(side_effect=KeyboardInterrupt))

    def simulate_slow_save():
        stage_supervisor._allocation.stop_event.wait()
        time.sleep(1.5)
        saved_event.set()

    with pytest.raises(KeyboardInterrupt):
        stage_supervisor._run_until_done(simulate_slow_save)
    assert saved_event.is_set()
