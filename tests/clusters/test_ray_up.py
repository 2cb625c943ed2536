"""ssh.yaml through a real `ray up`, sshd and `ray job submit`, with this machine as the head."""

import csv
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.clusters.cluster_fixtures import (
    AWS_CLUSTER_FILE,
    BIN_DIRECTORY,
    REPOSITORY_ROOT,
    SSH_CLUSTER_FILE,
    TINY_DEMO_OVERRIDES,
    FakeInstanceMetadata,
    read_yaml,
    require_loopback_only,
    run_http_server,
)
from tests.command import wait_until
from tests.conftest import skip_unless_ci

SSHD_PATH = "/usr/sbin/sshd"
# Disables Ray's address lookup and usage reports, and every other external request.
OFFLINE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_PROMETHEUS_HOST": "disabled://",
    "RAY_GRAFANA_HOST": "DISABLED",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


class SshHost:
    """An sshd on loopback, with separate home directories for the host and the client."""

    def __init__(self, directory):
        self.host_home_directory, self.client_home_directory, self.key_file = (
            directory / "host",
            directory / "client",
            directory / "key",
        )
        self.client_home_directory.mkdir()
        (self.host_home_directory / "mcbert").mkdir(parents=True)
        (self.host_home_directory / "mcbert" / "venv").symlink_to(sys.prefix)  # replaces install.sh
        (self.host_home_directory / "ray_bootstrap_config.yaml").write_text("{}")
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key_file], check=True)

    def start_sshd(self):
        """Start sshd in a separate PID namespace, so that killing sshd ends all SSH sessions' processes."""
        environment = OFFLINE_ENVIRONMENT | {
            "HOME": self.host_home_directory,
            "RAY_TMPDIR": self.host_home_directory,
        }
        sshd_options = {
            "ListenAddress": "127.0.0.1",
            "HostKey": self.key_file,
            "AuthorizedKeysFile": f"{self.key_file}.pub",
            "PasswordAuthentication": "no",
            "StrictModes": "no",
            "PidFile": "none",
            "SetEnv": " ".join(f"{name}={value}" for name, value in environment.items()),
            "ForceCommand": 'cd && eval "$SSH_ORIGINAL_COMMAND"',  # rsync's paths are relative to HOME
        }
        Path("/run/sshd").mkdir(exist_ok=True)
        option_arguments = [f"-o{name}={value}" for name, value in sshd_options.items()]
        unshare_command = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
        return subprocess.Popen([*unshare_command, SSHD_PATH, "-D", "-f", os.devnull, *option_arguments])

    def write_cluster_file(self):
        config = read_yaml(SSH_CLUSTER_FILE)
        config["provider"] |= {"head_ip": "127.0.0.1", "worker_ips": []}
        config["auth"] = {"ssh_user": "root", "ssh_private_key": str(self.key_file)}
        config["setup_commands"] = [f'test "$PWD" = {self.host_home_directory}']
        for key in ("head_start_ray_commands", "worker_start_ray_commands"):
            # `ray stop` kills every Ray process on the machine, by process name.
            config[key] = [command for command in config[key] if "ray stop" not in command]
        self.cluster_file = self.client_home_directory / "ssh.yaml"
        self.cluster_file.write_text(json.dumps(config))

    def run_ray(self, *arguments, **environment):
        directory_variables = {
            "HOME": str(self.client_home_directory),
            "RAY_TMPDIR": str(self.client_home_directory),
            "TMPDIR": str(self.client_home_directory),
        }
        server_variables = {"RAY_API_SERVER_ADDRESS": "http://127.0.0.1:8265", "PATH": os.environ["PATH"]}
        return subprocess.run(
            [BIN_DIRECTORY / "ray", *arguments],
            cwd=REPOSITORY_ROOT,
            env=OFFLINE_ENVIRONMENT | directory_variables | server_variables | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )

    def submit_job(self, *arguments):
        command = ["python", "-m", "mcbert_ray", *arguments]
        return self.run_ray("job", "submit", "--working-dir", ".", "--", *command)


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def ssh_host():
    if not all(map(shutil.which, (SSHD_PATH, "ssh", "rsync", "unshare"))):
        skip_unless_ci("needs sshd, ssh, rsync and unshare")
    if os.geteuid():
        skip_unless_ci("needs root, since Ray connects to port 22")
    require_loopback_only()
    with tempfile.TemporaryDirectory() as directory:  # Ray's Unix sockets need a short path
        ssh_host = SshHost(Path(directory))
        sshd_process = ssh_host.start_sshd()
        try:
            wait_until(lambda: is_listening(22))
            ssh_host.write_cluster_file()
            ray_up_result = ssh_host.run_ray("up", "--yes", ssh_host.cluster_file)
            assert ray_up_result.returncode == 0, ray_up_result.stdout
            yield ssh_host
        finally:
            sshd_process.kill()
            sshd_process.wait()
            wait_until(lambda: not is_listening(6379) and not is_listening(8265))


