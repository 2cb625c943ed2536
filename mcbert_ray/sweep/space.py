"""The hyperparameter search space of a protocol."""

from typing import Any

from mcbert_ray.config.sweep import SweepProtocol
from mcbert_ray.finetune.hyperparameters import Hyperparameters
from mcbert_ray.storage.fingerprint import compute_fingerprint

TPE_ROUND_SIZE = 4  # the number of configurations that TPE proposes per round


def get_fixed_hyperparameters(protocol: SweepProtocol) -> dict[str, Any]:
    """Return the hyperparameters for which `protocol` has a single value."""
    names = ("epochs", "warmup", "weight_decay", "layer_decay", "precision")
    dropout_entry = {} if protocol.dropout == "checkpoint" else {"dropout": protocol.dropout}
    return {name: getattr(protocol, name) for name in names} | dropout_entry


def list_grid_configurations(protocol: SweepProtocol) -> list[Hyperparameters]:
    """Return every configuration with seed 0, ordered by learning rate and then by batch size."""
    return [
        Hyperparameters(learning_rate, batch_size, seed=0, **get_fixed_hyperparameters(protocol))
        for learning_rate in protocol.learning_rates
        for batch_size in protocol.batch_sizes
    ]


def get_search_ranges(protocol: SweepProtocol) -> dict[str, tuple[Any, Any]]:
    """Return `(low, high)` for the learning rate and, under `tpe`, for each range in `protocol.tpe`."""
    ranges = {"learning_rate": (protocol.learning_rates[0], protocol.learning_rates[-1])}
    if protocol.search != "tpe":
        return ranges
    return ranges | {name: bounds for name, bounds in protocol.tpe if isinstance(bounds, tuple)}


def get_search_name(protocol: SweepProtocol) -> str:
    """Return the value of `Trial.search`. TPE searches over different spaces have different names."""
    if protocol.search != "tpe":
        return protocol.search
    space = get_fixed_hyperparameters(protocol) | get_search_ranges(protocol)
    space |= {"batch_size": protocol.batch_sizes}
    serialized_space = {
        name: list(map(str, value if isinstance(value, tuple | list) else [value]))
        for name, value in space.items()
    }
    return f"tpe-{compute_fingerprint(serialized_space)}"
