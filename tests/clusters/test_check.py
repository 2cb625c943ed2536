"""`mcbert check` on a real multi-node Ray cluster."""

import os
import re
import subprocess
from unittest.mock import patch

import boto3
import pytest

from tests.clusters.cluster_fixtures import BIN_DIRECTORY, run_http_server


def start_check(*arguments, **environment):
    return subprocess.Popen(
        [BIN_DIRECTORY / "mcbert", "check", *arguments],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_check(*arguments):
    with start_check(*arguments) as process:
        stdout, stderr = process.communicate()
    return process.returncode, stdout, stderr


def format_node_name(node):
    return f"node {node.node_ip_address} ({node.node_id[:6]})"


def test_check_passes_on_two_healthy_nodes(cluster, tmp_path):
    worker_node = cluster.add_node()
    exit_status, stdout, _ = run_check("demo", f"storage={tmp_path}")
    assert exit_status == 0, stdout
    for node_name in map(format_node_name, (cluster.head_node, worker_node)):
        assert f"ok      versions on {node_name}: python 3." in stdout
        assert f"ok      storage on {node_name}: reads " in stdout
        assert f"ok      fp16 step on {node_name}: CPU, the loss went from " in stdout
    assert re.search(r"ok      all-reduce: [1-9][\d,]* MB/s of gradients between 2 workers", stdout)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_check_reports_node_with_version_mismatch_and_no_bucket_access(
    aws_environment, zero_cpu_cluster, tmp_path
):
    boto3.resource("s3").create_bucket(
        Bucket="results",
        CreateBucketConfiguration={"LocationConstraint": aws_environment["AWS_DEFAULT_REGION"]},
    )
    (tmp_path / "tokenizers-0.1.0.dist-info").mkdir()
    (tmp_path / "tokenizers-0.1.0.dist-info" / "METADATA").write_text("Name: tokenizers\nVersion: 0.1.0\n")
    access_denied_response = (403, b"<Error><Code>AccessDenied</Code></Error>")
    with run_http_server(lambda _: access_denied_response) as access_denied_endpoint_url:
        with patch.dict(os.environ, AWS_ENDPOINT_URL=access_denied_endpoint_url, PYTHONPATH=str(tmp_path)):
            faulty_node_name = format_node_name(zero_cpu_cluster.add_node())
        exit_status, stdout, stderr = run_check("storage=s3://results/runs")
    assert exit_status == 1
    assert f"FAILED  versions on {faulty_node_name}: tokenizers version is 0.1.0 on the node" in stdout
    assert re.search(
        rf"FAILED  storage on {re.escape(faulty_node_name)}: cannot read s3://results/.*ACCESS_DENIED", stdout
    )
    assert f"ok      storage on {format_node_name(zero_cpu_cluster.head_node)}" in stdout
    assert (
        stderr.splitlines()[-1]
        == f"error: these checks failed: versions on {faulty_node_name}; storage on {faulty_node_name}"
    )


@pytest.mark.slow
def test_check_waits_for_gpu_node_and_fails_if_cuda_is_unavailable(cluster, tmp_path):
    with start_check(f"storage={tmp_path}", MCBERT_MAX_GPUS="1") as process:
        assert "waiting for the cluster's GPUs: 0/1" in process.stdout.readline()
        with patch.dict(os.environ, CUDA_VISIBLE_DEVICES="99"):
            gpu_node_name = format_node_name(cluster.add_node(num_gpus=1))
        stdout = process.stdout.read()
    assert process.returncode == 1
    expected_reason = "the node has a GPU resource in Ray, but torch.cuda.is_available() is False"
    assert f"FAILED  fp16 step on {gpu_node_name} cuda:0: {expected_reason}" in stdout


@pytest.mark.slow
def test_check_with_gpu_device_fails_if_max_gpu_count_is_zero(cluster, tmp_path):
    exit_status, _, stderr = run_check(f"storage={tmp_path}", "device=gpu")
    assert exit_status == 1
    assert "the cluster has 0 GPUs and MCBERT_MAX_GPUS is 0 or unset" in stderr
