"""No command deletes or overwrites a file that it did not write."""

import json
import shutil
import time
import zipfile
from pathlib import Path

import pytest
from pyarrow import fs

from mcbert_ray.analysis.output_cache import OutputCache
from mcbert_ray.errors import McbertError
from mcbert_ray.export.model import export_models
from mcbert_ray.export.submission import write_submission
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.sweep.space import list_grid_configurations
from tests.export.sweep_fixtures import write_scores
from tests.finetune.tiny_models import PreparedRun, write_model
from tests.pipeline.project import read_tree, write_file

EXPERIMENT_COMMANDS = ("run", "prepare", "search", "pretrain", "sweep", "plan")
PARTIAL_FILE_NAME = f".{'0' * 32}.partial"


@pytest.mark.parametrize(
    "relative_path",
    ["notes.txt", "tasks/half/train.json", "corpus/train/a.txt", "status.json", "drivers/1-a.json"],
)
def test_nonempty_directory_that_is_not_run_raises_and_stays_unchanged(project, relative_path):
    user_file = write_file(project.run_directory / relative_path)
    for command in EXPERIMENT_COMMANDS:
        assert f"neither empty nor a run: {user_file}" in project.run_failing_command(command)
    assert read_tree(project.run_directory) == {user_file: b"the user's file"}


def test_sources_in_project_directory_are_unchanged_by_rerun_after_encoding_error(project):
    source_directory = project.run_directory / "corpus" / "train"
    write_file(source_directory / "a.txt", "Red fox runs. " * 2000)
    (source_directory / "b.txt").write_bytes("Café over the hill. ".encode("cp1252") * 2000)
    expected_files = read_tree(source_directory)
    for encoding in ("utf-8", "cp1252"):
        sources_override = f"corpus.sources={{path: {source_directory}, encoding: {encoding}}}"
        project.invoke_cli("prepare", project.experiment_file, sources_override, exit_status=1)
        assert read_tree(source_directory) == expected_files


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("corpus.sources=small/inputs/*.jsonl", "corpus.sources"),
        ("corpus.sources=link", "corpus.sources"),
        ("corpus.tokenizer=small/corpus", "corpus.tokenizer"),
        ("sweep.tasks=[{name: half, train: small/inputs/task.csv}]", "sweep.tasks.half.train"),
        ("sweep.tasks=[{name: half, train: task.csv, dev: dev.csv}]", "sweep.tasks.half.dev"),
        ("sweep.data=small", "sweep.data"),
        ("models.added.pretrained=small/inputs", "models.added.pretrained"),
        ("models.model.objective=small/inputs/objective.py", "models.model.objective"),
    ],
)
def test_input_inside_run_raises_with_key_name(project, override, key):
    project.run_command("prepare")
    input_directory = project.run_directory / "inputs"
    write_file(input_directory / "objective.py")
    for source_name, target_name in (
        ("text.jsonl", "text.jsonl"),
        ("task.csv", "task.csv"),
        ("task.csv", "blob"),
    ):
        shutil.copy(project.directory / source_name, input_directory / target_name)
    (project.directory / "link").symlink_to(input_directory)
    (project.directory / "dev.csv").symlink_to(input_directory / "blob")
    for command in EXPERIMENT_COMMANDS:
        error_output = project.run_failing_command(command, override)
        assert error_output.startswith(f"error: {key}: ") and "is inside the run's directory" in error_output


def test_user_files_inside_run_are_unchanged_by_every_stage(project):
    project.run_command("prepare")
    (project.run_directory / "corpus" / "manifest.json").unlink()
    relative_paths = [
        "corpus/train/notes.parquet",
        "corpus/unfinished/notes.txt",
        "drivers/notes.txt",
        "pretraining/model/notes.txt",
        "pretraining/model/resume/notes.txt",
        "tasks/half/encoded/notes.txt",
        "trials/model/seed0/step-12/half/analysis.parquet",
    ]
    user_files = [write_file(project.run_directory / relative_path) for relative_path in relative_paths]
    project.run_command("run")
    assert [file.read_text() for file in user_files] == ["the user's file"] * len(relative_paths)
    assert (project.run_directory / "trials/model/seed0/step-12/half/all.parquet").exists()


def test_command_interrupted_before_first_record_can_be_repeated(project, monkeypatch):
    def write_file_and_interrupt(directory):
        (directory / "corpus.jsonl").write_bytes(b"")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("mcbert_ray.pipeline.preflight.write_synthetic_data", write_file_and_interrupt)
        project.invoke_cli("prepare", "demo", exit_status=130)
    assert "total:" in project.invoke_cli("plan", "demo")


def test_rerun_deletes_partial_files_and_keeps_hidden_user_file(project):
    project.run_command("pretrain")
    partial_files = [
        write_file(project.run_directory / path / PARTIAL_FILE_NAME) for path in (".", "corpus/train")
    ]
    user_file = write_file(project.run_directory / ".notes.partial")
    project.run_command("pretrain")
    assert not any(file.exists() for file in partial_files)
    assert user_file.exists()


def test_write_succeeds_if_partial_file_is_deleted_concurrently(tmp_path, monkeypatch):
    directory, deleted_paths = StoragePath.parse(tmp_path), []

    class RacingFileSystem(fs.LocalFileSystem):
        def move(self, source, target):
            if not deleted_paths:
                deleted_paths.append(source)
                directory.delete_temporary_files()
            super().move(source, target)

    monkeypatch.setattr(StoragePath, "filesystem", RacingFileSystem())
    (directory / "file").write_bytes(b"content")
    assert deleted_paths and read_tree(tmp_path) == {tmp_path / "file": b"content"}


