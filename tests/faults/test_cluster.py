import time
from collections import defaultdict

import pytest

from mcbert_ray.pipeline.lease import HEARTBEAT_TIMEOUT_SECONDS
from tests.command import run_mcbert
from tests.faults.soak import SoakRunner
from tests.faults.testbed import start_testbed


def test_run_on_three_nodes_with_kills_matches_baseline():
    with start_testbed(node_count=3) as testbed:
        soak_runner = SoakRunner(testbed, step_count=120)
        unshared_storage_override = f"storage={testbed.node_local_directory}"
        with testbed.start_driver(*soak_runner.baseline_arguments, unshared_storage_override) as driver:
            assert driver.wait() == 1 and "does not share" in driver.output
        with testbed.start_driver(*soak_runner.baseline_arguments, "pretrain.workers=4") as driver:
            assert driver.wait() == 1 and "4 workers need 4 cores" in driver.output
        soak_runner.run_baseline()
        assert len({entry["node"] for entry in testbed.read_trace("baseline")}) == 2
        metric_history = (soak_runner.baseline_run / "pretraining" / "model" / "curve.json").read_record()
        assert metric_history["train"][-1]["loss_scale"] > 1
        assert "finished" in run_mcbert("status", soak_runner.baseline_run, env=testbed.environment)
        kills = [("pretrain", "worker"), ("pretrain", "node"), ("pretrain", "driver"), ("sweep", "worker")]
        assert soak_runner.run_with_kills(kills, seed=5) == kills
        assert soak_runner.assert_identical_results() == 12


def group_digests_by_step_and_row(trace):
    digests = defaultdict(set)
    for entry in trace:
        for row_index, digest in enumerate(entry["digests"], entry["first_row_index"]):
            digests[entry["step"], row_index].add(digest)
    return digests


@pytest.mark.slow
def test_elastic_training_resizes_with_cluster_and_keeps_batches():
    with start_testbed(node_count=1) as testbed:
        testbed.environment["MCBERT_MAX_CPUS"] = "3"
        with testbed.start_driver("pretrain", testbed.write_experiment("waiting", 20)) as driver:
            driver.wait_until(lambda: "waiting for the cluster to grow from 1 to 2" in driver.output)
            testbed.add_node()
            assert driver.wait() == 0, driver.output

        def read_worker_row_offsets():
            """Return the index of each worker's first row in the most recent batches."""
            return {entry["first_row_index"] for entry in testbed.read_trace("elastic")[-12:]}

        experiment_file = testbed.write_experiment("elastic", 5000, step_delay_seconds=0.1)
        overrides = ("pretrain.workers=[1, 3]", "pretrain.save_every_minutes=60")
        with testbed.start_driver("pretrain", experiment_file, *overrides) as driver:
            driver.wait_until(lambda: read_worker_row_offsets() == {0, 3})
            testbed.add_node()
            driver.wait_until(lambda: read_worker_row_offsets() == {0, 2, 4})
            trace = testbed.read_trace("elastic")
            assert min(entry["step"] for entry in trace if entry["first_row_index"] == 4) > 0
            for node in testbed.nodes[1:]:
                testbed.kill_node(node)
            kill_time = time.time()
            driver.wait_until(
                lambda: (
                    read_worker_row_offsets() == {0}
                    and testbed.read_trace("elastic")[-1]["time"] > kill_time + 1
                )
            )
            print(f"training resumed {time.time() - kill_time:.1f} s after the kills")
        elastic_digests = group_digests_by_step_and_row(testbed.read_trace("elastic"))
        step_count = max(step for step, _ in elastic_digests) + 1
        experiment_file = testbed.write_experiment("single", 5000, step_delay_seconds=0)
        overrides = ("pretrain.workers=1", f"pretrain.checkpoints={step_count}")
        with testbed.start_driver("pretrain", experiment_file, *overrides) as driver:
            assert driver.wait() == 0, driver.output
        assert len(elastic_digests) == step_count * 7
        assert elastic_digests == group_digests_by_step_and_row(testbed.read_trace("single"))


@pytest.mark.slow
def test_run_with_s3_outage_and_remote_driver_failure_matches_baseline():
    with start_testbed(node_count=2) as testbed:
        soak_runner = SoakRunner(testbed, step_count=160)
        soak_runner.run_baseline()
        # A separate TMPDIR hides this driver's local lock from the next driver, as on a remote host.
        (remote_directory := testbed.directory / "remote").mkdir()
        wrapper = ["env", f"TMPDIR={remote_directory}"]
        with testbed.start_driver(*soak_runner.faulty_arguments, wrapper=wrapper) as driver:
            driver.wait_until(lambda: testbed.read_latest_saved_step("faulty"))
            testbed.s3.is_unavailable = True
            time.sleep(60)
            testbed.s3.is_unavailable = False
            previous_step = testbed.read_latest_saved_step("faulty")
            driver.wait_until(lambda: testbed.read_latest_saved_step("faulty") > previous_step)
        start_time = time.monotonic()
        with testbed.start_driver(*soak_runner.faulty_arguments) as driver:
            driver.wait_until(lambda: "pre-train" in driver.output or "sweep" in driver.output)
            print(f"the next driver resumed after {time.monotonic() - start_time:.0f} s")
            assert time.monotonic() - start_time > HEARTBEAT_TIMEOUT_SECONDS
            assert driver.wait() == 0, driver.output
        soak_runner.assert_identical_results()
