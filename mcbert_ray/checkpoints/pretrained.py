"""Pretrained models from the Hub or a directory.

A run stores a copy of each model, which pins the revision and is readable on every node.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path, PurePath

from mcbert_ray.errors import McbertError, get_first_line
from mcbert_ray.model.architecture import Architecture
from mcbert_ray.storage.digests import compute_file_digest
from mcbert_ray.storage.fingerprint import validate_settings_unchanged
from mcbert_ray.storage.hub import download_snapshot
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import (
    CHECKPOINT_RECORD_NAME,
    MODEL_CONFIG_NAME,
    TOKENIZER_CONFIG_NAME,
    TOKENIZER_NAME,
)

WEIGHTS_PATTERN = "model*.safetensors"  # weights in any other format are pickles, which can execute code
_REQUIRED_FILE_PATTERNS = (MODEL_CONFIG_NAME, WEIGHTS_PATTERN, TOKENIZER_NAME)
_MODEL_FILE_PATTERNS = (
    *_REQUIRED_FILE_PATTERNS,
    "model.safetensors.index.json",
    TOKENIZER_CONFIG_NAME,
    "special_tokens_map.json",
)


def compute_model_identity(source: str) -> str:
    """Return `source` if it is a Hub id, or the digest of its model files if it is a directory."""
    if not Path(source).is_dir():
        return source
    digest = hashlib.sha256()
    for file in _list_model_files(Path(source)):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return f"files {digest.hexdigest()[:16]}"


def cache_pretrained_model(source: str, cache_directory: StoragePath, section: str, key: str) -> None:
    """Copy the model `source`, which is the value of `section.key`, into `cache_directory`.

    Do nothing if `cache_directory` already has the model, and raise if it has a different model.
    """
    record_file, settings = cache_directory / CHECKPOINT_RECORD_NAME, {key: compute_model_identity(source)}
    if record_file.exists():
        validate_settings_unchanged(record_file.read_record()["settings"], settings, section, cache_directory)
        return
    source_directory = _fetch_model(source, _MODEL_FILE_PATTERNS)
    _validate_model_directory(source_directory, f"{section}.{key}: {source}")
    files = _list_model_files(source_directory)
    for file in files:
        (cache_directory / file.name).write_bytes(file.read_bytes())
    digests = {file.name: compute_file_digest(StoragePath.parse(file)) for file in files}
    origin = _fetch_origin(source, source_directory, settings[key])
    record_file.write_record(
        {"flops": 0, "step": 0, "source": source, "settings": settings, "origin": origin, "files": digests}
    )


def read_origin(cache_directory: StoragePath) -> dict[str, str | None]:
    """Return the `id`, `revision` and `license` of the model in `cache_directory`, or None where unknown."""
    record = (cache_directory / CHECKPOINT_RECORD_NAME).read_record()
    source_path = PurePath(record["source"])
    model_id = source_path.name if source_path.is_absolute() else record["source"]
    return {"id": model_id, "revision": None, "license": None, **record.get("origin", {})}


def read_architecture(source: str, cache_directory: StoragePath) -> Architecture | None:
    """Return the architecture of the model `source`, or None if the built-in encoder does not implement it.

    The configuration is read from `cache_directory` if the model is cached.
    """
    config_file = cache_directory / MODEL_CONFIG_NAME
    if not config_file.exists():
        config_file = StoragePath.parse(_fetch_model(source, (MODEL_CONFIG_NAME,))) / MODEL_CONFIG_NAME
    return Architecture.from_transformers(json.loads(config_file.read_bytes()))


def _validate_model_directory(directory: Path, description: str) -> None:
    """Raise an error that starts with `description` if a required file is missing or the model is XLNet."""
    for pattern in _REQUIRED_FILE_PATTERNS:
        if not any(directory.glob(pattern)):
            file_name = pattern.replace("*", "")
            raise McbertError(
                f"{description} has no {file_name}; save it again with Transformers' save_pretrained"
            )
    if json.loads((directory / MODEL_CONFIG_NAME).read_bytes()).get("model_type") == "xlnet":
        raise McbertError(
            f"{description} has model_type xlnet, which classifies from the last token; "
            "choose an encoder like BERT"
        )


def _fetch_origin(source: str, directory: Path, model_identity: str) -> dict[str, str | None]:
    """Return the `revision` (Hub commit or `model_identity`) and the model card's `license` of `source`."""
    from huggingface_hub import hf_hub_download, metadata_load

    is_local, license_name = Path(source).is_dir(), None
    with suppress(Exception):  # the model card is optional, and the Hub's client raises many error types
        card_file = (
            directory / "README.md"
            if is_local
            else hf_hub_download(source, "README.md", revision=directory.name)
        )
        license_name = (metadata_load(card_file) or {}).get("license")
    return {
        "revision": model_identity if is_local else directory.name,
        "license": license_name and str(license_name),
    }


def _list_model_files(directory: Path) -> list[Path]:
    return sorted(file for pattern in _MODEL_FILE_PATTERNS for file in directory.glob(pattern))


def _fetch_model(source: str, file_patterns: tuple[str, ...]) -> Path:
    """Return a local directory of `source`. For a Hub id, download the files that match `file_patterns`."""
    if Path(source).is_dir():
        return Path(source)
    try:
        return download_snapshot(source, file_patterns)
    except Exception as error:
        raise McbertError(
            f"{source} is not a directory, and cannot be fetched from the Hub; "
            f"check the model id and the network ({get_first_line(error)})"
        ) from None
