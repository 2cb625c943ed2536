import tempfile
from dataclasses import replace

import numpy as np
import pytest
import torch

from mcbert_ray.finetune.hyperparameters import Hyperparameters
from mcbert_ray.finetune.task_model import TaskModel
from mcbert_ray.finetune.trainer import FineTuner
from mcbert_ray.finetune.transformers_model import TransformersTaskModel
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.tasks import store
from tests.finetune import tiny_models

BASE_HYPERPARAMETERS = Hyperparameters(learning_rate=5e-3, batch_size=16, seed=0, epochs=2, precision="fp32")


@pytest.fixture(scope="module")
def prepared_run(tmp_path_factory):
    return tiny_models.prepare_all_families(tmp_path_factory.mktemp("run"))


def compute_final_logits(fine_tuner, inputs, hyperparameters):
    return tiny_models.run_epochs(fine_tuner, inputs, hyperparameters)[-1].dev_outputs


@pytest.mark.parametrize(
    ("model_name", "precision"), [("bert", "auto"), ("bert", "fp16"), ("distilbert", "auto")]
)
def test_trial_depends_on_seed_and_not_on_earlier_trials(prepared_run, model_name, precision):
    inputs = prepared_run.prepare_inputs(model_name, "classification")
    hyperparameters = replace(BASE_HYPERPARAMETERS, precision=precision)
    expected_logits = compute_final_logits(FineTuner("cpu"), inputs, hyperparameters)

    reused_tuner = FineTuner("cpu")
    reused_tuner.run_to_completion(
        *prepared_run.prepare_inputs("electra", "tagging"), replace(hyperparameters, epochs=1)
    )
    assert not np.array_equal(
        compute_final_logits(reused_tuner, inputs, replace(hyperparameters, seed=1)), expected_logits
    )
    reused_tuner.run_to_completion(
        *inputs, replace(hyperparameters, learning_rate=1e30, batch_size=20, layer_decay=0.5, weight_decay=0)
    )
    assert np.array_equal(compute_final_logits(reused_tuner, inputs, hyperparameters), expected_logits)


@pytest.mark.parametrize("model_name", ["bert", "distilbert"])
def test_every_training_step_has_dropout_enabled(prepared_run, model_name, monkeypatch):
    training_flags, model_class = [], TaskModel if model_name == "bert" else TransformersTaskModel
    forward = model_class.forward

    def record_training_flags(task_model, tokens):
        if torch.is_grad_enabled():
            training_flags.append(all(module.training for module in task_model.modules()))
        return forward(task_model, tokens)

    monkeypatch.setattr(model_class, "forward", record_training_flags)
    FineTuner("cpu").run_to_completion(
        *prepared_run.prepare_inputs(model_name, "regression"), BASE_HYPERPARAMETERS
    )
    assert training_flags == [True] * 8


def test_checkpoints_with_same_architecture_share_model_but_not_weights(tmp_path):
    model_directories = {
        name: tiny_models.write_model(tmp_path / name, "bert", initializer_range=initializer_range)
        for name, initializer_range in (("first", 0.1), ("second", 0.2))
    }
    prepared_run, fine_tuner = tiny_models.PreparedRun(tmp_path, model_directories), FineTuner("cpu")
    first_logits, second_logits = (
        compute_final_logits(
            fine_tuner, prepared_run.prepare_inputs(name, "regression"), BASE_HYPERPARAMETERS
        )
        for name in model_directories
    )
    assert not np.array_equal(first_logits, second_logits)
    assert np.array_equal(
        second_logits,
        compute_final_logits(
            FineTuner("cpu"), prepared_run.prepare_inputs("second", "regression"), BASE_HYPERPARAMETERS
        ),
    )


@pytest.mark.parametrize("kind", tiny_models.TASK_KINDS)
def test_nonfinite_trial_is_diverged_and_has_score_for_every_epoch(prepared_run, kind):
    finetune_result = FineTuner("cpu").run_to_completion(
        *prepared_run.prepare_inputs("bert", kind), replace(BASE_HYPERPARAMETERS, learning_rate=1e30)
    )
    assert finetune_result.diverged
    assert np.isfinite(finetune_result.scores).all()
    assert finetune_result.predictions.shape[:2] == (2, 24)


