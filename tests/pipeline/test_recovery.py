"""Recovery from a deleted or corrupted file keeps the stored training steps and trials."""

import ast
import re
import shutil
import tarfile
from pathlib import Path

import pytest

import mcbert_ray
from mcbert_ray.config.load import load_experiment
from mcbert_ray.pretrain import search_results
from tests.pipeline.project import read_tree
from tests.stored_runs.test_format_1 import ARCHIVE_FILE, EXPERIMENT_FILE, STORED_STEP

FILE_CORRUPTIONS = {"emptied": lambda file: file.write_text(""), "deleted": Path.unlink}


@pytest.fixture
def interrupted_project(project):
    project.stop_step = 10
    project.run_command("pretrain")
    project.stop_step = None
    return project


@pytest.mark.parametrize("corrupt_file", FILE_CORRUPTIONS.values(), ids=FILE_CORRUPTIONS)
def test_corrupted_settings_record_is_restored_and_training_resumes(interrupted_project, corrupt_file):
    project = interrupted_project
    settings_file = project.run_directory / "pretraining" / "model" / "settings.json"
    expected_content = settings_file.read_bytes()
    corrupt_file(settings_file)
    assert "models.model.learning_rate" in project.run_failing_command(
        "pretrain", "pretrain.learning_rate=0.1"
    )
    project.run_command("pretrain")
    assert project.training_start_steps == [0, 10]
    assert settings_file.read_bytes() == expected_content


@pytest.mark.parametrize("corrupt_file", FILE_CORRUPTIONS.values(), ids=FILE_CORRUPTIONS)
def test_format_1_run_resumes_without_settings_record(project, corrupt_file):
    with tarfile.open(ARCHIVE_FILE) as archive:
        archive.extractall(project.directory, filter="data")
    corrupt_file(project.directory / "runs/format_1/pretraining/paper/settings.json")
    arguments = ("pretrain", EXPERIMENT_FILE, "models.fast=")
    error_output = project.invoke_cli(*arguments, "models.paper.learning_rate=0.1", exit_status=1)
    assert "models.paper.learning_rate" in error_output
    project.invoke_cli(*arguments)
    assert project.training_start_steps == [STORED_STEP]


def test_resume_state_of_unknown_settings_raises_and_is_kept(interrupted_project):
    project, pretraining_directory = (
        interrupted_project,
        interrupted_project.run_directory / "pretraining" / "model",
    )
    for file in (*pretraining_directory.rglob("settings.json"), project.run_directory / "experiment.json"):
        file.unlink()
    expected_files = read_tree(pretraining_directory)
    assert "no other file shows which settings produced" in project.run_failing_command("pretrain")
    assert read_tree(pretraining_directory) == expected_files


@pytest.mark.parametrize(
    ("glob_pattern", "moved_ancestor_level"),
    [
        ("experiment.json", 0),
        ("status.json", 0),
        ("corpus/manifest.json", 1),
        ("checkpoints/model/*/checkpoint.json", 1),
        ("checkpoints/model/*/model.safetensors", 1),
        ("tasks/half/task.json", 1),
    ],
)
def test_moving_corrupted_file_out_of_run_repeats_no_step_and_no_trial(
    project, glob_pattern, moved_ancestor_level
):
    project.run_command("run")
    expected_trials = read_tree(project.run_directory / "trials")
    [corrupted_file] = project.run_directory.glob(glob_pattern)
    corrupted_file.write_text("")
    error_output = project.run_failing_command("run")
    assert str(corrupted_file) in error_output and re.search("move .* out of the run", error_output)
    shutil.move([corrupted_file, *corrupted_file.parents][moved_ancestor_level], project.directory / "moved")
    project.run_command("run")
    assert project.training_start_steps[1:] in ([], [12])
    assert read_tree(project.run_directory / "trials") == expected_trials
    assert len(mcbert_ray.load_results(project.run_directory).trials) == 1


def test_replacement_of_deleted_search_trial_keeps_existing_trials(project):
    experiment = load_experiment(project.experiment_file)
    trials = [search_results.SearchTrial(name, {}, 100, 1.0) for name in "abcd"]
    for trial_index, trial in enumerate(trials[:3]):
        search_results.write_search_trial(experiment, "model", trial_index, trial)
    (project.run_directory / "search/model/trials/000000.json").unlink()
    search_results.write_search_trial(experiment, "model", 2, trials[3])
    assert search_results.read_search_trials(experiment, "model") == trials[1:]


def test_no_message_suggests_deleting_files():
    string_literals = [
        f"{source_file.name}: {node.value}"
        for source_file in Path(mcbert_ray.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(source_file.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    assert len(string_literals) > 1000
    assert [
        literal for literal in string_literals if re.search(r"([;.]|\bor) delete\b", literal, re.IGNORECASE)
    ] == []
