"""Commands raise if a source, corpus, checkpoint or task differs from the inputs of the stored results."""

import json
import os
import shutil
from pathlib import Path

import pytest

import mcbert_ray
from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.config.load import load_experiment
from mcbert_ray.corpus.preflight import is_corpus_prepared
from mcbert_ray.errors import McbertError
from mcbert_ray.pretrain import search_results
from mcbert_ray.storage.path import StoragePath
from tests.corpus.corpora import PreparedCorpus, create_experiment, generate_prose, write_jsonl
from tests.finetune.tiny_models import write_model
from tests.pipeline.project import read_tree
from tests.s3 import run_s3_server
from tests.support import write_jsonl_corpus

CHANGED_MODEL_OVERRIDES = ("models.model.objective=electra", "pretrain.size.width=32")


@pytest.fixture
def finished_project(project):
    project.run_command("run")
    return project


def delete_directories(project, *directory_names):
    for directory_name in directory_names:
        shutil.rmtree(project.run_directory / directory_name)


def replace_bytes(file, old_bytes, new_bytes):
    """Replace the first `old_bytes` in `file` with `new_bytes`, and preserve the file's size and mtime."""
    stat, content = file.stat(), file.read_bytes()
    assert old_bytes in content and len(old_bytes) == len(new_bytes)
    file.write_bytes(content.replace(old_bytes, new_bytes, 1))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def fill_with_zeros(file):
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 4].ljust(len(content), b"\0"))


@pytest.mark.parametrize(
    "deleted_directory_names",
    [["pretraining"], ["checkpoints"], ["pretraining", "checkpoints"]],
    ids="+".join,
)
def test_changed_model_raises_after_model_directories_were_deleted(finished_project, deleted_directory_names):
    delete_directories(finished_project, *deleted_directory_names)
    for command in ("run", "prepare", "sweep"):
        assert "models.model.size.width is 32" in finished_project.run_failing_command(
            command, *CHANGED_MODEL_OVERRIDES
        )
    expected_trials = read_tree(finished_project.run_directory / "trials")
    finished_project.run_command("run")
    assert read_tree(finished_project.run_directory / "trials") == expected_trials


@pytest.mark.parametrize("deleted_directory_names", [["corpus"], ["corpus", "pretraining"]], ids="+".join)
def test_changed_corpus_raises_after_corpus_was_deleted(finished_project, deleted_directory_names):
    project = finished_project
    changed_sources_override = (
        f"corpus.sources={write_jsonl_corpus(project.directory / 'changed', document_count=70)}"
    )
    delete_directories(project, *deleted_directory_names)
    assert "trained on another corpus" in project.run_failing_command("run", changed_sources_override)
    assert "corpus: this section has changed" in project.run_failing_command(
        "sweep", changed_sources_override
    )
    project.run_command("run")
    assert project.training_start_steps == [0]


def test_finished_search_raises_for_changed_corpus_or_deleted_trials(project):
    search_override = "pretrain.search={choices: {learning_rate: [1e-4, 1e-3]}, trials: 1, length: 50%}"
    project.run_command("prepare", search_override)
    experiment = load_experiment(project.experiment_file, [search_override])
    search_results.write_search_settings(experiment, "model")
    search_results.write_search_trial(
        experiment, "model", 0, search_results.SearchTrial("a", {"learning_rate": 1}, 100, 1.0)
    )
    delete_directories(project, "corpus")
    assert "used corpus fingerprint" in project.run_failing_command(
        "pretrain", search_override, "corpus.vocab_size=50"
    )
    project.run_command("pretrain", search_override)
    delete_directories(project, "search")
    assert "a new search may select different settings" in project.run_failing_command(
        "pretrain", search_override
    )


def test_replaced_s3_source_of_same_size_raises(tmp_path):
    texts = ["Old mill.", *generate_prose(20)]
    local_file = write_jsonl(tmp_path / "a.jsonl", texts)
    with run_s3_server() as s3:
        source_file = s3.create_bucket() / "a.jsonl"
        source_file.write_bytes(Path(local_file).read_bytes())
        experiment = PreparedCorpus(tmp_path / "runs", str(source_file)).experiment
        source_file.write_bytes(source_file.read_bytes().replace(b"Old mill.", b"Old road."))
        with pytest.raises(McbertError, match="differs from the source recorded"):
            is_corpus_prepared(experiment)
        source_file.delete()
        assert is_corpus_prepared(experiment)
    assert is_corpus_prepared(create_experiment(tmp_path / "runs", local_file))