@pytest.mark.parametrize(("kind", "expected_score"), [("regression", 0), ("classification", 50)])
def test_trial_with_constant_predictions_is_diverged(prepared_run, tmp_path, kind, expected_score):
    (file := tmp_path / "rows.csv").write_text("text,label\n" + "ab,0\nab,1\n" * 10)
    tasks = [{"name": "same", "train": str(file), "dev": str(file), "kind": kind}]
    constant_run = tiny_models.PreparedRun(
        tmp_path, {"bert": prepared_run.checkpoints["bert"].directory}, tasks=tasks
    )
    finetune_result = FineTuner("cpu").run_to_completion(
        *constant_run.prepare_inputs("bert", "same"), BASE_HYPERPARAMETERS
    )
    assert (finetune_result.diverged, finetune_result.scores) == (True, [expected_score, expected_score])
    finetune_result = FineTuner("cpu").run_to_completion(
        *prepared_run.prepare_inputs("bert", kind), replace(BASE_HYPERPARAMETERS, epochs=5)
    )
    assert not finetune_result.diverged


@pytest.mark.parametrize(("model_name", "layer_prefix"), [("bert", "blocks"), ("distilbert", "layer")])
def test_layer_decay_scales_learning_rate_by_depth_from_head(prepared_run, model_name, layer_prefix):
    inputs, fine_tuner = prepared_run.prepare_inputs(model_name, "classification"), FineTuner("cpu")
    single_step_hyperparameters = replace(
        BASE_HYPERPARAMETERS, epochs=1, batch_size=60, weight_decay=0, layer_decay=0.5
    )

    def compute_trained_weights(learning_rate):
        (epoch_result,) = tiny_models.run_epochs(
            fine_tuner, inputs, replace(single_step_hyperparameters, learning_rate=learning_rate)
        )
        return {name: weight.clone() for name, weight in epoch_result.master_weights.items()}

    initial_weights, updated_weights = compute_trained_weights(0.0), compute_trained_weights(0.08)
    expected_updates = {
        "head" if model_name == "bert" else "classifier": 0.08,
        f"{layer_prefix}.1.": 0.04,
        f"{layer_prefix}.0.": 0.02,
    }
    for name_part, learning_rate in (expected_updates | {"word": 0.01}).items():
        max_update = max(
            (updated_weights[name] - initial_weights[name]).abs().max()
            for name in initial_weights
            if name_part in name
        )
        assert max_update == pytest.approx(learning_rate, rel=0.01)


@pytest.mark.parametrize("model_name", ["bert", "distilbert"])
def test_remote_checkpoint_yields_same_scores_and_leaves_no_local_copy(
    prepared_run, model_name, tmp_path, monkeypatch
):
    """The local copy must be deleted while the `FineTuner` exists: a killed actor runs no cleanup."""
    local_directory, encoded_directory = prepared_run.prepare_inputs(model_name, "regression")
    remote_directory = StoragePath("mock", f"bucket/{model_name}")  # pyarrow's in-memory file system
    remote_directory.filesystem.create_dir(remote_directory.path)
    local_directory.copy_to(remote_directory)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    fine_tuner = FineTuner("cpu")
    assert (
        fine_tuner.run_to_completion(local_directory, encoded_directory, BASE_HYPERPARAMETERS).scores
        == fine_tuner.run_to_completion(remote_directory, encoded_directory, BASE_HYPERPARAMETERS).scores
    )
    assert not list(tmp_path.glob("mcbert-*"))


def test_transformers_roberta_variant_is_truncated_to_its_position_count(tmp_path):
    model_directory = tiny_models.write_model(tmp_path / "model", "roberta", hidden_act="relu")
    # Transformers uses model_max_length=1e30 as the sentinel for an unknown maximum length.
    (model_directory / "tokenizer_config.json").write_text('{"model_max_length": 1e30}')
    inputs = tiny_models.PreparedRun(tmp_path, {"variant": model_directory}).prepare_inputs(
        "variant", "regression"
    )
    assert store.read_encoded_record(inputs[1]).limit == tiny_models.MAX_LENGTH
    assert not FineTuner("cpu").run_to_completion(*inputs, BASE_HYPERPARAMETERS).diverged
