import os
import subprocess
import sys
import threading

import pytest

from mcbert_ray.storage.path import StorageError, StoragePath
from tests.conftest import skip_unless_ci
from tests.s3 import run_s3_server
from tests.support import assert_identical_weights, create_small_experiment, prepare_plan, train_without_ray


def test_newer_or_corrupted_record_raises_with_file_name(tmp_path):
    record_file = StoragePath.parse(tmp_path) / "record.json"
    for content, expected_message in ((b'{"format": 99}', "newer mcbert-ray"), (b'{"form', "is corrupted")):
        record_file.write_bytes(content)
        with pytest.raises(StorageError, match=f"record.json .*{expected_message}"):
            record_file.read_record()


def test_write_retries_s3_outage_but_not_missing_bucket():
    with run_s3_server() as s3:
        s3_file = s3.create_bucket() / "file"
        s3_file.write_bytes(b"before")
        s3.is_unavailable = True
        threading.Timer(4, lambda: setattr(s3, "is_unavailable", False)).start()
        s3_file.write_bytes(b"after")
        assert s3_file.read_bytes() == b"after"
        with pytest.raises(StorageError, match="s3://no-such-bucket/file"):
            StoragePath.parse("s3://no-such-bucket/file").write_bytes(b"")


@pytest.fixture
def small_disk_directory(tmp_path):
    (mount_point := tmp_path / "mount_point").mkdir()
    if (
        sys.platform != "linux"
        or subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=4m", "small", mount_point], capture_output=True
        ).returncode
    ):
        skip_unless_ci("needs permission to mount a tmpfs")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


def test_training_on_full_disk_raises_and_resumes_with_same_weights(small_disk_directory, tmp_path):
    overrides = ("pretrain.steps=20", "pretrain.checkpoints=[10, 20]")
    train_without_ray(
        baseline_plan := prepare_plan(create_small_experiment(tmp_path / "baseline"), *overrides)
    )
    train_without_ray(
        plan := prepare_plan(create_small_experiment(small_disk_directory), *overrides), stop_step=10
    )
    disk_stats = os.statvfs(small_disk_directory)
    (small_disk_directory / "padding").write_bytes(bytes(disk_stats.f_bavail * disk_stats.f_frsize - 30_000))
    with pytest.raises(
        StorageError, match=f"cannot write {small_disk_directory}/.*: No space left on device"
    ):
        train_without_ray(plan)
    assert [checkpoint.is_complete() for checkpoint in plan.checkpoints] == [True, False]
    assert not list(small_disk_directory.rglob("*.partial"))
    (small_disk_directory / "padding").unlink()
    assert train_without_ray(plan)[0]["step"] == 10
    assert_identical_weights(baseline_plan.checkpoints[1].directory, plan.checkpoints[1].directory)
