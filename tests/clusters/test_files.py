"""Static checks of the cluster files, which start no cluster."""

import json
import re
import subprocess
import sys

import pytest
from ray.autoscaler._private.util import prepare_config, validate_config  # noqa: PLC2701

from tests.clusters.cluster_fixtures import (
    AWS_CLUSTER_FILE,
    CLUSTERS_DIRECTORY,
    RAYJOB_FILE,
    REPOSITORY_ROOT,
    SSH_CLUSTER_FILE,
    read_ray_environment,
    read_yaml,
)


@pytest.mark.parametrize(
    "cluster_file", [AWS_CLUSTER_FILE, SSH_CLUSTER_FILE], ids=lambda cluster_file: cluster_file.name
)
def test_cluster_file_passes_schema_and_overrides_unsafe_defaults(cluster_file):
    config = prepare_config(read_yaml(cluster_file))
    validate_config(config)
    commands_json = json.dumps({key: value for key, value in config.items() if key.endswith("_commands")})
    assert "--dashboard-host=127.0.0.1" in commands_json
    assert "0.0.0.0" not in commands_json
    assert "pip install" not in commands_json  # install.sh installs the pinned versions
    assert config.get("auth_mode", "token") == "token"
    assert all((REPOSITORY_ROOT / source_path).exists() for source_path in config["file_mounts"].values())
    assert all(
        (CLUSTERS_DIRECTORY / name).is_file() for name in re.findall(r"clusters/([\w.]+)", commands_json)
    )


def test_max_gpus_sums_largest_nodes_within_max_workers(tmp_path):
    node_types = {
        "head": {"resources": {"GPU": 1}, "max_workers": 0},
        "small": {"resources": {"GPU": 1}, "max_workers": 5},
        "large": {"resources": {"GPU": 8}, "max_workers": 2},
        "cpu": {"resources": {"CPU": 8}, "max_workers": 5},
    }
    config_file = tmp_path / "config.json"
    config_file.write_text(
        json.dumps({"max_workers": 3, "head_node_type": "head", "available_node_types": node_types})
    )
    assert (
        subprocess.check_output([sys.executable, CLUSTERS_DIRECTORY / "max_gpus.py", config_file]) == b"18\n"
    )


def test_rayjob_matches_pinned_ray_version_and_environment_script():
    cluster_spec = read_yaml(RAYJOB_FILE)["spec"]["rayClusterSpec"]
    [worker_group_spec] = cluster_spec["workerGroupSpecs"]
    [head_container], [worker_container] = (
        group_spec["template"]["spec"]["containers"]
        for group_spec in (cluster_spec["headGroupSpec"], worker_group_spec)
    )
    environment = {entry["name"]: entry["value"] for entry in head_container["env"]}
    assert f"ray=={cluster_spec['rayVersion']}" in (REPOSITORY_ROOT / "constraints.txt").read_text().split()
    assert read_ray_environment().items() <= environment.items()
    gpus_per_worker = int(worker_container["resources"]["limits"]["nvidia.com/gpu"])
    assert int(environment["MCBERT_MAX_GPUS"]) == worker_group_spec["maxReplicas"] * gpus_per_worker
    grace_period_seconds = worker_group_spec["template"]["spec"]["terminationGracePeriodSeconds"]
    assert int(environment["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]) < grace_period_seconds


def test_nodes_use_same_python_and_uv_versions_as_checkout():
    python_version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    [uv_version] = re.findall(r"uv==([\d.]+)", (REPOSITORY_ROOT / "scripts" / "uv").read_text())
    script_lines = (CLUSTERS_DIRECTORY / "install.sh").read_text().splitlines()
    assert f"python_version={python_version}" in script_lines
    assert f"uv_version={uv_version}" in script_lines
    assert f"FROM python:{python_version}-" in (CLUSTERS_DIRECTORY / "Dockerfile").read_text()


@pytest.mark.slow
def test_stack_passes_cfn_lint():
    from cfnlint.api import lint

    assert lint((CLUSTERS_DIRECTORY / "aws-stack.yaml").read_text()) == []
