"""The cluster files' settings and scripts that speed up the detection of a node failure."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest
from ray._raylet import GcsClient  # noqa: PLC2701
from ray.core.generated.gcs_pb2 import GcsNodeInfo

from tests.clusters.cluster_fixtures import (
    BIN_DIRECTORY,
    CLUSTERS_DIRECTORY,
    TINY_DEMO_OVERRIDES,
    FakeInstanceMetadata,
    run_http_server,
)
from tests.command import wait_until

pytestmark = pytest.mark.slow


@contextmanager
def start_process(*command):
    environment = os.environ | {"PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}"}
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def test_spot_notice_triggers_pretraining_save(zero_cpu_cluster, tmp_path):
    worker_node, metadata_service = zero_cpu_cluster.add_node(), FakeInstanceMetadata()
    overrides = [
        *TINY_DEMO_OVERRIDES,
        "pretrain.steps=1000000",
        "pretrain.save_every_minutes=60",
        f"storage={tmp_path}",
    ]

    def list_resume_states():
        return list(tmp_path.rglob("step-*.safetensors"))

    def is_training():
        return any("tokens/s" in file.read_text() for file in tmp_path.glob("demo/status.json"))

    with (
        run_http_server(metadata_service) as metadata_url,
        start_process(
            "bash", CLUSTERS_DIRECTORY / "watch_spot.sh", metadata_url, "--node-id", worker_node.node_id
        ) as watcher_process,
        start_process("mcbert", "pretrain", "demo", *overrides),
    ):
        wait_until(is_training, 150)
        assert metadata_service.request_count > 1
        assert not list_resume_states()
        metadata_service.has_spot_notice, start_time = True, time.monotonic()
        wait_until(list_resume_states, 60)
        print(f"saved {time.monotonic() - start_time:.1f} s after the notice")
        assert watcher_process.wait(10) == 0


def test_unresponsive_node_is_marked_dead_within_timeout(cluster):
    """SIGSTOP on the raylet simulates a machine failure, which also leaves the node's connections open."""
    worker_node, gcs_client = cluster.add_node(), GcsClient(address=cluster.address)
    raylet = worker_node.all_processes["raylet"][0].process

    def has_dead_node():
        return any(node.state == GcsNodeInfo.DEAD for node in gcs_client.get_all_node_info().values())

    time.sleep(6)  # Ray starts a new node's health checks after five seconds
    raylet.send_signal(signal.SIGSTOP)
    start_time = time.monotonic()
    try:
        wait_until(has_dead_node, 20)
        print(f"marked dead after {time.monotonic() - start_time:.1f} s")
    finally:
        raylet.kill()
