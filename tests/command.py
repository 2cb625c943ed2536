"""The `mcbert` command in a subprocess."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time

import psutil
import yaml

from tests.conftest import SUBPROCESS_ENVIRONMENT


def wait_until(condition, timeout_seconds=180):
    """Poll `condition` for up to `timeout_seconds`, and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (condition_value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} s"
        time.sleep(0.05)
    return condition_value


def write_experiment(directory, settings):
    experiment_file = directory / "experiment.yaml"
    experiment_file.write_text(yaml.safe_dump(settings, sort_keys=False))
    return experiment_file


class McbertProcess:
    """Runs `mcbert *arguments` in a new session, prefixed by the optional `wrapper` command."""

    def __init__(self, *arguments, wrapper=(), env=SUBPROCESS_ENVIRONMENT, cwd=None):
        self._output_file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*wrapper, sys.executable, "-m", "mcbert_ray", *map(str, arguments)],
            stdout=self._output_file,
            stderr=subprocess.STDOUT,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._output_file.close()

    @property
    def output(self):
        return os.pread(self._output_file.fileno(), 10**7, 0).decode()

    def wait(self, timeout_seconds=400):
        return self.process.wait(timeout_seconds)

    def wait_until(self, condition, timeout_seconds=180):
        """Return the first truthy result of `condition`. Fail on a timeout, or if the process exits."""

        def evaluate_condition():
            assert self.process.poll() is None, self.output
            return condition()

        return wait_until(evaluate_condition, timeout_seconds)

    def kill(self):
        kill_process_tree(self.process)


def kill_process_tree(process):
    """Kill `process` and its descendants. Ray's workers leave the process group, so `killpg` misses them."""
    if process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        process.send_signal(signal.SIGKILL)
        process.wait()


def have_processes_exited(processes):
    return all(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in processes)


def run_mcbert(*arguments, exit_status=0, **options):
    """Run `mcbert *arguments`, assert that it exits with `exit_status`, and return its output."""
    with McbertProcess(*arguments, **options) as process:
        assert process.wait() == exit_status, process.output
        return process.output
