"""An interrupted run in storage format 1 opens and resumes. README.md describes the archive."""

import json
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import torch

import mcbert_ray
from tests.command import run_mcbert
from tests.support import prepare_plan, read_weights, train_without_ray

EXPERIMENT_FILE = Path(__file__).with_name("format_1.yaml")
ARCHIVE_FILE = Path(__file__).with_name("format_1.tar.xz")
INTERRUPTED_MODELS = ("paper", "fast")
STORED_STEP, FINAL_STEP = 20, 40
STORED_TRIAL_COUNTS = {("finished", "topic"): 4, ("finished", "mood"): 1}
TRIAL_KEY_COLUMNS = ["model", "task", "learning_rate", "batch_size", "seed"]
STORED_LOSS_SCALES = {"paper": 2048, "fast": 1}
MAX_MEAN_WEIGHT_ERRORS = {"paper": 3e-5, "fast": 3e-4}  # README.md derives these tolerances


@pytest.fixture
def run_directory(tmp_path):
    with tarfile.open(ARCHIVE_FILE) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "runs" / "format_1"


def count_trials(trials):
    return trials.groupby(["model", "task"]).size().to_dict()


def read_files(directory):
    """Return each file's content and modification time, which also changes on an identical rewrite."""
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def read_validation_points(run_directory, model):
    curve = json.loads((run_directory / "pretraining" / model / "curve.json").read_text())
    return {point["step"]: point for point in curve["validation"]}


def test_status_and_load_results_read_stored_progress(run_directory):
    status_output = run_mcbert("status", run_directory)
    assert f"{run_directory}: stopped" in status_output
    assert "sweep: 5/24" in status_output
    results = mcbert_ray.load_results(run_directory)
    assert count_trials(results.trials) == STORED_TRIAL_COUNTS
    assert len(results.result_grids["finished_seed0_step-40_topic"]) == 4
    assert len(results.studies["finished_seed0_step-40_topic"].trials) == 4


def test_run_completes_without_repeating_stored_work(run_directory):
    stored_trials = (
        mcbert_ray.load_results(run_directory).trials.set_index(TRIAL_KEY_COLUMNS).drop(columns="winner")
    )
    immutable_directories = ["corpus", "checkpoints/finished", "trials/finished/seed0/step-40/topic"]
    stored_files = {name: read_files(run_directory / name) for name in immutable_directories}
    stored_points = {model: read_validation_points(run_directory, model) for model in INTERRUPTED_MODELS}
    assert all(stored_files.values())

    run_mcbert("run", EXPERIMENT_FILE, f"storage={run_directory.parent}")

    assert (run_directory / "report.html").exists()
    trials = mcbert_ray.load_results(run_directory).trials
    assert count_trials(trials) == {
        (model, task): 4 for model in ("finished", *INTERRUPTED_MODELS) for task in ("topic", "mood")
    }
    assert set(trials.status) == {"done"}
    # A repeated trial or step gives the same scores and losses, but a different value of `seconds`.
    pd.testing.assert_frame_equal(
        trials.set_index(TRIAL_KEY_COLUMNS).loc[stored_trials.index, stored_trials.columns],
        stored_trials,
        check_exact=True,
    )
    for model in INTERRUPTED_MODELS:
        points = read_validation_points(run_directory, model)
        assert (points[0], points[10]) == (stored_points[model][0], stored_points[model][10])
        assert max(points) == FINAL_STEP
    for name in immutable_directories:
        assert read_files(run_directory / name) == stored_files[name]


@pytest.mark.parametrize(("model", "removed_model"), [INTERRUPTED_MODELS, INTERRUPTED_MODELS[::-1]])
def test_resumed_pretraining_reaches_expected_weights(run_directory, tmp_path, model, removed_model):
    plan = prepare_plan(EXPERIMENT_FILE, f"storage={run_directory.parent}", f"models.{removed_model}=")
    statuses = train_without_ray(plan)
    assert (statuses[0]["step"], statuses[-1]["step"]) == (STORED_STEP, FINAL_STEP)

    actual_weights = read_weights(run_directory / "checkpoints" / model / f"step-{FINAL_STEP}")
    expected_weights = read_weights(tmp_path / "expected" / model)
    assert actual_weights.keys() == expected_weights.keys()
    differences = [(actual_weights[name] - tensor).flatten() for name, tensor in expected_weights.items()]
    assert torch.cat(differences).abs().mean().item() < MAX_MEAN_WEIGHT_ERRORS[model]
    assert statuses[-1]["train_metrics"]["loss_scale"] == STORED_LOSS_SCALES[model]
