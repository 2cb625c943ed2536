"""Fingerprints and settings records, which keep a resumed run from mixing results of different settings."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from mcbert_ray.errors import McbertError
from mcbert_ray.storage.path import StoragePath

_MAX_VALUE_LENGTH = 80


def compute_fingerprint(value: Any) -> str:
    """Return 16 hexadecimal digits of the SHA-256 digest of `value`, serialized as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def validate_settings_unchanged(
    stored_settings: Mapping[str, Any],
    requested_settings: Mapping[str, Any],
    key: str,
    artifact_path: StoragePath,
) -> None:
    """Raise if `requested_settings` differ from the `stored_settings` that created `artifact_path`.

    The error names the first differing setting, under the dotted `key` of its section.
    """
    requested_settings = json.loads(json.dumps(requested_settings))
    for name in {**stored_settings, **requested_settings}:
        stored_value, requested_value = stored_settings.get(name), requested_settings.get(name)
        if isinstance(stored_value, dict) and isinstance(requested_value, dict):
            validate_settings_unchanged(stored_value, requested_value, f"{key}.{name}", artifact_path)
        elif stored_value != requested_value:
            raise McbertError(
                f"{key}.{name} is {_format_value(requested_value)}, but {artifact_path} was created with "
                f"{_format_value(stored_value)}; restore that value, or give the experiment a new name"
            )


def _format_value(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[: _MAX_VALUE_LENGTH - 3]}..."
