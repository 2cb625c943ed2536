import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mcbert_ray.errors import McbertError
from mcbert_ray.pipeline import lease
from mcbert_ray.pipeline.lease import Lease
from mcbert_ray.storage.path import StoragePath
from tests.command import wait_until


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr(lease, "HEARTBEAT_TIMEOUT_SECONDS", 1.5)
    return StoragePath.parse(tmp_path)


def test_held_lease_raises_with_owner_until_released(run):
    with (
        Lease(run, print),
        pytest.raises(McbertError, match=r"process \d+ on .* holds the lease on"),
        Lease(run, print),
    ):
        pass
    with Lease(run, pytest.fail):
        assert len((run / "drivers").list_files()) == 1


def test_lease_with_concurrent_drivers_is_acquired_exactly_once(run):
    barrier = threading.Barrier(3)

    def try_acquire_lease(_):
        barrier.wait()
        try:
            with Lease(run, print):
                barrier.wait(20)
                return True
        except McbertError:
            barrier.wait(20)
            return False

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(try_acquire_lease, range(3))) == 1


def test_lease_of_remote_driver_without_heartbeats_expires(run):
    lease_file, messages = run / "drivers" / "1-remote.json", []
    lease_file.write_record({"host": "remote", "pid": 7, "holding": True, "time": 0})
    with Lease(run, messages.append):
        assert "process 7 on remote" in messages[0] and not lease_file.exists()


def test_validate_ownership_raises_after_lease_file_is_deleted(run):
    def delete_file_and_detect_lease_loss():
        for lease_file in (run / "drivers").list_files()[:1]:
            lease_file.delete()
        try:
            held_lease.validate_ownership()
        except McbertError as error:
            return "another driver acquired the lease" in str(error)

    with Lease(run, print) as held_lease:
        assert wait_until(delete_file_and_detect_lease_loss, 5)
