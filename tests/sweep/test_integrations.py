"""Tune, Optuna and TensorBoard read a run that was stopped, resumed and then moved."""

import json
import shutil
import subprocess
import sys
import urllib.request

import optuna
import pytest
from tensorboard import program

from mcbert_ray.cluster.allocation import ResourceAllocation
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.sweep.studies import load_studies
from tests.command import wait_until
from tests.sweep.fakes import DEFAULT_CELL, SweepHarness, read_current_trials


@pytest.fixture(scope="module")
def moved_runs(tmp_path_factory, start_local_ray):
    """Return a copy with 2 completed trials, and the moved run with 4 completed and 2 failed trials."""
    harness, destination_directory = (
        SweepHarness(tmp_path_factory.mktemp("sweep")),
        tmp_path_factory.mktemp("moved"),
    )
    experiment, hang_file = harness.create_experiment(seeds=3), harness.inject_fault("hang-1")
    with harness.run_sweep_in_background(experiment, ResourceAllocation("CPU", 1)):
        wait_until(lambda: len(harness.read_trial_start_events()) == 3)
    shutil.copytree(experiment.run.path, destination_directory / "interrupted")
    hang_file.unlink()
    harness.inject_fault("fail-2")
    harness.run_sweep(experiment, ResourceAllocation("CPU", 1))
    shutil.move(experiment.run.path, destination_directory / "resumed")
    return StoragePath.parse(destination_directory / "interrupted"), StoragePath.parse(
        destination_directory / "resumed"
    )


def read_scores(run):
    return {trial.id: trial.score for trial in read_current_trials(run) if trial.status == "done"}


def test_result_grid_has_every_trial_with_epochs_and_errors(moved_runs):
    from mcbert_ray.sweep.ray_tune.result_grids import load_result_grids

    for run, expected_counts in zip(moved_runs, [(2, 0), (4, 2)], strict=True):
        [(cell_name, result_grid)] = load_result_grids(run).items()
        assert (
            cell_name == DEFAULT_CELL.name
            and (result_grid.num_terminated, result_grid.num_errors) == expected_counts
        )
        dataframe = result_grid.get_dataframe().dropna(subset="score")
        assert dict(zip(dataframe["trial_id"], dataframe["score"], strict=True)) == read_scores(run)
        best_result = result_grid.get_best_result()
        assert (
            best_result.metrics["score"] == max(read_scores(run).values())
            and best_result.config["learning_rate"] == 3e-5
        )
        assert list(
            best_result.metrics_dataframe["epoch_score"] - best_result.metrics["score"]
        ) == pytest.approx([-1, 0, -1])
        assert best_result.path.startswith(run.path)
        assert all("out of memory" in str(error) for error in result_grid.errors)


def test_experiment_analysis_opens_moved_run_without_starting_ray(moved_runs):
    script = """
import json, sys, ray
from ray import tune
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.sweep.ray_tune.result_grids import load_result_grids
grid = tune.ResultGrid(tune.ExperimentAnalysis(sys.argv[1] + "/tune/" + sys.argv[2]))
scores = {
    result.metrics["trial_id"]: result.metrics_dataframe["score"].max() for result in grid if not result.error
}
loaded_grid = load_result_grids(StoragePath.parse(sys.argv[1]))[sys.argv[2]]
print(json.dumps([scores, grid.num_errors, len(loaded_grid), ray.is_initialized()]))
"""
    process = subprocess.run(
        [sys.executable, "-c", script, moved_runs[1].path, DEFAULT_CELL.name], capture_output=True, text=True
    )
    assert process.stderr == ""
    assert json.loads(process.stdout) == [pytest.approx(read_scores(moved_runs[1])), 2, 6, False]


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_study_has_every_trial_and_can_be_plotted(moved_runs):
    from optuna.visualization import matplotlib as plots

    backend = optuna.storages.journal.JournalFileBackend(f"{moved_runs[1]}/optuna/{DEFAULT_CELL.name}.log")
    journal_study = optuna.load_study(
        study_name=DEFAULT_CELL.name, storage=optuna.storages.JournalStorage(backend)
    )
    for run, study in [
        (moved_runs[1], journal_study),
        *((run, load_studies(run)[DEFAULT_CELL.name]) for run in moved_runs),
    ]:
        assert len(study.trials) == len(read_current_trials(run))
        assert {trial.user_attrs["id"]: trial.value for trial in study.trials if trial.value} == read_scores(
            run
        )
        assert study.user_attrs["winner"] == {"learning_rate": 3e-5, "batch_size": 16}
    assert len(plots.plot_optimization_history(journal_study).collections[0].get_offsets()) == 4
    assert len(plots.plot_intermediate_values(journal_study).lines) == 4


def test_tensorboard_hparams_tab_lists_every_completed_trial(moved_runs):
    tensorboard = program.TensorBoard()
    tensorboard.configure(
        logdir=moved_runs[1].path, host="127.0.0.1", port=0, load_fast="false", reload_interval=0
    )
    query = {"experimentName": "", "allowedStatuses": ["STATUS_UNKNOWN", "STATUS_SUCCESS"], "sliceSize": 99}
    url = f"{tensorboard.launch()}data/plugin/hparams/session_groups"
    http_request = urllib.request.Request(url, json.dumps(query).encode(), {"Content-Type": "text/plain"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(http_request) as response:
        session_groups = json.load(response)["sessionGroups"]
    displayed_scores = {
        session_group["name"]: metric["value"]
        for session_group in session_groups
        for metric in session_group["metricValues"]
        if metric["name"]["tag"] == "score"
    }
    assert displayed_scores == pytest.approx(read_scores(moved_runs[1]))
    assert {session_group["hparams"]["learning_rate"] for session_group in session_groups} == {1e-5, 3e-5}
