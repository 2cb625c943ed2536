import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from scipy import stats
from seqeval.metrics import f1_score
from typer.testing import CliRunner

from mcbert_ray.cli import app
from mcbert_ray.errors import McbertError
from mcbert_ray.export.model import export_models
from mcbert_ray.pipeline.run import run_pipeline
from mcbert_ray.storage.path import StorageError, StoragePath
from mcbert_ray.sweep.queries import read_experiment_trials
from mcbert_ray.sweep.space import list_grid_configurations
from mcbert_ray.tasks import store
from mcbert_ray.tasks.question_answering import score_answer
from tests.export.sweep_fixtures import run_single_trial, write_scores
from tests.finetune import tiny_models

SINGLE_TRIAL_SWEEP = {"learning_rates": 5e-3, "batch_sizes": 12, "seeds": 1, "epochs": 4, "precision": "fp32"}


@pytest.fixture(scope="module", autouse=True)
def use_single_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # a sweep's actors also use 1 thread
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def prepared_run(tmp_path_factory):
    return tiny_models.prepare_all_families(tmp_path_factory.mktemp("run"), **SINGLE_TRIAL_SWEEP)


def classify_examples(directory, dev_examples):
    inputs = (
        dev_examples.texts
        if dev_examples.pairs is None
        else [
            {"text": first_text, "text_pair": second_text}
            for first_text, second_text in dev_examples.tokenizer_inputs
        ]
    )
    return transformers.pipeline("text-classification", directory)(inputs, truncation=True, batch_size=8)


def compute_accuracy(directory, dev_examples, class_names):
    prediction_label_pairs = zip(classify_examples(directory, dev_examples), dev_examples.labels, strict=True)
    return np.mean(
        [prediction["label"] == class_names[label] for prediction, label in prediction_label_pairs]
    )


def compute_correlation(directory, dev_examples, _):
    predicted_labels = [prediction["score"] for prediction in classify_examples(directory, dev_examples)]
    assert abs(np.mean(predicted_labels) - np.mean(dev_examples.labels)) < np.std(dev_examples.labels)
    labels = dev_examples.labels
    return (stats.pearsonr(predicted_labels, labels)[0] + stats.spearmanr(predicted_labels, labels)[0]) / 2


def compute_entity_f1(directory, dev_examples, class_names):
    tagged_texts = transformers.pipeline("token-classification", directory)(dev_examples.texts)
    predicted_tags = []
    for text, tokens in zip(dev_examples.texts, tagged_texts, strict=True):
        tags = {token["start"]: token["entity"] for token in tokens}
        predicted_tags.append([tags.get(word.start(), "O") for word in re.finditer(r"\S+", text)])
    return f1_score([[class_names[tag] for tag in tags] for tags in dev_examples.labels], predicted_tags)


