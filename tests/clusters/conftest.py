import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.clusters.cluster_fixtures import read_ray_environment, require_loopback_only
from tests.s3 import run_s3_server


@pytest.fixture(scope="module")
def aws_environment():
    """Yield the environment that directs every AWS client to moto."""
    with run_s3_server() as s3:
        yield s3.environment


@contextmanager
def start_cluster(head_core_count):
    from ray.cluster_utils import Cluster

    require_loopback_only()
    # Ray's Unix sockets need a shorter path than tmp_path.
    with tempfile.TemporaryDirectory() as home_directory:
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("{}")
        with patch.dict(
            os.environ, read_ray_environment() | {"HOME": home_directory, "RAY_TMPDIR": home_directory}
        ):
            cluster = Cluster(shutdown_at_exit=False, enable_token_auth=False)
            try:
                cluster.add_node(num_cpus=head_core_count, include_dashboard=False)
                os.environ["RAY_ADDRESS"] = cluster.address
                yield cluster
            finally:
                cluster.shutdown()


@pytest.fixture
def cluster():
    """Yield a cluster at RAY_ADDRESS, whose head node has one core and the settings of environment.sh."""
    with start_cluster(head_core_count=1) as cluster:
        yield cluster


@pytest.fixture
def zero_cpu_cluster():
    with start_cluster(head_core_count=0) as cluster:
        yield cluster
