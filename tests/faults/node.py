"""`node.py CORES [HEAD_ADDRESS]`: print the head's address, and run one Ray node until stdin closes."""

import sys

import ray  # noqa: F401
from ray._private.node import Node  # noqa: PLC2701
from ray._private.parameter import RayParams  # noqa: PLC2701

core_count, *head_addresses = sys.argv[1:]
port_options = dict.fromkeys(
    ("node_manager_port", "min_worker_port", "max_worker_port", "dashboard_agent_listen_port"), 0
)
ray_params = RayParams(
    gcs_address=head_addresses[0] if head_addresses else None,
    node_ip_address="127.0.0.1",
    num_cpus=int(core_count),
    object_store_memory=2 * 10**8,
    include_dashboard=False,
    include_log_monitor=False,
    **port_options,
)
print(Node(ray_params, head=not head_addresses, spawn_reaper=False).gcs_address, flush=True)
sys.stdin.read()