@torch.no_grad()
def compute_squad_score(directory, dev_examples, _):
    """Return the mean score by exhaustive span search, since Transformers 5 has no qa pipeline."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model, scores = transformers.AutoModelForQuestionAnswering.from_pretrained(directory), []
    stride = (tiny_models.MAX_LENGTH // 2 + 2 - tokenizer.num_special_tokens_to_add(pair=True)) // 2
    window_options = {"truncation": "only_second", "stride": stride, "return_overflowing_tokens": True}
    for (question, passage), label in zip(dev_examples.tokenizer_inputs, dev_examples.labels, strict=True):
        windows = tokenizer(question, passage, padding=True, return_tensors="pt", **window_options)
        model_output = model(**{name: windows[name] for name in tokenizer.model_input_names})
        spans, no_answer_score = (
            [],
            (model_output.start_logits[:, 0] + model_output.end_logits[:, 0]).min().item(),
        )
        for window, start_logits, end_logits in zip(
            windows.encodings, *map(torch.Tensor.tolist, model_output[:2]), strict=True
        ):
            passage_token_indices = [
                token_index for token_index, sequence_id in enumerate(window.sequence_ids) if sequence_id == 1
            ]
            spans += [
                (
                    start_logits[start_index] + end_logits[end_index],
                    passage[window.offsets[start_index][0] : window.offsets[end_index][1]],
                )
                for start_index in passage_token_indices
                for end_index in passage_token_indices
                if start_index <= end_index
            ]
        scores.append(score_answer(max([*spans, (no_answer_score, "")])[1], label["texts"]))
    return np.mean(scores)


REFERENCE_SCORERS = {
    "classification": compute_accuracy,
    "regression": compute_correlation,
    "tagging": compute_entity_f1,
    "qa": compute_squad_score,
}


@pytest.mark.parametrize("kind", tiny_models.TASK_KINDS)
@pytest.mark.parametrize("family", tiny_models.MODEL_FAMILIES)
def test_exported_model_has_trial_dev_score_in_transformers(prepared_run, tmp_path, capsys, family, kind):
    trial_score = run_single_trial(prepared_run, family, kind)
    directory, score = export_models(
        prepared_run.run, kind, family, output_directory=StoragePath.parse(tmp_path)
    )[kind]
    dev_examples = store.read_examples(prepared_run.run, kind, "dev")
    class_names = store.read_evaluator(prepared_run.run, kind).classes

    assert score > (70 if kind == "classification" else 40)  # above a constant predictor's score
    assert score == pytest.approx(trial_score, abs=1e-3)
    assert score == pytest.approx(
        100 * REFERENCE_SCORERS[kind](directory.path, dev_examples, class_names), abs=0.005
    )
    assert f"dev score {score:.2f}" in capsys.readouterr().out
    model_card = (tmp_path / "README.md").read_text()
    assert f"Dev score: {score:.2f}" in model_card
    assert "<b>" not in model_card and str(prepared_run.run.parent) not in model_card
    if family == "bert":
        exec(
            re.search(r"this directory\n(.*?)```", model_card, re.DOTALL)[1],
            {"model_directory": directory.path},
        )


@pytest.fixture
def scored_run(tmp_path):
    """Return a run where the model `noisy` has the best trial on both tasks, but 1 seed on `tagging`."""
    model_directory = tiny_models.write_model(tmp_path / "model", "bert")
    sweep_overrides = SINGLE_TRIAL_SWEEP | {"learning_rates": [1e-3, 2e-3], "seeds": 2, "epochs": 1}
    prepared_run = tiny_models.PreparedRun(
        tmp_path, {"steady": model_directory, "noisy": model_directory}, **sweep_overrides
    )
    low_lr_hyperparameters, high_lr_hyperparameters = list_grid_configurations(prepared_run.experiment.sweep)
    for model_name, task, hyperparameters, scores_by_seed in (
        ("steady", "tagging", low_lr_hyperparameters, [50, 70]),
        ("steady", "tagging", high_lr_hyperparameters, [40, 75]),
        ("noisy", "tagging", low_lr_hyperparameters, [99]),
        ("steady", "qa", low_lr_hyperparameters, [50, 50]),
        ("noisy", "qa", high_lr_hyperparameters, [99, 10]),
    ):
        for seed, score in enumerate(scores_by_seed):
            write_scores(prepared_run, model_name, task, replace(hyperparameters, seed=seed), [score])
    return prepared_run


def read_exported_trial(directory):
    record = json.loads((Path(directory) / "export.json").read_text())
    return record["model"], record["learning_rate"], record["seed"]


def test_export_command_selects_best_trial_per_task_in_moved_run(scored_run, tmp_path_factory):
    moved_run = shutil.move(scored_run.run.path, tmp_path_factory.mktemp("destination"))
    shutil.rmtree(scored_run.run.parent.path)
    assert CliRunner().invoke(app, ["export", moved_run], catch_exceptions=False).exit_code == 0
    assert read_exported_trial(f"{moved_run}/export/tagging") == ("steady", 1e-3, 1)
    assert read_exported_trial(f"{moved_run}/export/qa") == ("noisy", 2e-3, 0)

    CliRunner().invoke(
        app, ["export", moved_run, "--task", "qa", "--model", "steady", "--budget", "published"]
    )
    assert read_exported_trial(f"{moved_run}/export/qa") == ("steady", 1e-3, 0)


def test_export_with_invalid_option_raises_and_keeps_user_file(scored_run, tmp_path):
    user_file = tmp_path / "user" / "README.md"
    user_file.parent.mkdir()
    user_file.write_text("notes")
    for run, options, message in (
        (scored_run.run, {"task_filter": "taging"}, "did you mean 'tagging'"),
        (scored_run.run, {"model_filter": "x"}, "choose from noisy, steady"),
        (scored_run.run, {"budget_filter": "2e18"}, "choose from published"),
        (
            scored_run.run,
            {"task_filter": "qa", "output_directory": StoragePath.parse(user_file.parent)},
            "set --output to a new directory",
        ),
        (
            scored_run.run,
            {"task_filter": "qa", "output_directory": StoragePath.parse(user_file)},
            "set --output to a new directory",
        ),
        (scored_run.run.parent, {}, "has no experiment.json"),
    ):
        with pytest.raises(McbertError, match=message):
            export_models(run, **options)
    assert user_file.read_text() == "notes"
    (scored_run.run / "trials").delete()
    with pytest.raises(McbertError, match="no finished trial"):
        export_models(scored_run.run)


def test_export_to_unwritable_directory_raises_before_training(scored_run, monkeypatch):
    def raise_storage_error(directory):
        raise StorageError(f"cannot write in {directory}")

    (scored_run.run / "export/qa/export.json").write_record({})
    # File modes do not restrict root, so the error is injected.
    monkeypatch.setattr(StoragePath, "validate_writable", raise_storage_error)
    monkeypatch.setattr("mcbert_ray.export.model.retrain_best_trial", None)
    with pytest.raises(StorageError):
        export_models(scored_run.run, "qa")


@pytest.mark.parametrize("model_id", ["FacebookAI/roberta-base", "distilbert/distilbert-base-uncased"])
def test_exported_tokenizer_yields_same_ids_as_published_tokenizer(
    find_hub_model_directory, tmp_path, model_id
):
    source_directory, family = (
        find_hub_model_directory(model_id),
        model_id.partition("/")[2].partition("-")[0],
    )
    source_tokenizer = transformers.AutoTokenizer.from_pretrained(source_directory)
    model_directory = tiny_models.write_model(tmp_path / "model", family, vocab_size=len(source_tokenizer))
    shutil.copy(source_directory / "tokenizer.json", model_directory)
    prepared_run = tiny_models.PreparedRun(
        tmp_path, {family: model_directory}, **SINGLE_TRIAL_SWEEP | {"epochs": 1}
    )
    write_scores(
        prepared_run, family, "regression", *list_grid_configurations(prepared_run.experiment.sweep), [0]
    )
    exported_tokenizer = transformers.AutoTokenizer.from_pretrained(
        export_models(prepared_run.run)["regression"].directory.path
    )
    text_pair = "Café, naïve 東京!", "It's 3.5%"
    assert exported_tokenizer(*text_pair).input_ids == source_tokenizer(*text_pair).input_ids


@pytest.mark.slow
def test_published_models_can_be_swept_and_exported(find_hub_model_directory, start_local_ray, tmp_path):
    model_directories = {
        "roberta": find_hub_model_directory("FacebookAI/roberta-base"),
        "distilbert": find_hub_model_directory("distilbert/distilbert-base-uncased"),
    }
    sweep_overrides = SINGLE_TRIAL_SWEEP | {
        "learning_rates": 5e-5,
        "batch_sizes": 4,
        "epochs": 2,
        "precision": "auto",
    }
    prepared_run = tiny_models.PreparedRun(
        tmp_path,
        model_directories,
        tasks=[tiny_models.write_task(tmp_path / "task", "tagging")],
        **sweep_overrides,
    )
    run_pipeline(prepared_run.experiment, ["sweep"])
    trials = read_experiment_trials(prepared_run.run, prepared_run.experiment)
    assert [trial.score > 90 for trial in trials] == [True, True]
    dev_examples = store.read_examples(prepared_run.run, "tagging", "dev")
    evaluator = store.read_evaluator(prepared_run.run, "tagging")
    for model_name in model_directories:
        directory, score = export_models(prepared_run.run, model_filter=model_name)["tagging"]
        assert score > 90
        assert score == pytest.approx(
            100 * compute_entity_f1(directory.path, dev_examples, evaluator.classes)
        )
