"""The sweep on a real Ray cluster."""

import subprocess
import time
from collections import Counter
from itertools import product

import pytest

from mcbert_ray.checkpoints.index import list_expected_checkpoints
from mcbert_ray.cluster.allocation import ResourceAllocation
from mcbert_ray.errors import McbertError
from mcbert_ray.storage.path import StorageError
from mcbert_ray.sweep.preflight import is_sweep_complete, list_failed_trials
from tests.command import wait_until
from tests.sweep.fakes import (
    SweepHarness,
    create_silent_progress,
    get_status_text,
    get_trial_key,
    read_current_trials,
    simulate_score,
    simulate_search,
    write_fake_checkpoint,
)

LEARNING_RATES = [1e-5, 3e-5]


@pytest.fixture
def harness(tmp_path, start_local_ray):
    return SweepHarness(tmp_path)


def get_used_cpu_count():
    from mcbert_ray.cluster import nodes

    return nodes.get_used_device_count("CPU")


def count_stored_trials(experiment, status="done"):
    return Counter(
        get_trial_key(trial) for trial in read_current_trials(experiment.run) if trial.status == status
    )


def test_grid_runs_each_trial_once_on_reused_actors_and_extension_runs_only_new_trials(harness, capfd):
    initial_experiment = harness.create_experiment(tasks=["short", "long"])
    harness.run_sweep(initial_experiment)
    expected_counts = Counter(product("a", ["short", "long"], LEARNING_RATES, [16], range(2)))
    assert harness.count_trial_start_events() == count_stored_trials(initial_experiment) == expected_counts
    assert len(harness.read_process_ids()) <= 2
    assert harness.read_trial_start_events()[0].trial_key.task == "long"

    extended_experiment = harness.create_experiment(models="ab", tasks=["short", "long", "extra"], seeds=3)
    harness.run_sweep(extended_experiment)
    expected_counts = Counter(product("ab", ["short", "long", "extra"], LEARNING_RATES, [16], range(3)))
    assert harness.count_trial_start_events() == count_stored_trials(extended_experiment) == expected_counts
    assert all(
        trial.score == simulate_score(trial.settings)
        for trial in read_current_trials(extended_experiment.run)
    )
    assert is_sweep_complete(extended_experiment)
    assert capfd.readouterr() == ("", "")
    wait_until(lambda: get_used_cpu_count() == 0)


def test_race_completes_after_actor_crash_and_later_grid_reuses_its_trials(harness):
    paper_grid_overrides = {
        "learning_rates": [multiplier / 1e5 for multiplier in range(1, 9)],
        "batch_sizes": [16, 32],
        "seeds": 10,
    }
    race_experiment = harness.create_experiment(**paper_grid_overrides, search="race")
    harness.inject_fault("crash-once-1")
    harness.run_sweep(race_experiment)
    expected_counts = Counter(map(get_trial_key, simulate_search(race_experiment.sweep)))
    assert count_stored_trials(race_experiment) == expected_counts
    assert Counter(harness.count_trial_start_events().values()) == {1: 39, 2: 1}

    grid_experiment = harness.create_experiment(**paper_grid_overrides)
    harness.run_sweep(grid_experiment)
    assert len(count_stored_trials(grid_experiment)) == 160
    assert Counter(harness.count_trial_start_events().values()) == {1: 159, 2: 1}


def test_failed_trial_is_reported_without_score_and_retried_by_next_run(harness):
    experiment = harness.create_experiment(search="tpe", tpe={"trials": 6, "warmup": ["0%", "9%"]})
    fault_file = harness.inject_fault("fail-1")
    progress = harness.run_sweep(experiment)
    [failed_trial] = list_failed_trials(experiment)
    assert str(failed_trial).endswith("seed 1) failed: out of memory") and not failed_trial.scores
    assert progress.get_snapshot()["problems"] == [str(failed_trial)] and "1 failed" in get_status_text(
        progress
    )
    error_file = experiment.run / f"tune/{failed_trial.cell.name}/{failed_trial.id}/error.txt"
    assert b"Traceback" in error_file.read_bytes()
    assert not is_sweep_complete(experiment)

    fault_file.unlink()
    harness.run_sweep(experiment)
    assert is_sweep_complete(experiment) and not count_stored_trials(experiment, "failed")
    assert len(count_stored_trials(experiment)) == 7
    assert harness.count_trial_start_events() == count_stored_trials(experiment) + Counter(
        [get_trial_key(failed_trial)]
    )


