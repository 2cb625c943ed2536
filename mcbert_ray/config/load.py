"""Load and validate an experiment from a YAML file, a preset's name or a mapping, with overrides."""

import os
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mcbert_ray.config.dev_files import attach_dev_files
from mcbert_ray.config.experiment import Experiment, validate_experiment_limits
from mcbert_ray.config.parse import MAX_YAML_BYTES, parse_yaml, validate_raw_value
from mcbert_ray.config.pretrain import CONFLICTING_KEYS, NAMED_SIZES
from mcbert_ray.errors import McbertError, format_suggestion
from mcbert_ray.storage.path import StoragePath

_SYNTHETIC_PREFIX = "synthetic://"
_MAX_MESSAGE_LENGTH = 1000

ExperimentSource = str | os.PathLike[str] | Mapping[str, Any] | Experiment


def list_presets() -> dict[str, Path]:
    """Return the YAML file of each preset by name.

    `experiments/` is inside the package in a wheel, and next to the package in a source checkout.
    """
    package_directory = Path(__file__).parents[1]
    candidate_directories = (package_directory / "experiments", package_directory.parent / "experiments")
    directory = next(path for path in candidate_directories if path.is_dir())
    return {file.stem: file for file in sorted(directory.glob("*.yaml"))}


def load_experiment(source: ExperimentSource, overrides: Iterable[str] = ()) -> Experiment:
    """Return the validated experiment of `source`, with `overrides` of the form `dotted.key=value` applied.

    `source` is the path of a YAML file, a preset's name, a mapping with the file's keys, or an `Experiment`.
    """
    if isinstance(source, Experiment):
        experiment = _build_experiment(_dump_raw_values(source), overrides) if overrides else source
    else:
        raw_values = dict(source) if isinstance(source, Mapping) else _read_raw_values(os.fspath(source))
        experiment = _build_experiment(raw_values, overrides)
    validate_experiment_limits(experiment)
    return attach_dev_files(experiment)


def _build_experiment(raw_values: dict[str, Any], overrides: Iterable[str]) -> Experiment:
    """Return the validated `Experiment` of `raw_values` with `overrides`. Nested values are not mutated."""
    for override in overrides:
        _apply_override(raw_values, override)
    validate_raw_value(raw_values, "the experiment")
    try:
        synthetic_directory = Experiment.model_validate(raw_values).layout.synthetic_directory
        return Experiment.model_validate(_resolve_synthetic_uris(raw_values, synthetic_directory))
    except ValidationError as error:
        message = _format_validation_error(error)
        raise McbertError(textwrap.shorten(message, _MAX_MESSAGE_LENGTH, placeholder=" ...")) from None


def _dump_raw_values(experiment: Experiment) -> dict[str, Any]:
    """Return the explicitly set values of `experiment`.

    Inherited model keys are omitted, because they would mask a `pretrain` override.
    """
    raw_values = experiment.model_dump(mode="json", exclude_unset=True)
    inherited_items = raw_values.get("pretrain", {}).items()
    for name, raw_model in raw_values["models"].items():
        raw_values["models"][name] = dict(
            key_and_value for key_and_value in raw_model.items() if key_and_value not in inherited_items
        )
    return raw_values


def _read_raw_values(path_or_preset: str) -> dict[str, Any]:
    validate_raw_value(path_or_preset, "the experiment's path")
    file = Path(StoragePath.parse(path_or_preset).path)
    if not os.path.isfile(file):  # noqa: PTH113 (Path raises for a long name before Python 3.14)
        presets = list_presets()
        if path_or_preset not in presets:
            suggestion = format_suggestion(path_or_preset, presets)
            raise McbertError(f"{path_or_preset} is neither a file nor a preset; {suggestion}")
        file = presets[path_or_preset]
    try:
        with file.open("rb") as stream:
            raw_values = parse_yaml(stream.read(MAX_YAML_BYTES + 1), str(file))
    except OSError as error:
        raise McbertError(f"cannot read {file}: {error.strerror}") from None
    if not isinstance(raw_values, dict):
        raise McbertError(
            f"{file} is not an experiment; it must be a mapping with keys such as name, corpus and models"
        )
    return {"name": file.stem} | raw_values


def _apply_override(raw_values: dict[str, Any], override: str) -> None:
    """Apply `dotted.key=value` to `raw_values`, copying each parent. An empty value removes the key."""
    dotted_key, separator, value_text = override.partition("=")
    if not separator or not dotted_key.isprintable():
        raise McbertError(f"cannot parse the override {override[:80]!r}; write it as dotted.key=value")
    *parent_keys, key = dotted_key.strip().split(".")
    section = raw_values
    for parent_key in parent_keys:
        is_pretrain_size = (parent_keys[0], parent_key) == ("pretrain", "size")
        subsection = section.get(parent_key) or ("base" if is_pretrain_size else {})
        if parent_key == "size" and isinstance(subsection, str):
            subsection = NAMED_SIZES.get(subsection, subsection)
        if not isinstance(subsection, dict):
            raise McbertError(
                f"{dotted_key}: {parent_key} is not a mapping; set its entire value, as {parent_key}=..."
            )
        section[parent_key] = section = dict(subsection)
    section.pop(CONFLICTING_KEYS.get(key, ""), None)
    section[key] = parse_yaml(value_text, f"the override of {dotted_key}")
    if section[key] is None:
        del section[key]


def _resolve_synthetic_uris(value: Any, synthetic_directory: StoragePath) -> Any:
    """Return `value` with each `synthetic://NAME` replaced by the path of NAME in `synthetic_directory`."""
    if isinstance(value, dict):
        return {key: _resolve_synthetic_uris(child, synthetic_directory) for key, child in value.items()}
    if isinstance(value, list):
        return [_resolve_synthetic_uris(child, synthetic_directory) for child in value]
    if isinstance(value, str) and value.startswith(_SYNTHETIC_PREFIX):
        return str(synthetic_directory / value.removeprefix(_SYNTHETIC_PREFIX))
    return value


def _format_validation_error(error: ValidationError) -> str:
    """Return the first failure in `error` as one line that starts with its dotted key."""
    failures = error.errors()
    # A union reports a failure for each member. The message of a custom validator is the most specific.
    custom_failures = (failure for failure in failures if failure["type"] == "value_error")
    failure = next(
        (failure for failure in custom_failures if failure["input"] == failures[0]["input"]), failures[0]
    )
    key = ".".join(str(part) for part in failure["loc"] if "[" not in str(part))
    match failure["type"]:
        case "value_error":
            message = failure["msg"].removeprefix("Value error, ")
        case "missing":
            message = "this key is missing; add it"
        case "model_type" | "dict_type":
            message = f"should be a mapping, not {failure['input']!r}"
        case "too_short" if failure["ctx"]["min_length"] == 1:
            message = "is empty; add at least one entry"
        case "too_short":
            min_length, actual_length = failure["ctx"]["min_length"], failure["ctx"]["actual_length"]
            message = f"needs at least {min_length} entries, but has {actual_length}"
        case _:
            message = f"{failure['msg'].removeprefix('Input ')}, not {failure['input']!r}"
    return f"{key}: {message}" if key else message
