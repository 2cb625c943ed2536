"""The settings that determine a model's weights, without paths, since files move between machines."""

from typing import Any

from mcbert_ray.config.objectives import UNTRAINED_NAME
from mcbert_ray.config.pretrain import TrainedModelConfig
from mcbert_ray.objectives.loader import ObjectiveSource
from mcbert_ray.storage.fingerprint import compute_fingerprint

UNTRAINED_KEYS = ("objective", "recipe", "size", "init_from")


def build_settings_record(settings: TrainedModelConfig, seed: int) -> dict[str, Any]:
    """Return the record of the replica of `settings` with `seed`, which a rerun must match."""
    record = settings.to_settings_record()
    if (code := ObjectiveSource.from_name(settings.objective).code) is not None:
        record["objective"] = f"a file with the fingerprint {compute_fingerprint(code)}"
    record["init_from"] = bool(settings.init_from)  # the run's cached parent model stores its identity
    if settings.objective == UNTRAINED_NAME:
        record = {key: record[key] for key in UNTRAINED_KEYS}
    return drop_replaced_size(record) | {"seed": seed}


def drop_replaced_size(record: dict[str, Any]) -> dict[str, Any]:
    """Return a settings `record` without the dimensions that `init_from` replaces, which format 1 stored."""
    if not record["init_from"]:
        return record
    return record | {"size": {"controller_width": record["size"]["controller_width"]}}
