"""Time the saving of a resume state, and the validation of stored files when a run starts.

python experiments/benchmarks/storage.py DIRECTORY_OR_S3_URI
"""

import sys
import time
import uuid
from collections.abc import Callable

import numpy as np
import torch

from mcbert_ray.checkpoints.integrity import validate_checkpoint_files
from mcbert_ray.pretrain.resume import write_state
from mcbert_ray.storage.digests import compute_content_digests
from mcbert_ray.storage.path import StoragePath

STATE_BYTES, WEIGHT_BYTES = 1_500_000_000, 440_000_000  # approximate sizes for `size: base`
TRIAL_COUNT = 23_040  # the trial count of the paper's grid; each trial has a directory under tune/


def print_duration(label: str, function: Callable[[], object]) -> None:
    start_time = time.perf_counter()
    function()
    print(f"{label}: {time.perf_counter() - start_time:.3f} s", flush=True)


def measure_storage_operations(run: StoragePath) -> None:
    (run / "experiment.json").write_record({})
    print_duration(
        "save a 1.5 GB state", lambda: write_state(run, 1, {"weights": torch.ones(STATE_BYTES // 4)})
    )
    (run / "step-1.safetensors").delete()

    checkpoint_directory, weights_content = run / "checkpoint", np.random.default_rng(0).bytes(WEIGHT_BYTES)
    (checkpoint_directory / "model.safetensors").write_bytes(weights_content)
    digests = compute_content_digests({"model.safetensors": weights_content})
    (checkpoint_directory / "checkpoint.json").write_record({"files": digests})
    time.sleep(2)  # a file is hashed only once its timestamp is in the past
    for label in ("verify a 440 MB checkpoint", "verify the checkpoint with cached digests"):
        print_duration(label, lambda: validate_checkpoint_files(checkpoint_directory, run))

    if run.is_local:
        for trial_index in range(TRIAL_COUNT):
            run.filesystem.create_dir(f"{run.path}/tune/{trial_index % 144}/{trial_index}")
        print_duration(f"search {TRIAL_COUNT:,} directories for partial files", run.delete_temporary_files)


if __name__ == "__main__":
    scratch_run = StoragePath.parse(sys.argv[1]) / f"benchmark-{uuid.uuid4().hex}"
    try:
        measure_storage_operations(scratch_run)
    finally:
        scratch_run.delete()
