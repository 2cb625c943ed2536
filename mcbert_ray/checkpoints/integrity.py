"""Verify that a checkpoint's directory matches the digests in its checkpoint.json."""

from fnmatch import fnmatchcase

import numpy as np

from mcbert_ray.checkpoints.pretrained import WEIGHTS_PATTERN
from mcbert_ray.storage.digests import compute_file_digests, map_files_cached
from mcbert_ray.storage.path import CorruptedFileError, StoragePath
from mcbert_ray.storage.run_layout import CHECKPOINT_RECORD_NAME

MAX_ZERO_BLOCK_FRACTION = 0.5
_BLOCK_BYTES = 4096
_ZERO_FILLED_REASON = (
    f"more than {MAX_ZERO_BLOCK_FRACTION:.0%} of its {_BLOCK_BYTES}-byte blocks are all zeros"
)


def validate_checkpoint_files(directory: StoragePath, run: StoragePath, allow_missing: bool = False) -> None:
    """Raise if a file in `directory` differs from its digest in checkpoint.json.

    Computed digests are cached in `run`. `allow_missing` accepts deleted files, for a checkpoint that may
    never be read again.
    """
    record = (directory / CHECKPOINT_RECORD_NAME).read_record()
    expected_digests: dict[str, str] = record.get("files", {})
    files = {file.name: file for file in directory.list_files()}
    if (missing_names := expected_digests.keys() - files.keys()) and not allow_missing:
        raise CorruptedFileError.from_file(directory / min(missing_names), "is missing")
    for name, file in files.items():
        if expected_digests and name not in expected_digests and fnmatchcase(name, WEIGHTS_PATTERN):
            raise CorruptedFileError(
                f"{file} is not listed in checkpoint.json, but would be loaded. Move it elsewhere."
            )
    recorded_files = [file for name, file in files.items() if name in expected_digests]
    for file, digest in zip(recorded_files, compute_file_digests(recorded_files, run), strict=True):
        if digest != expected_digests[file.name]:
            raise CorruptedFileError.from_file(file, "differs from its SHA-256 digest in checkpoint.json")
    if not expected_digests and (file_name := _find_zero_filled_weights(directory, run)):
        raise CorruptedFileError.from_file(directory / file_name, f"is corrupted: {_ZERO_FILLED_REASON}")


def validate_model_source(cache_directory: StoragePath, run: StoragePath, description: str) -> None:
    """Raise if the weights in `cache_directory` were corrupted at the source, which digests cannot detect."""
    if file_name := _find_zero_filled_weights(cache_directory, run):
        raise CorruptedFileError(
            f"{description} has a corrupted {file_name}: {_ZERO_FILLED_REASON}. Download or save it again."
        )


def _find_zero_filled_weights(directory: StoragePath, run: StoragePath) -> str | None:
    """Return the name of a weights file in `directory` above `MAX_ZERO_BLOCK_FRACTION`, or None.

    An interrupted copy leaves such a file, which safetensors loads without an error.
    """
    files = [file for file in directory.list_files() if fnmatchcase(file.name, WEIGHTS_PATTERN)]
    zero_block_fractions = zip(files, map_files_cached(_compute_zero_block_fraction, files, run), strict=True)
    return next(
        (file.name for file, fraction in zero_block_fractions if fraction > MAX_ZERO_BLOCK_FRACTION), None
    )


def _compute_zero_block_fraction(file: StoragePath) -> float:
    block_count = zero_block_count = 0
    for chunk in file.iter_chunks():
        byte_count = len(chunk) // _BLOCK_BYTES * _BLOCK_BYTES
        blocks = np.frombuffer(chunk, np.uint8, byte_count).reshape(-1, _BLOCK_BYTES)
        block_count += len(blocks)
        zero_block_count += int(np.count_nonzero(blocks.max(axis=1) == 0))
    return zero_block_count / max(block_count, 1)
