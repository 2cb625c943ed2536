"""Polls for complete checkpoints, and prepares their cells. Imports neither torch nor Ray."""

import functools
import json
import math
import time
from collections.abc import Iterator

from mcbert_ray.checkpoints.index import Checkpoint, list_expected_checkpoints
from mcbert_ray.checkpoints.integrity import validate_checkpoint_files
from mcbert_ray.cluster.allocation import ResourceAllocation
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.sweep import SweepConfig, SweepProtocol
from mcbert_ray.model.architecture import Architecture
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import MODEL_CONFIG_NAME
from mcbert_ray.sweep.gpu_memory import estimate_trial_bytes
from mcbert_ray.sweep.preflight import TrialInputValidator, list_checkpoint_cells
from mcbert_ray.sweep.queries import filter_trials
from mcbert_ray.sweep.store import list_uncompacted_cells, read_trials
from mcbert_ray.sweep.strategies import get_next_round
from mcbert_ray.sweep.trial_queue import ActiveCell
from mcbert_ray.sweep.trials import SweepCell, Trial, group_by_cell
from mcbert_ray.tasks.store import ensure_task_tokenized, read_encoded_record

LOCAL_POLL_SECONDS, REMOTE_POLL_SECONDS = 0.5, 5
BYTES_PER_FP32_WEIGHT = 4


def iter_ready_cells(
    experiment: Experiment, sweep: SweepConfig, allocation: ResourceAllocation
) -> Iterator[ActiveCell | list[Trial]]:
    """Yield each cell once its checkpoint is complete, in descending order of training row count.

    For a finished, compacted cell, yield its stored trials instead.
    """
    stored_trials = group_by_cell(read_trials(experiment.run))
    uncompacted_paths = list_uncompacted_cells(experiment.run)
    validator = TrialInputValidator(experiment)
    train_row_counts = {task.name: validator.get_task_record(task.name).train_rows for task in sweep.tasks}
    validate_files = functools.cache(functools.partial(validate_checkpoint_files, run=experiment.run))
    for checkpoints in _poll_checkpoints(list_expected_checkpoints(experiment), allocation):
        checkpoints_by_cell = {
            cell: checkpoint
            for checkpoint in checkpoints
            for cell in list_checkpoint_cells(sweep, checkpoint)
        }
        for cell in sorted(checkpoints_by_cell, key=lambda cell: -train_row_counts[cell.task]):
            checkpoint = checkpoints_by_cell[cell]
            input_fingerprint = validator.validate_cell(checkpoint, cell, stored_trials.get(cell, []))
            trials = filter_trials(sweep, stored_trials.pop(cell, []))
            if trials and cell.path not in uncompacted_paths and not get_next_round(sweep, trials)[1]:
                yield trials
            else:
                validate_files(checkpoint.directory)
                encoded_directory = ensure_task_tokenized(experiment, cell.task, checkpoint)
                yield _create_active_cell(
                    sweep, cell, checkpoint, encoded_directory, input_fingerprint, trials
                )


def _poll_checkpoints(
    pending_checkpoints: list[Checkpoint], allocation: ResourceAllocation
) -> Iterator[list[Checkpoint]]:
    """Yield the `pending_checkpoints` that have become complete since the previous poll."""
    while pending_checkpoints and not allocation.stop_event.is_set():
        # Read `has_pending_checkpoints` first, so no checkpoint is missed if pre-training ends mid-poll.
        is_last_poll = not allocation.has_pending_checkpoints
        complete_checkpoints = [checkpoint for checkpoint in pending_checkpoints if checkpoint.is_complete()]
        is_local = pending_checkpoints[0].directory.is_local
        next_poll_time = time.monotonic() + (LOCAL_POLL_SECONDS if is_local else REMOTE_POLL_SECONDS)
        pending_checkpoints = [
            checkpoint for checkpoint in pending_checkpoints if checkpoint not in complete_checkpoints
        ]
        yield complete_checkpoints
        if is_last_poll:
            return
        while (
            pending_checkpoints and allocation.has_pending_checkpoints and time.monotonic() < next_poll_time
        ):
            if allocation.stop_event.wait(0.1):
                return


def _create_active_cell(
    protocol: SweepProtocol,
    cell: SweepCell,
    checkpoint: Checkpoint,
    encoded_directory: StoragePath,
    input_fingerprint: str,
    trials: list[Trial],
) -> ActiveCell:
    encoded_record = read_encoded_record(encoded_directory)
    model_config = json.loads((checkpoint.directory / MODEL_CONFIG_NAME).read_bytes())
    if architecture := Architecture.from_transformers(model_config):
        parameter_count: float = architecture.layers * architecture.layer_matrix_parameter_count
        gpu_bytes = estimate_trial_bytes(architecture, protocol, encoded_record.limit)
    else:
        parameter_count = sum(checkpoint.directory.list_file_sizes().values()) / BYTES_PER_FP32_WEIGHT
        gpu_bytes = math.inf
    return ActiveCell(
        cell,
        checkpoint.directory,
        encoded_directory,
        checkpoint.read_record()["flops"],
        input_fingerprint,
        epoch_cost=parameter_count * (3 * encoded_record.train_tokens + encoded_record.dev_tokens),
        gpu_bytes=gpu_bytes,
        trials={trial.settings: trial for trial in trials},
    )