def test_job_finishes_experiment_and_logs_plain_lines(ssh_host, tmp_path):
    job_result = ssh_host.submit_job("run", "demo", f"storage={tmp_path}", *TINY_DEMO_OVERRIDES)
    assert job_result.returncode == 0, job_result.stdout
    with (tmp_path / "demo" / "trials.csv").open() as trials_file:
        assert [(row["model"], row["task"]) for row in csv.DictReader(trials_file)] == [("roberta", "mood")]
    assert (tmp_path / "demo" / "report.html").exists()
    [log_file] = (ssh_host.host_home_directory / "ray" / "session_latest" / "logs").glob("job-driver-*.log")
    log_text = log_file.read_bytes().decode()
    assert "pre-train roberta: 20/20" in log_text
    assert not {"\x1b", "\r"} & set(log_text)
    assert list(log_file.parent.glob("train/*"))  # the run used this cluster, and did not start a local one


def test_job_with_invalid_experiment_fails(ssh_host):
    job_result = ssh_host.submit_job("run", "demo", "pretrain.stps=3")
    assert job_result.returncode == 1
    assert "error: pretrain" in job_result.stdout
    assert "exit code 1" in job_result.stdout


@pytest.mark.slow
def test_job_with_relative_storage_fails(ssh_host):
    job_result = ssh_host.submit_job("run", "demo", *TINY_DEMO_OVERRIDES)
    assert job_result.returncode == 1
    assert "error: storage: a relative path" in job_result.stdout


@pytest.mark.slow
def test_job_server_requires_token(ssh_host, tmp_path):
    assert ssh_host.run_ray("job", "list").returncode == 0
    unauthenticated_result = ssh_host.run_ray("job", "list", HOME=str(tmp_path))
    assert unauthenticated_result.returncode != 0
    assert "token" in unauthenticated_result.stdout


@pytest.mark.slow
def test_spot_watcher_keeps_polling_after_ssh_logout_and_drains_node(ssh_host):
    """Run cluster.yaml's spot watcher command. This test must be last, because it drains the head node."""
    metadata_service = FakeInstanceMetadata()
    setup_command, _, watcher_command = read_yaml(AWS_CLUSTER_FILE)["worker_start_ray_commands"][-1].split(
        " && "
    )
    with run_http_server(metadata_service) as metadata_url:
        watcher_command, replacement_count = re.subn(r"http://\S+", metadata_url, watcher_command)
        assert replacement_count == 1
        exec_result = ssh_host.run_ray(
            "exec", ssh_host.cluster_file, f"RAY_HEAD_IP=127.0.0.1; {setup_command} && {watcher_command}"
        )
        assert exec_result.returncode == 0, exec_result.stdout
        initial_request_count = metadata_service.request_count
        wait_until(lambda: metadata_service.request_count > initial_request_count + 1)
        metadata_service.has_spot_notice = True
        raylet_log_file = ssh_host.host_home_directory / "ray" / "session_latest" / "logs" / "raylet.out"
        wait_until(lambda: "spot termination notice" in raylet_log_file.read_text())
