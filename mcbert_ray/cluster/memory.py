"""glibc allocator settings for CPU workers.

By default glibc unmaps a large block when it is freed, so every training step repeats its page faults.
"""

from mcbert_ray.cluster.ray_internal import update_tune_actor_environment

MALLOC_ENVIRONMENT = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}


def configure_tune_allocator() -> None:
    """Set `MALLOC_ENVIRONMENT` in the actors that Tune starts after this call."""
    update_tune_actor_environment(MALLOC_ENVIRONMENT)