def test_edit_between_sampled_windows_of_large_source_raises(tmp_path, monkeypatch):
    # With _MAX_SIGNATURE_BYTES = 1, the sampled windows cover 64 KiB.
    monkeypatch.setattr("mcbert_ray.corpus.readers.files._MAX_SIGNATURE_BYTES", 1)
    texts = generate_prose(1500)
    source_file = Path(write_jsonl(tmp_path / "a.jsonl", [*texts[:50], "Old fox.", *texts[50:]]))
    experiment = PreparedCorpus(tmp_path / "runs", str(source_file)).experiment
    replace_bytes(source_file, b"Old fox.", b"Old owl.")
    with pytest.raises(McbertError, match="differs from the source recorded"):
        is_corpus_prepared(experiment)


def test_missing_source_is_accepted_only_at_recorded_path(project):
    project.run_command("prepare")
    assert "does not exist" in project.run_failing_command("prepare", "corpus.sources=elsewhere/text.jsonl")
    (project.directory / "text.jsonl").unlink()
    project.run_command("pretrain")
    moved_directory = project.directory / "moved"
    shutil.copytree(project.run_directory, moved_directory / "small")
    project.run_command("pretrain", "storage=moved", "corpus.sources=moved/text.jsonl")
    assert project.training_start_steps == [0]


@pytest.mark.parametrize("relative_path", ["tokenizer.json", "train/00000.parquet"])
def test_replaced_corpus_file_raises(project, relative_path):
    project.run_command("prepare")
    project.run_command("prepare", "name=changed", "corpus.vocab_size=50")
    shutil.copy(
        project.directory / "changed" / "corpus" / relative_path,
        project.run_directory / "corpus" / relative_path,
    )
    assert f"{relative_path} is corrupted" in project.run_failing_command("pretrain")


def test_edited_label_with_same_size_and_mtime_raises(finished_project):
    replace_bytes(finished_project.directory / "task.csv", b"red red,early", b"red redd,late")
    assert "the examples of half" in finished_project.run_failing_command("run")


@pytest.mark.parametrize("deleted_directory_names", [[], ["tasks"], ["tasks", "checkpoints"]], ids="+".join)
@pytest.mark.parametrize("command", ["run", "prepare"])
def test_changed_task_file_raises_and_is_not_stored(finished_project, command, deleted_directory_names):
    project = finished_project
    changed_task_file = shutil.copy(project.directory / "task.csv", project.directory / "changed.csv")
    replace_bytes(changed_task_file, b"red red,early", b"red redd,late")
    delete_directories(project, *deleted_directory_names)
    assert "half" in project.run_failing_command(command, "sweep.tasks=[{name: half, train: changed.csv}]")
    project.run_command("run")


def test_tokens_of_previous_examples_are_not_reused(finished_project):
    project = finished_project
    [tokens_file] = project.run_directory.glob("tasks/half/encoded/*/train.safetensors")
    previous_tokens = tokens_file.read_bytes()
    delete_directories(project, "trials")
    (project.run_directory / "tasks" / "half" / "task.json").unlink()
    task_file = project.directory / "task.csv"
    task_file.write_text(task_file.read_text().replace("fox", "hill tree"))
    project.run_command("run")
    assert tokens_file.read_bytes() != previous_tokens


def test_edited_stored_task_files_raise(finished_project):
    project = finished_project
    [tokens_file] = project.run_directory.glob("tasks/half/encoded/*/train.safetensors")
    fill_with_zeros(tokens_file)
    assert f"{tokens_file} is corrupted" in project.run_failing_command(
        "sweep", "sweep.seeds=2", may_record_settings=True
    )
    answers_file = project.run_directory / "tasks" / "half" / "answers.json"
    replace_bytes(answers_file, b'"late"', b'"lazy"')
    assert f"{answers_file} is corrupted" in project.invoke_cli(
        "report", project.run_directory, exit_status=1
    )


@pytest.mark.parametrize("has_digests", [True, False])
def test_zero_filled_weights_raise_in_every_command(project, has_digests):
    project.run_command("pretrain")
    checkpoint_directory = project.run_directory / "checkpoints" / "model" / "step-12"
    if not has_digests:
        record = json.loads((checkpoint_directory / "checkpoint.json").read_text())
        record.pop("files", None)
        (checkpoint_directory / "checkpoint.json").write_text(json.dumps(record))
    project.run_command("sweep")
    fill_with_zeros(checkpoint_directory / "model.safetensors")
    error_outputs = [project.run_failing_command(command) for command in ("run", "pretrain", "sweep")]
    error_outputs.append(project.invoke_cli("export", project.run_directory, exit_status=1))
    assert all(
        f"error: {checkpoint_directory / 'model.safetensors'} " in error_output
        for error_output in error_outputs
    )


def test_checkpoint_copied_from_different_budget_raises(project):
    project.run_command("pretrain", "pretrain.checkpoints=[6, 12]")
    checkpoints_directory = project.run_directory / "checkpoints" / "model"
    shutil.copytree(checkpoints_directory / "step-6", checkpoints_directory / "step-12", dirs_exist_ok=True)
    assert "is from step 6" in project.run_failing_command("run")


