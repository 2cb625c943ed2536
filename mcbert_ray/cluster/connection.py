"""Connect to the cluster that `RAY_ADDRESS` names, or start a local one that uses only loopback."""

import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mcbert_ray.cluster.ray_internal import disable_graceful_shutdown, restrict_ray_to_loopback
from mcbert_ray.cluster.signals import block_sigterm_in_children
from mcbert_ray.errors import McbertError, get_first_line
from mcbert_ray.storage.credentials import validate_no_credentials

_local_cluster_started = threading.Event()

# With Ray Train's default intervals, startup takes 10 s, and recovery from a node failure over a minute.
RAY_ENV_DEFAULTS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "5",  # the first request may count a failed node's resources
    "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "2",
    "RAY_AIR_NEW_OUTPUT": "0",  # Tune's newer console output ignores verbose=0
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # Ray's handler prints a stack trace on a stop signal
    # With auto-connect, a thread that calls Ray after the shutdown starts a new cluster with Ray's defaults.
    "RAY_ENABLE_AUTO_CONNECT": "0",
}


def is_local_cluster() -> bool:
    """Return whether `connect_to_ray` started the cluster that this driver uses."""
    return _local_cluster_started.is_set()


@contextmanager
def connect_to_ray() -> Iterator[None]:
    """Keep Ray connected within the `with` block.

    Import `ray` only inside the block, because the import reads the variables in `RAY_ENV_DEFAULTS`.
    """
    with ExitStack() as exit_stack:
        environment_variables = {
            name: os.environ.get(name, default_value) for name, default_value in RAY_ENV_DEFAULTS.items()
        }
        exit_stack.enter_context(override_environment(environment_variables))
        if not _is_ray_connected():
            address = os.environ.get("RAY_ADDRESS", "local")
            if address == "local":
                _start_local_cluster(exit_stack)
            else:
                _join_cluster(address)
            exit_stack.callback(_disconnect_from_ray)
        yield


def has_cluster_ended() -> bool:
    """Return whether the connected cluster's GCS rejects connections. Calls to Ray then block for 60 s."""
    import ray

    address = urlsplit(f"//{ray.get_runtime_context().gcs_address}")
    try:
        socket.create_connection((address.hostname, address.port or 0), timeout=2).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)  # a busy GCS times out instead
    return False


def _is_ray_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _start_local_cluster(exit_stack: ExitStack) -> None:
    loopback_interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment_variables = {
        # By default Ray reports usage, finds its IP address through a public DNS server, and binds to it.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": loopback_interface,
        "NCCL_SOCKET_IFNAME": loopback_interface,
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
        # Prestarted workers would lack the job's environment, and never be used.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        # Workers block SIGTERM, so the raylet need not wait for their exit before it sends SIGKILL.
        "RAY_kill_worker_timeout_milliseconds": "100",
        # Only the dashboard reads these metrics, and metric collection slows training.
        "RAY_TRAIN_METRICS_ENABLED": "0",
        "RAY_enable_metrics_collection": "0",
        "RAY_event_stats": "0",
        "RAY_task_events_report_interval_ms": "0",
        "REPORTER_UPDATE_INTERVAL_MS": "60000",
    }
    exit_stack.enter_context(override_environment(environment_variables))
    _local_cluster_started.set()
    exit_stack.callback(_local_cluster_started.clear)
    restrict_ray_to_loopback()
    # Without ~/ray_bootstrap_config.yaml, Ray queries the cloud providers' metadata services.
    temporary_home_directory = exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="mcbert-home-"))
    Path(temporary_home_directory, "ray_bootstrap_config.yaml").write_text("{}")
    user_home_directory = str(Path.home())
    with override_environment({"HOME": temporary_home_directory}), block_sigterm_in_children():
        _init_ray(
            address="local", include_dashboard=False, runtime_env={"env_vars": {"HOME": user_home_directory}}
        )


def _join_cluster(address: str) -> None:
    validate_no_credentials(address, "RAY_ADDRESS")
    try:
        _init_ray(address=address)
    except Exception as error:
        raise McbertError(
            f"cannot join the cluster at RAY_ADDRESS={address} ({get_first_line(error)}). "
            "Unset RAY_ADDRESS to run locally."
        ) from None


def _init_ray(**options: Any) -> None:
    import ray

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's handler exits without saving the resume state
    for logger_name in ("ray", "ray.data", "ray.train", "ray.tune"):
        logging.getLogger(logger_name).disabled = True


def _disconnect_from_ray() -> None:
    import ray

    if not ray.is_initialized() or has_cluster_ended():
        return
    if is_local_cluster():
        disable_graceful_shutdown()
    ray.shutdown()


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set the environment `variables` within the `with` block, and restore the previous values on exit."""
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, previous_value in previous_values.items():
            if previous_value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = previous_value
