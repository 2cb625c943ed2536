import os
import signal

import psutil
import pytest

from mcbert_ray.pretrain.callback import TrainerControl
from tests.command import wait_until


@pytest.fixture
def coordinator_module(start_local_ray):
    """Return the coordinator module, imported after Ray starts, since importing Ray reads the environment."""
    from mcbert_ray.pretrain.ray_train import coordinator

    return coordinator


def record_failures(
    coordinator_module, failure_count, is_fatal=False, is_connection_error=False, has_trained=False
):
    coordinator = coordinator_module.TrainingCoordinator()
    for _ in range(failure_count):
        failure = coordinator_module.WorkerFailure(
            0, "OSError: test", is_fatal, is_connection_error, has_trained
        )
        coordinator.record_failure("model", failure)
    return coordinator


@pytest.mark.parametrize(
    ("failure_fields", "failure_limit"),
    [({"is_fatal": True}, 1), ({"has_trained": True}, 3), ({"is_connection_error": True}, 8)],
)
def test_failure_limit_stops_only_failing_replica(coordinator_module, failure_fields, failure_limit):
    assert record_failures(coordinator_module, failure_limit - 1, **failure_fields).should_start("model")
    coordinator = record_failures(coordinator_module, failure_limit, **failure_fields)
    assert coordinator.pop_update("model").fatal_error.endswith("OSError: test")
    assert not coordinator.should_start("model") and coordinator.should_start("second_model")


def test_connection_error_after_training_is_always_retried(coordinator_module):
    coordinator = record_failures(coordinator_module, 20, is_connection_error=True, has_trained=True)
    assert coordinator.pop_update("model") == (None, "pre-training model restarts after OSError: test", None)
    assert coordinator.pop_update("model").retryable_error is None


def test_save_request_applies_once_and_stop_request_persists(coordinator_module):
    coordinator = coordinator_module.TrainingCoordinator()
    coordinator.request_save("model", request_id=1)
    coordinator.request_stop()
    assert coordinator.pop_control("second_model") == TrainerControl(should_save=False, should_stop=True)
    assert coordinator.pop_control("model") == TrainerControl(should_save=True, should_stop=True)
    assert coordinator.pop_control("model") == TrainerControl(should_save=False, should_stop=True)
    assert not coordinator.should_start("model")


def test_repeated_save_request_applies_once_per_request_id(coordinator_module):
    coordinator, should_save_flags = coordinator_module.TrainingCoordinator(), []
    for request_id in (1, 1, 2):
        coordinator.request_save("model", request_id)
        should_save_flags.append(coordinator.pop_control("model").should_save)
    assert should_save_flags == [True, False, True]


def test_actor_restarts_after_crash_and_exits_with_last_handle(coordinator_module):
    import ray

    def fetch_pid(handle):
        return ray.get(handle.__ray_call__.remote(lambda _: os.getpid()))

    handle = coordinator_module.start_coordinator()
    os.kill(initial_pid := fetch_pid(handle), signal.SIGKILL)
    assert ray.get(handle.should_start.remote("model"))
    restarted_pid = fetch_pid(handle)
    assert restarted_pid != initial_pid
    del handle
    wait_until(lambda: not psutil.pid_exists(restarted_pid), 30)
