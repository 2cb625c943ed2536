import zipfile
from pathlib import Path

import pytest
import transformers
from typer.testing import CliRunner

from mcbert_ray.cli import app
from mcbert_ray.errors import McbertError
from mcbert_ray.export.model import export_models
from mcbert_ray.export.submission import write_submission
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.sweep.space import list_grid_configurations
from mcbert_ray.tasks.readers.glue import GLUE_TASK_SPECS, read_unlabeled_examples
from tests.export.sweep_fixtures import write_scores
from tests.finetune import tiny_models

ROW_COUNT = 20
INDEX_LABELS, TWO_WAY_LABELS = {"0", "1"}, {"entailment", "not_entailment"}
THREE_WAY_LABELS = {"entailment", "neutral", "contradiction"}
ALLOWED_LABELS = dict.fromkeys(("CoLA", "SST-2", "MRPC", "QQP"), INDEX_LABELS) | dict.fromkeys(
    ("QNLI", "RTE"), TWO_WAY_LABELS
)
ALLOWED_LABELS |= dict.fromkeys(("MNLI-m", "MNLI-mm", "AX"), THREE_WAY_LABELS)


@pytest.fixture
def prepared_run(real_data_directory, tmp_path):
    """Return a run on the first rows of GLUE, where the model `uneven` is best only on CoLA."""
    for file in (real_data_directory / "glue").glob("*/*.tsv"):
        truncated_file = tmp_path / "glue" / file.parent.name / file.name
        truncated_file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("rb") as lines:
            truncated_file.write_bytes(b"".join(lines.readline() for _ in range(ROW_COUNT + 1)))
    qqp_test_tsv = "id\tquestion1\tquestion2\n" + "".join(
        f"{row_index}\tWhy {row_index}?\tHow?\n" for row_index in range(ROW_COUNT)
    )
    (tmp_path / "glue/QQP/test.tsv").write_text(qqp_test_tsv)
    model_directory = tiny_models.write_model(tmp_path / "model", "bert")
    sweep_overrides = {
        "learning_rates": 5e-3,
        "batch_sizes": 4,
        "seeds": 1,
        "epochs": 1,
        "tasks": list(GLUE_TASK_SPECS),
    }
    prepared_run = tiny_models.PreparedRun(
        tmp_path,
        {"uneven": model_directory, "even": model_directory},
        data=str(tmp_path / "glue"),
        **sweep_overrides,
    )
    (hyperparameters,) = list_grid_configurations(prepared_run.experiment.sweep)
    for task in GLUE_TASK_SPECS:
        write_scores(prepared_run, "even", task, hyperparameters, [60])
        write_scores(prepared_run, "uneven", task, hyperparameters, [90 if task == "cola" else 50])
    return prepared_run


def read_predictions(zip_file):
    labels_by_file = {}
    with zipfile.ZipFile(zip_file) as archive:
        for name in archive.namelist():
            header, *rows = (line.split("\t") for line in archive.read(name).decode().splitlines())
            assert header == ["index", "prediction"]
            assert [index for index, _ in rows] == [str(index) for index in range(len(rows))]
            labels_by_file[name.removesuffix(".tsv")] = [label for _, label in rows]
    return labels_by_file


def test_submission_has_server_file_names_and_labels_from_same_checkpoint(
    prepared_run, tmp_path, monkeypatch
):
    # A model trained on 20 rows of MNLI may have constant predictions, which `export_models` rejects.
    monkeypatch.setattr("mcbert_ray.export.retrain.is_constant_prediction", lambda *_: False)
    cli_output = CliRunner().invoke(app, ["submission", prepared_run.run.path], catch_exceptions=False).output
    labels_by_file = read_predictions(Path(prepared_run.run.path) / "submission.zip")

    assert "majority class" in cli_output and "subset" in cli_output and "uneven" not in cli_output
    assert labels_by_file.pop("WNLI") == ["0"] * 146
    assert {file_name: len(labels) for file_name, labels in labels_by_file.items()} == dict.fromkeys(
        [*ALLOWED_LABELS, "STS-B"], ROW_COUNT
    )
    assert all(
        set(labels_by_file[file_name]) <= allowed_labels
        for file_name, allowed_labels in ALLOWED_LABELS.items()
    )
    for task, file_name, test_file in (
        ("stsb", "STS-B", "STS-B/test.tsv"),
        ("mnli", "AX", "diagnostic/diagnostic.tsv"),
    ):
        pipeline = transformers.pipeline(
            "text-classification", export_models(prepared_run.run, task)[task].directory.path
        )
        pairs = read_unlabeled_examples(
            task, [StoragePath.parse(tmp_path / "glue" / test_file)]
        ).tokenizer_inputs
        predictions = pipeline(
            [{"text": first_text, "text_pair": second_text} for first_text, second_text in pairs],
            truncation=True,
        )
        if task == "stsb":
            expected_scores = [min(max(prediction["score"], 0), 5) for prediction in predictions]
            assert list(map(float, labels_by_file[file_name])) == pytest.approx(expected_scores, abs=1e-3)
        else:
            assert labels_by_file[file_name] == [prediction["label"] for prediction in predictions]


def test_incomplete_submission_raises_unless_partial(prepared_run, real_data_directory, tmp_path, capsys):
    (tmp_path / "glue/QQP/test.tsv").unlink()
    (prepared_run.run / "trials/even/seed0/published/cola").delete()
    with pytest.raises(McbertError, match=r"no trial has finished on cola, and .* no test file for QQP"):
        write_submission(prepared_run.run, model_filter="even")
    assert not (prepared_run.run / "submission.zip").exists()

    (prepared_run.run / "trials/even/seed0/published/rte").delete()
    zip_file = write_submission(
        prepared_run.run,
        model_filter="even",
        data_directory=StoragePath.parse(real_data_directory / "glue-parquet"),
        allow_partial=True,
    )
    row_counts = {name: len(labels) for name, labels in read_predictions(zip_file.path).items()}
    assert row_counts == {"MRPC": 1725, "STS-B": 1379, "WNLI": 146}
    assert "will reject" in capsys.readouterr().out


def test_submission_to_unwritable_file_raises_before_training(prepared_run, tmp_path, monkeypatch):
    monkeypatch.setattr("mcbert_ray.export.submission.retrain_best_trial", None)
    (tmp_path / "file").touch()
    (tmp_path / "directory.zip").mkdir()
    for relative_path, message in (("file/glue.zip", "cannot write"), ("directory.zip", "must be a file")):
        with pytest.raises(McbertError, match=message):
            write_submission(prepared_run.run, output_file=StoragePath.parse(tmp_path / relative_path))
