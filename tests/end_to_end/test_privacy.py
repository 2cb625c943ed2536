import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.command import run_mcbert, write_experiment
from tests.conftest import skip_unless_ci
from tests.end_to_end.examples import add_sweep
from tests.support import create_small_experiment

# Runs `connect_to_ray` with `_init_ray` replaced by a function that prints the startup state.
PRINT_STARTUP_STATE_SCRIPT = """
import json, os, sys
from pathlib import Path
from mcbert_ray.cluster import connection

def print_state(**options):
    import ray
    print(json.dumps({
        "environment": dict(os.environ),
        "bootstrap": (Path.home() / "ray_bootstrap_config.yaml").exists(),
        "address": ray.util.get_node_ip_address(),
        "options": options,
    }))

connection._init_ray = print_state
with connection.connect_to_ray():
    pass
assert not [name for name in os.environ if name.startswith("RAY_USAGE")]
"""


def test_local_cluster_disables_external_requests_in_empty_environment(tmp_path):
    stdout = subprocess.check_output(
        [sys.executable, "-c", PRINT_STARTUP_STATE_SCRIPT], env={"HOME": str(tmp_path)}
    )
    startup_state = json.loads(stdout)
    expected_variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    assert expected_variables.items() <= startup_state["environment"].items()
    assert startup_state["bootstrap"] and startup_state["address"] == "127.0.0.1"
    assert (
        startup_state["options"]["address"] == "local" and not startup_state["options"]["include_dashboard"]
    )
    assert startup_state["options"]["runtime_env"]["env_vars"]["HOME"] == str(tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_local_run_connects_and_binds_only_to_loopback(tmp_path):
    from tests.clusters.cluster_fixtures import require_loopback_only

    require_loopback_only()
    if not shutil.which("strace"):
        skip_unless_ci("needs strace")
    experiment_file = write_experiment(tmp_path, add_sweep(create_small_experiment(tmp_path), tmp_path))
    syscall_filter = "trace=connect,bind,sendto,sendmsg,sendmmsg"
    strace_command = ["strace", "-f", "--seccomp-bpf", "-e", syscall_filter, "-o", tmp_path / "calls"]
    run_mcbert("run", experiment_file, "pretrain.workers=2", wrapper=strace_command)
    addresses = set(
        re.findall(r'inet_(?:addr|pton)\((?:AF_INET6, )?"([^"]+)"', (tmp_path / "calls").read_text())
    )
    assert "127.0.0.1" in {address.removeprefix("::ffff:") for address in addresses}
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