def test_report_output_overwrites_only_unedited_report_files(project):
    project.run_command("run")
    output_directory, arguments = (
        project.directory / "paper",
        ("report", project.run_directory, "--output", "paper"),
    )
    page_file = write_file(output_directory / "report.html")
    assert f"{page_file} would be overwritten" in project.invoke_cli(*arguments, exit_status=1)
    assert read_tree(output_directory) == {page_file: b"the user's file"}

    page_file.rename(output_directory / "index.html")
    project.invoke_cli(*arguments)
    table_file = write_file(output_directory / "report" / "by-task.tex", "edited")
    assert f"{table_file} would be overwritten" in project.invoke_cli(*arguments, exit_status=1)
    assert table_file.read_text() == "edited"


def test_output_cache_deletes_stale_files_unless_edited(tmp_path):
    OutputCache(StoragePath.parse(tmp_path), "page", "first").write_files(
        {"report/a": b"a", "report/b": b"b"}
    )
    write_file(tmp_path / "report" / "a", "edited")
    OutputCache(StoragePath.parse(tmp_path), "page", "second").write_files({"report/c": b"c"})
    assert {file.name for file in (tmp_path / "report").glob("[!.]*")} == {"a", "c"}


def test_output_cache_can_be_written_after_interrupt(tmp_path):
    cache = OutputCache(StoragePath.parse(tmp_path), "page", "inputs")
    cache.write_files({"a": b"1", "b": b"1"})
    write_bytes = StoragePath.write_bytes

    def write_bytes_or_interrupt(file, content):
        if file.name == "b":
            raise KeyboardInterrupt
        write_bytes(file, content)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StoragePath, "write_bytes", write_bytes_or_interrupt)
        cache.write_files({"a": b"2", "b": b"2"})
    cache.write_files({"a": b"3", "b": b"3"})
    assert cache.read_if_current() == {"a": b"3", "b": b"3"}


def build_run_with_trials(directory, task_name, **sweep_settings):
    sweep_settings |= {"learning_rates": 3e-3, "batch_sizes": 8, "seeds": 1, "epochs": 8, "precision": "fp32"}
    prepared_run = PreparedRun(directory, {"bert": write_model(directory / "bert", "bert")}, **sweep_settings)
    write_scores(
        prepared_run, "bert", task_name, *list_grid_configurations(prepared_run.experiment.sweep), [100]
    )
    return prepared_run.run


@pytest.fixture
def tagging_run(tmp_path):
    return build_run_with_trials(tmp_path, "tagging")


@pytest.mark.parametrize("record_text", ["{}", "not JSON"])
def test_export_raises_for_user_directory_with_export_json(tagging_run, tmp_path, record_text):
    output_directory = tmp_path / "output"
    write_file(output_directory / "README.md")
    write_file(output_directory / "export.json", record_text)
    expected_files = read_tree(output_directory)
    with pytest.raises(McbertError, match="is not empty and has no valid export"):
        export_models(tagging_run, output_directory=StoragePath.parse(output_directory))
    assert read_tree(output_directory) == expected_files


@pytest.mark.parametrize("has_digests", [True, False])
def test_export_replaces_earlier_export_unless_edited(tagging_run, has_digests):
    def export_model_with_optional_digests():
        export_directory = Path(export_models(tagging_run)["tagging"].directory.path)
        record = json.loads((export_directory / "export.json").read_text())
        if not has_digests:
            record.pop("files", None)
            (export_directory / "export.json").write_text(json.dumps(record))
        return export_directory

    user_file = write_file(export_model_with_optional_digests() / "evaluation.txt")
    model_card_file = export_model_with_optional_digests() / "README.md"
    time.sleep(0.02)  # more than a kernel's timestamp resolution
    model_card_file.write_text("edited")
    with pytest.raises(McbertError, match=r"README\.md would be overwritten"):
        export_models(tagging_run)
    assert (model_card_file.read_text(), user_file.read_text()) == ("edited", "the user's file")


def test_submission_output_overwrites_only_unedited_submission_zip(tmp_path):
    for split in ("train", "dev", "test"):
        rows = (f"{'ab' if row_index % 2 else 'cd'} ef\t{row_index % 2}\n" for row_index in range(64))
        write_file(tmp_path / "glue" / "SST-2" / f"{split}.tsv", "sentence\tlabel\n" + "".join(rows))
    run = build_run_with_trials(tmp_path, "sst2", tasks=["sst2"], data=str(tmp_path / "glue"))
    output_file, text_file = tmp_path / "predictions.zip", write_file(tmp_path / "text.zip")
    for _ in range(2):
        write_submission(run, output_file=StoragePath.parse(output_file), allow_partial=True)
    with zipfile.ZipFile(output_file, "a") as archive:
        archive.writestr("RTE.tsv", "index\tprediction\n")
    for user_file in (
        output_file,
        text_file,
        Path(shutil.make_archive(tmp_path / "glue", "zip", tmp_path / "glue")),
    ):
        content = user_file.read_bytes()
        with pytest.raises(McbertError, match="would be overwritten"):
            write_submission(run, output_file=StoragePath.parse(user_file), allow_partial=True)
        assert user_file.read_bytes() == content