def test_trials_raise_if_weights_change_under_same_settings(finished_project):
    project = finished_project
    # micro_batch_size changes the dropout masks and the floating-point rounding, and thus the weights.
    project.run_command("pretrain", "name=changed", "pretrain.micro_batch_size=2")
    shutil.copytree(
        project.directory / "changed" / "checkpoints",
        project.run_directory / "checkpoints",
        dirs_exist_ok=True,
    )
    for error_output in (
        project.run_failing_command("run"),
        project.invoke_cli("export", project.run_directory, exit_status=1),
    ):
        assert "has changed since the trials" in error_output


def test_finished_run_with_deleted_weights_raises_only_for_new_trials(finished_project):
    [weights_file] = finished_project.run_directory.glob("checkpoints/model/*/model.safetensors")
    weights_file.unlink()
    finished_project.run_command("run")
    assert f"{weights_file} is missing" in finished_project.run_failing_command(
        "run", "sweep.seeds=2", may_record_settings=True
    )


def format_pretrained_override(model_directory):
    return f"models={{model: {{pretrained: {model_directory}}}}}"


@pytest.fixture
def model_directories(tmp_path):
    """Return the directories of two models with the same tokenizer and different weights."""
    first_directory = write_model(tmp_path / "first", "bert")
    second_directory = shutil.copytree(first_directory, tmp_path / "second")
    content = (second_directory / "model.safetensors").read_bytes()
    (second_directory / "model.safetensors").write_bytes(content[:-4] + bytes(4))
    return first_directory, second_directory


@pytest.mark.parametrize("deleted_directory_names", [[], ["checkpoints"]], ids="+".join)
@pytest.mark.parametrize("command", ["sweep", "prepare"])
def test_changed_pretrained_model_raises(project, model_directories, command, deleted_directory_names):
    first_override, second_override = map(format_pretrained_override, model_directories)
    project.run_command("sweep", first_override)
    delete_directories(project, *deleted_directory_names)
    assert "checkpoints/model/published" in project.run_failing_command(command, second_override)
    project.run_command("sweep", first_override)


def test_zero_filled_pretrained_model_raises_and_intact_model_is_accepted(project, model_directories):
    first_override, second_override = map(format_pretrained_override, model_directories)
    fill_with_zeros(model_directories[1] / "model.safetensors")
    assert "has a corrupted model.safetensors" in project.run_failing_command("sweep", second_override)
    project.run_command("sweep", first_override)


def test_changed_init_from_raises_after_stored_copy_was_deleted(project):
    for name, seed in (("first", 0), ("second", 1)):
        project.run_command("pretrain", f"name={name}", f"pretrain.seed={seed}")
    first_override, second_override = (
        f"pretrain.init_from={name}/checkpoints/model/step-12" for name in ("first", "second")
    )
    project.run_command("pretrain", first_override)
    delete_directories(project, "init_from")
    assert "models.model.init_from" in project.run_failing_command("pretrain", second_override)
    project.run_command("pretrain", first_override)


@pytest.mark.parametrize("conflicting_name", ["a.seed1", "A.seed1", "A"])
def test_models_that_share_directory_raise(project, conflicting_name):
    def format_models_override(second_model_name):
        return f"models={{a: {{objective: roberta, seeds: 2}}, {second_model_name}: {{objective: electra}}}}"

    assert f"models.{conflicting_name} " in project.run_failing_command(
        "plan", format_models_override(conflicting_name)
    )
    project.run_command("plan", format_models_override("a.seed2"))


def test_report_ignores_curves_of_replicas_outside_experiment(project, model_directories):
    project.run_command("pretrain", "pretrain.seeds=2")
    project.run_command("pretrain")
    assert (
        len(StoredRun.from_directory(StoragePath.parse(project.run_directory)).pretrain_curves["model"]) == 1
    )
    project.run_command("sweep", format_pretrained_override(model_directories[0]))
    assert StoredRun.from_directory(StoragePath.parse(project.run_directory)).pretrain_curves == {}


def test_copied_run_without_sources_reports_and_exports(project, tmp_path_factory):
    project.run_command("run", "sweep.epochs=10", "sweep.learning_rates=1e-2")
    copied_run = shutil.copytree(project.run_directory, tmp_path_factory.mktemp("copy") / "small")
    for name in ("text.jsonl", "task.csv"):
        (project.directory / name).unlink()
    delete_directories(project, ".")
    project.invoke_cli("report", copied_run)
    project.invoke_cli("export", copied_run)
    assert len(mcbert_ray.load_results(copied_run).trials) == 1
    assert (copied_run / "report.html").exists()
    assert (copied_run / "export" / "half" / "model.safetensors").exists()
