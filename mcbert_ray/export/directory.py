"""The directory of one exported model."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mcbert_ray.errors import McbertError
from mcbert_ray.storage.digests import compute_file_digest
from mcbert_ray.storage.output_directory import OutputDirectory
from mcbert_ray.storage.path import StorageError, StoragePath
from mcbert_ray.storage.run_layout import MODEL_CONFIG_NAME, TOKENIZER_CONFIG_NAME, TOKENIZER_NAME

EXPORT_RECORD_NAME = "export.json"
MODEL_CARD_NAME = "README.md"
_FILE_NAMES = (MODEL_CARD_NAME, MODEL_CONFIG_NAME, "model.safetensors", TOKENIZER_NAME, TOKENIZER_CONFIG_NAME)


def validate_export_directory(directory: StoragePath) -> None:
    """Raise unless `directory` is writable, and is empty or has an export whose files were not edited."""
    record_file, record = directory / EXPORT_RECORD_NAME, None
    if record_file.exists():
        with suppress(StorageError):
            record = record_file.read_record()
    if record is None and (directory.get_file_info().is_file or directory.list_files(recursive=True)):
        raise McbertError(
            f"{directory} is not empty and has no valid {EXPORT_RECORD_NAME}; set --output to a new directory"
        )
    directory.validate_writable()
    if record and "files" not in record and {"model", "task", "epoch"} <= record.keys():
        # `record` has no "files" key with digests. An unedited file's mtime is at most the record's mtime.
        record_mtime_ns = record_file.get_file_info().mtime_ns
        files = [file for file in directory.list_files() if file.name in _FILE_NAMES]
        file_digests = {
            file.name: compute_file_digest(file)
            for file in files
            if file.get_file_info().mtime_ns <= record_mtime_ns
        }
        record_file.write_record(record | {"files": file_digests})
    OutputDirectory(directory, record_file).validate_overwritable(_FILE_NAMES)


def write_export(directory: StoragePath, files: Mapping[str, bytes], record: Mapping[str, Any]) -> None:
    """Write `files` and `record` to `directory`. Raise instead of overwriting a user's file."""
    output_directory = OutputDirectory(directory, directory / EXPORT_RECORD_NAME)
    output_directory.validate_overwritable(files)
    output_directory.write_files(files, record)
