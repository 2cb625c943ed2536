import subprocess
import sys
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mcbert_ray.checkpoints.index import list_expected_checkpoints
from mcbert_ray.config.duration import Duration
from mcbert_ray.errors import McbertError
from mcbert_ray.finetune.hyperparameters import Hyperparameters
from mcbert_ray.storage.path import StorageError, StoragePath
from mcbert_ray.sweep import store
from mcbert_ray.sweep.preflight import TrialInputValidator, is_sweep_complete, validate_sweep
from tests.sweep.fakes import (
    DEFAULT_CELL,
    SweepHarness,
    create_completed_trial,
    mark_trial_failed,
    simulate_search,
    write_fake_checkpoint,
)

STORED_TRIALS = [
    create_completed_trial(Hyperparameters(1e-5 / 3, 16, seed, 1, Duration(6.123456, "%")), seconds=2)
    for seed in range(3)
]


@pytest.fixture
def run(tmp_path):
    run = StoragePath.parse(tmp_path)
    for trial in STORED_TRIALS:
        store.write_trial(run, trial, np.full((1, 5), trial.settings.seed, np.uint8))
    return run


@pytest.fixture
def finished_experiment(tmp_path):
    experiment = SweepHarness(tmp_path).create_experiment()
    input_fingerprint = TrialInputValidator(experiment).validate_cell(
        list_expected_checkpoints(experiment)[0], DEFAULT_CELL, []
    )
    store.write_cell(
        experiment.run,
        [(replace(trial, inputs=input_fingerprint), None) for trial in simulate_search(experiment.sweep)],
    )
    return experiment


def test_trials_and_predictions_round_trip_before_and_after_compaction(run):
    for file_count in (3, 1):
        assert len((run / "trials").list_files(recursive=True)) == file_count
        assert sorted(store.read_trials(run), key=str) == STORED_TRIALS
        assert [predictions.tolist() for predictions in store.read_predictions(run, STORED_TRIALS)] == [
            [[seed] * 5] for seed in range(3)
        ]
        store.compact_cell(run, DEFAULT_CELL)


def test_read_trials_prefers_done_row_and_drops_duplicates(run):
    store.compact_cell(run, DEFAULT_CELL)
    store.write_trial(run, STORED_TRIALS[0], np.zeros(1))
    store.write_trial(run, mark_trial_failed(STORED_TRIALS[1]))
    assert sorted(store.read_trials(run), key=str) == STORED_TRIALS


def corrupt_score(content):
    predictions_column = (
        pq.read_metadata(pa.BufferReader(content)).row_group(0).column(len(store.TRIAL_SCHEMA) - 1)
    )
    byte_index = predictions_column.data_page_offset - 1  # the last byte of the previous column, `scores`
    return content[:byte_index] + bytes([content[byte_index] ^ 1]) + content[byte_index + 1 :]


def replace_with_wrong_schema(content):
    pq.write_table(pa.table({"id": [1]}), buffer := pa.BufferOutputStream())
    return buffer.getvalue().to_pybytes()


@pytest.mark.parametrize(
    "corrupt_file", [lambda _: b"", lambda content: content[:-20], corrupt_score, replace_with_wrong_schema]
)
def test_read_trials_raises_on_corrupted_file_with_file_name_and_suggested_fix(run, corrupt_file):
    file = (run / "trials").list_files(recursive=True)[0]
    file.write_bytes(corrupt_file(file.read_bytes()))
    with pytest.raises(StorageError, match=f"{file.name} is corrupted. Restore it .* repeats its trials"):
        store.read_trials(run)


def test_read_trials_raises_on_newer_format_version(run):
    file = (run / "trials").list_files(recursive=True)[0]
    pq.write_table(pa.table({"other": [1]}, metadata={"format": "99"}), file.path)
    with pytest.raises(StorageError, match="newer mcbert-ray"):
        store.read_trials(run)


def test_finished_sweep_is_complete_until_experiment_is_extended(finished_experiment, tmp_path):
    validate_sweep(finished_experiment)
    assert is_sweep_complete(finished_experiment)
    assert is_sweep_complete(SweepHarness(tmp_path).create_experiment(seeds=1, search="race", runs_per_gpu=2))
    for overrides in ({"seeds": 3}, {"tasks": ["short", "long"]}, {"models": ["a", "b"]}, {"epochs": 4}):
        assert not is_sweep_complete(SweepHarness(tmp_path).create_experiment(**overrides))


def test_validate_sweep_raises_on_replaced_checkpoint(finished_experiment):
    write_fake_checkpoint(list_expected_checkpoints(finished_experiment)[0], step=7)
    with pytest.raises(McbertError, match="checkpoints/a/published or the task short has changed"):
        validate_sweep(finished_experiment)


def test_validate_sweep_raises_on_changed_examples(finished_experiment, tmp_path):
    with (tmp_path / "short-train.csv").open("a") as file:
        file.write("one more,yes\n")
    with pytest.raises(McbertError, match="short"):
        validate_sweep(finished_experiment)
    assert len(store.read_trials(finished_experiment.run)) == 4


def test_validate_sweep_raises_on_unreadable_task_before_any_trial(tmp_path):
    experiment = SweepHarness(tmp_path).create_experiment(write_checkpoints=False)
    (tmp_path / "short-dev.csv").unlink()
    with pytest.raises(McbertError, match=r"short-dev\.csv"):
        validate_sweep(experiment)


def test_preflight_of_finished_sweep_imports_neither_ray_nor_torch(finished_experiment):
    script = """
import sys
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.sweep import preflight
experiment = Experiment.model_validate_json(sys.argv[1])
preflight.validate_sweep(experiment)
print(preflight.is_sweep_complete(experiment), preflight.list_failed_trials(experiment), end=" ")
print({"ray", "torch", "optuna"} & sys.modules.keys())
"""
    stdout = subprocess.check_output(
        [sys.executable, "-c", script, finished_experiment.model_dump_json()], text=True
    )
    assert stdout == "True [] set()\n"
