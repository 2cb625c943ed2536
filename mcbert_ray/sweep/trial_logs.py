"""A trial's log directory under RUN/tune: the files that Tune's analysis and TensorBoard read."""

import json
from typing import Any

from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import RunLayout
from mcbert_ray.storage.tensorboard import create_hyperparameters_event, create_scalars_event, encode_events
from mcbert_ray.sweep.trials import Trial, to_flat_dict

RESULT_FILE_NAME = "result.json"
EVENT_FILE_NAME = "events.out.tfevents.0"
ERROR_FILE_NAME = "error.txt"


def build_trial_config(trial: Trial) -> dict[str, Any]:
    """Return the `config` that Tune and TensorBoard show: the cell and hyperparameters of `trial`."""
    return vars(trial.cell) | {"flops": trial.flops} | to_flat_dict(trial.settings)


def build_epoch_results(trial: Trial) -> list[dict[str, Any]]:
    """Return one Tune result per epoch. `score` is the running maximum, so it ends at `trial.score`."""
    shared_fields = {"diverged": trial.diverged, "trial_id": trial.id, "config": build_trial_config(trial)}
    return [
        {
            "score": max(trial.scores[:epoch]),
            "epoch_score": score,
            "training_iteration": epoch,
            "done": epoch == len(trial.scores),
            **shared_fields,
        }
        for epoch, score in enumerate(trial.scores, start=1)
    ]


def write_trial_logs(run: StoragePath, trial: Trial, traceback_text: str = "") -> None:
    """Write the results of `trial`, and its TensorBoard events or, if it failed, `traceback_text`."""
    log_directory = RunLayout(run).get_tune_directory(trial.cell.name) / trial.id
    epoch_results = build_epoch_results(trial)
    (log_directory / RESULT_FILE_NAME).write_bytes(
        "".join(f"{json.dumps(epoch_result)}\n" for epoch_result in epoch_results).encode()
    )
    if trial.status == "done":
        (log_directory / EVENT_FILE_NAME).write_bytes(_encode_trial_events(trial, epoch_results))
    else:
        (log_directory / ERROR_FILE_NAME).write_bytes((traceback_text or trial.error).encode())


def _encode_trial_events(trial: Trial, epoch_results: list[dict[str, Any]]) -> bytes:
    events = [create_hyperparameters_event(trial.id, build_trial_config(trial))]
    for epoch_result in epoch_results:
        scalars = {tag: epoch_result[tag] for tag in ("score", "epoch_score")}
        events.append(create_scalars_event(epoch_result["training_iteration"], scalars))
    return encode_events(events)
