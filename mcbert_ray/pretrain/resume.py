"""Resume states: one safetensors file per step, of which the newest two are kept."""

import re
import zlib
from collections.abc import Callable, Mapping

import safetensors.torch
import torch
from torch import Tensor

from mcbert_ray.checkpoints.conversion import Weights
from mcbert_ray.pretrain.plan import RESUME_STATE_COUNT
from mcbert_ray.storage.path import FORMAT_VERSION, StorageError, StoragePath

_HEADER_KEY = "seal"  # the tensor that holds the format version and the checksum


class CorruptedStateError(StorageError):
    pass


def list_state_files(directory: StoragePath) -> dict[int, StoragePath]:
    """Return the resume states in `directory` by step, newest first."""
    matches = {file: re.fullmatch(r"step-(\d+)\.safetensors", file.name) for file in directory.list_files()}
    return dict(sorted(((int(match[1]), file) for file, match in matches.items() if match), reverse=True))


def write_state(directory: StoragePath, step: int, state: Weights) -> None:
    """Write `state` for `step`, and delete all but the newest `RESUME_STATE_COUNT` states up to that step."""
    header_tensor = torch.tensor([FORMAT_VERSION, _compute_checksum(state)])
    content = safetensors.torch.save({**state, _HEADER_KEY: header_tensor})
    (directory / f"step-{step}.safetensors").write_bytes(content)
    # Later states are kept: the run may be repeating earlier steps for a checkpoint that was added.
    state_files = [file for saved_step, file in list_state_files(directory).items() if saved_step <= step]
    for file in state_files[RESUME_STATE_COUNT:]:
        file.delete()


def read_state(file: StoragePath) -> Weights:
    """Return the tensors in `file`, or raise `CorruptedStateError` if they fail the checksum."""
    try:
        state = safetensors.torch.load(file.read_bytes())
        format_version, stored_checksum = state.pop(_HEADER_KEY).tolist()
    except (safetensors.SafetensorError, KeyError):
        raise CorruptedStateError(f"the resume state {file} is corrupted: it cannot be parsed") from None
    if format_version > FORMAT_VERSION:
        raise StorageError(
            f"{file} was written by a newer mcbert-ray: its format is {format_version}, but the maximum is "
            f"{FORMAT_VERSION}. Upgrade mcbert-ray."
        )
    if (actual_checksum := _compute_checksum(state)) != stored_checksum:
        raise CorruptedStateError(
            f"the resume state {file} is corrupted: its checksum is {actual_checksum}, not {stored_checksum}"
        )
    return state


def read_newest_state(
    directory: StoragePath, max_step: int, log_warning: Callable[[str], None]
) -> tuple[int, Weights]:
    """Return the step and tensors of the newest uncorrupted state up to `max_step`, or (0, {})."""
    for step, file in list_state_files(directory).items():
        if step <= max_step:
            try:
                return step, read_state(file)
            except CorruptedStateError as error:
                log_warning(f"{error}; resuming from an earlier step")
    return 0, {}


def _compute_checksum(state: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(state):
        checksum = zlib.crc32(state[name].contiguous().numpy().data, checksum)
    return checksum