def test_sweep_starts_on_complete_checkpoints_and_releases_devices_to_pretraining(harness):
    experiment = harness.create_experiment(models="ab", write_checkpoints=False)
    progress = create_silent_progress()
    first_checkpoint, second_checkpoint = list_expected_checkpoints(experiment)
    allocation = ResourceAllocation("CPU", 2, reserved_device_count=2, has_pending_checkpoints=True)
    with harness.run_sweep_in_background(experiment, allocation, progress) as sweep_future:
        wait_until(lambda: get_status_text(progress) == "waiting for a checkpoint")
        write_fake_checkpoint(first_checkpoint)
        wait_until(lambda: get_status_text(progress) == "waiting for a CPU")
        start_cpu_seconds = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - start_cpu_seconds < 0.25 and not harness.count_trial_start_events()

        hang_file = harness.inject_fault("hang-1")
        allocation.reserved_device_count = 1
        wait_until(lambda: len(harness.read_trial_start_events()) == 3)
        allocation.reserved_device_count = 2
        wait_until(lambda: get_status_text(progress) == "waiting for a CPU" and get_used_cpu_count() == 0)

        hang_file.unlink()
        write_fake_checkpoint(second_checkpoint)
        allocation.reserved_device_count, allocation.has_pending_checkpoints = 0, False
        sweep_future.result(60)
    assert is_sweep_complete(experiment)
    assert Counter(harness.count_trial_start_events().values()) == {1: 7, 2: 1}


def test_idle_actors_release_devices_until_next_checkpoint(harness, monkeypatch):
    monkeypatch.setattr("mcbert_ray.sweep.ray_tune.ray_internal.actor_pool.IDLE_TIMEOUT_SECONDS", 0.2)
    experiment = harness.create_experiment(models="ab", write_checkpoints=False)
    allocation = ResourceAllocation("CPU", 1, has_pending_checkpoints=True)
    with harness.run_sweep_in_background(experiment, allocation) as sweep_future:
        for checkpoint_count, checkpoint in enumerate(list_expected_checkpoints(experiment), start=1):
            write_fake_checkpoint(checkpoint)
            wait_until(
                lambda checkpoint_count=checkpoint_count: (
                    len(harness.read_trial_start_events()) == 4 * checkpoint_count
                    and get_used_cpu_count() == 0
                )
            )
        sweep_future.result(60)
    assert is_sweep_complete(experiment) and len(harness.read_process_ids()) == 2


def test_stop_kills_running_trials_within_seconds_and_keeps_completed_trials(harness):
    experiment, allocation = harness.create_experiment(), ResourceAllocation("CPU", 2)
    harness.inject_fault("hang-1")
    with harness.run_sweep_in_background(experiment, allocation) as sweep_future:
        wait_until(lambda: len(harness.read_trial_start_events()) == 4)
        allocation.stop_event.set()
        sweep_future.result(5)
    process_ids = ",".join(map(str, harness.read_process_ids()))
    wait_until(
        lambda: not subprocess.run(["ps", "-o", "pid=", "-p", process_ids], capture_output=True).stdout, 10
    )
    assert count_stored_trials(experiment) == Counter(product("a", ["short"], LEARNING_RATES, [16], [0]))


def test_trials_are_not_bound_to_nodes_that_never_start(harness):
    """The allocation includes 100 CPUs on nodes that never start, and pre-training requests CPUs late."""
    import ray

    def list_placement_group_ids():
        return {
            group_id
            for group_id, group in ray.util.placement_group_table().items()
            if group["state"] != "REMOVED"
        }

    initial_group_ids, cpu_count = list_placement_group_ids(), int(ray.cluster_resources()["CPU"])
    experiment, progress = harness.create_experiment(seeds=cpu_count + 4), create_silent_progress()
    allocation = ResourceAllocation("CPU", cpu_count + 100, reserved_device_count=cpu_count)
    with harness.run_sweep_in_background(experiment, allocation, progress) as sweep_future:
        wait_until(lambda: get_status_text(progress) == "waiting for a CPU")
        time.sleep(0.5)
        assert get_used_cpu_count() == 0
        pretraining_group = ray.util.placement_group([{"CPU": cpu_count - 1}])
        ray.get(pretraining_group.ready())
        allocation.reserved_device_count = cpu_count - 1
        sweep_future.result(60)
        ray.util.remove_placement_group(pretraining_group)
    assert is_sweep_complete(experiment) and set(harness.count_trial_start_events().values()) == {1}
    wait_until(lambda: list_placement_group_ids() <= initial_group_ids)


def test_storage_error_ends_sweep_and_names_file(harness):
    experiment = harness.create_experiment()
    (experiment.run / "tune").write_bytes(b"a file where the directory should be")
    with pytest.raises(StorageError, match=r"cannot write .*/tune/"):
        harness.run_sweep(experiment, ResourceAllocation("CPU", 1))
    assert len(harness.read_trial_start_events()) == 1


@pytest.mark.slow
def test_trial_that_always_crashes_its_actor_fails_while_remaining_trials_complete(harness):
    experiment = harness.create_experiment(learning_rates=[1e-5], seeds=3)
    harness.inject_fault("crash-1")
    harness.run_sweep(experiment)
    [failed_trial] = list_failed_trials(experiment)
    assert "the worker died 5 times" in failed_trial.error
    assert (
        sorted(harness.count_trial_start_events().values()) == [1, 1, 5]
        and len(count_stored_trials(experiment)) == 2
    )


@pytest.mark.slow
def test_repeated_startup_failure_ends_sweep_with_actor_error(harness):
    experiment = harness.create_experiment()
    harness.inject_fault("fail-startup")
    with pytest.raises(
        McbertError, match=r"worker startup failed 5 consecutive times: the driver is too old$"
    ):
        harness.run_sweep(experiment, ResourceAllocation("CPU", 1))
    assert not read_current_trials(experiment.run)
