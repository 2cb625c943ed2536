"""The sweep on several nodes and a mock S3, with node and driver failures. The GPUs are logical."""

import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest

from mcbert_ray.cluster.allocation import ResourceAllocation
from mcbert_ray.sweep.preflight import is_sweep_complete
from tests.command import have_processes_exited, wait_until
from tests.s3 import run_s3_server
from tests.sweep.fakes import DEFAULT_CELL, SweepHarness, get_trial_key, read_current_trials

pytestmark = pytest.mark.slow


@pytest.fixture
def bucket_uri():
    with run_s3_server() as s3:
        yield str(s3.create_bucket())


@pytest.fixture
def gpu_nodes(start_local_ray, bucket_uri):
    """Yield two new nodes with one GPU each, which inherit the S3 endpoint from `bucket_uri`."""
    import ray
    from ray._private.node import Node  # noqa: PLC2701
    from ray._private.parameter import RayParams  # noqa: PLC2701

    def start_node():
        addresses = {"gcs_address": ray.get_runtime_context().gcs_address, "node_ip_address": "127.0.0.1"}
        ports = {
            "node_manager_port": 0,
            "min_worker_port": 0,
            "max_worker_port": 0,
            "dashboard_agent_listen_port": 0,
        }
        resources = {"num_cpus": 0, "num_gpus": 1, "object_store_memory": 10**8}
        return Node(RayParams(**addresses, **ports, **resources), shutdown_at_exit=False, spawn_reaper=False)

    nodes = [start_node(), start_node()]
    wait_until(lambda: ray.cluster_resources().get("GPU") == 2)
    yield nodes
    for node in nodes:
        node.kill_all_processes(check_alive=False, allow_graceful=True)
    wait_until(lambda: "GPU" not in ray.cluster_resources())


def test_sweep_shares_gpus_stores_on_s3_and_completes_after_node_failure(tmp_path, bucket_uri, gpu_nodes):
    from mcbert_ray.cluster import nodes
    from mcbert_ray.sweep.ray_tune.result_grids import load_result_grids

    harness, allocation = (
        SweepHarness(tmp_path, bucket_uri),
        ResourceAllocation("GPU", 2, reserved_device_count=1),
    )
    experiment = harness.create_experiment(batch_sizes=[16, 32], seeds=3, runs_per_gpu=2)
    hang_file = harness.inject_fault("hang-1")

    def count_hanging_trials():
        return sum(
            start_count for key, start_count in harness.count_trial_start_events().items() if key.seed == 1
        )

    with harness.run_sweep_in_background(experiment, allocation) as sweep_future:
        wait_until(lambda: count_hanging_trials() == 2)
        wait_until(lambda: nodes.get_used_device_count("GPU") == 1)
        allocation.reserved_device_count = 0
        wait_until(lambda: count_hanging_trials() == 4)
        engine_processes = list(map(psutil.Process, harness.read_process_ids()))
        assert len(engine_processes) == 2  # one process per GPU
        gpu_nodes[0].kill_all_processes(check_alive=False)
        # A worker process exits shortly after its raylet, and could otherwise still complete its trials.
        wait_until(lambda: any(have_processes_exited([process]) for process in engine_processes))
        hang_file.unlink()
        sweep_future.result(120)
    assert is_sweep_complete(experiment)
    trials = read_current_trials(experiment.run)
    assert len(trials) == 12 and {(trial.device, trial.runs_per_device) for trial in trials} == {("GPU", 2)}
    repeated_start_counts = harness.count_trial_start_events() - Counter(map(get_trial_key, trials))
    assert {key.seed for key in repeated_start_counts} == {1} and repeated_start_counts.total() == 2
    assert load_result_grids(experiment.run)[DEFAULT_CELL.name].num_terminated == 12


def test_gpu_process_restarts_after_crash_and_reports_trial_errors(tmp_path, gpu_nodes):
    harness = SweepHarness(tmp_path)
    experiment = harness.create_experiment(seeds=3, runs_per_gpu=3)
    harness.inject_fault("crash-once-1")
    harness.inject_fault("fail-2")
    harness.run_sweep(experiment, ResourceAllocation("GPU", 1))
    status_counts = Counter((trial.status, trial.error) for trial in read_current_trials(experiment.run))
    assert status_counts == {("done", ""): 4, ("failed", "out of memory"): 2}
    assert len(harness.read_process_ids()) == 2


def test_killed_driver_releases_actors_and_rerun_repeats_only_unfinished_trials(tmp_path, start_local_ray):
    import ray

    from mcbert_ray.cluster import nodes

    script = """
import pathlib, sys
from mcbert_ray.cluster.connection import connect_to_ray
from tests.sweep.fakes import SweepHarness
harness = SweepHarness(pathlib.Path(sys.argv[1]))
with connect_to_ray():
    harness.run_sweep(harness.create_experiment(seeds=3))
"""
    harness = SweepHarness(tmp_path)
    environment = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    hang_file = harness.inject_fault("hang-1")
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], env=environment, cwd=Path(__file__).parents[2]
    ) as driver:
        try:
            wait_until(lambda: len(harness.read_trial_start_events()) == 4)
        finally:
            driver.send_signal(signal.SIGKILL)
    wait_until(lambda: nodes.get_used_device_count("CPU") == 0)
    hang_file.unlink()
    experiment = harness.create_experiment(seeds=3)
    harness.run_sweep(experiment)
    assert is_sweep_complete(experiment)
    seed_start_counts = sorted(
        (key.seed, start_count) for key, start_count in harness.count_trial_start_events().items()
    )
    assert seed_start_counts == [(0, 1), (0, 1), (1, 2), (1, 2), (2, 1), (2, 1)]
