"""Every private Ray API that `cluster/` uses. Each docstring states why no public API suffices.

Ray is imported inside the functions, because its import reads the environment that `connect_to_ray` sets.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any


def restrict_ray_to_loopback() -> None:
    """Make the next `ray.init` use 127.0.0.1 as the node's address, without a DNS query.

    The public setting, `RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER`, is read once when Ray is imported, and the
    calling program may have imported Ray already.
    """
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False


def update_tune_actor_environment(variables: Mapping[str, str]) -> None:
    """Add `variables` to the environment of Tune's actors.

    Tune accepts no `runtime_env` for its actors, and the `runtime_env` of `ray.init` would apply to every
    worker of the job.
    """
    from ray.tune.execution.class_cache import DEFAULT_ENV_VARS

    DEFAULT_ENV_VARS.update(variables)


def disable_graceful_shutdown() -> None:
    """Make `ray.shutdown` send SIGKILL to the local node's processes and to their descendants.

    By default, Ray sends SIGTERM, which these processes block, and waits 1 s per process. No public option
    skips that wait.
    """
    import ray

    node: Any = ray._private.worker._global_node
    if not node:
        return
    kill_all_processes = node.kill_all_processes

    def kill_process_trees(**options: Any) -> None:
        import psutil  # type: ignore[import-untyped]  # Ray bundles it

        descendants = []
        for _, process in node.live_processes():
            with suppress(psutil.NoSuchProcess):
                descendants += psutil.Process(process.pid).children(recursive=True)
        kill_all_processes(**options | {"allow_graceful": False})
        for descendant in descendants:  # the agents of a killed raylet would keep calling the GCS
            with suppress(psutil.NoSuchProcess):
                descendant.kill()

    node.kill_all_processes = kill_process_trees
