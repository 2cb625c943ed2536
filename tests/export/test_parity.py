"""Compares fine-tuning with a plain training loop over Transformers' heads and losses."""

import numpy as np
import pytest
import torch
import transformers

from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.export.retrain import retrain_best_trial
from mcbert_ray.export.serialization import build_model_files
from mcbert_ray.finetune.hyperparameters import Hyperparameters
from mcbert_ray.finetune.transformers_model import AUTO_CLASS_SUFFIXES
from mcbert_ray.ops import IGNORE_INDEX
from mcbert_ray.progress import Progress
from mcbert_ray.sweep.trials import SweepCell, Trial
from tests.finetune import tiny_models

LEARNING_RATE, BATCH_SIZE = 1e-3, 6
DROPOUT_KEYS = ("hidden_dropout_prob", "attention_probs_dropout_prob")
NATIVE_FAMILIES = [family for family in tiny_models.MODEL_FAMILIES if family != "distilbert"]


@pytest.fixture(scope="module")
def prepared_run(tmp_path_factory):
    return tiny_models.prepare_all_families(tmp_path_factory.mktemp("run"), dict.fromkeys(DROPOUT_KEYS, 0.0))


def export_and_load_model(prepared_run, family, kind, learning_rate, directory):
    prepared_run.prepare_inputs(family, kind)
    hyperparameters = Hyperparameters(
        learning_rate, BATCH_SIZE, seed=3, epochs=1, weight_decay=1.0, precision="fp32"
    )
    trial = Trial(SweepCell(family, 0, "published", kind), hyperparameters, status="done", scores=(0,))
    retrained_trial = retrain_best_trial(StoredRun.from_directory(prepared_run.run), [trial], Progress())
    directory.mkdir()
    for name, content in build_model_files(retrained_trial).items():
        (directory / name).write_bytes(content)
    model_class = getattr(transformers, f"AutoModel{AUTO_CLASS_SUFFIXES[kind]}")
    model, loading_info = model_class.from_pretrained(directory, output_loading_info=True)
    assert not any(loading_info.values())
    return model, retrained_trial.task_data


def compute_reference_loss(model, task_data, indices):
    examples = task_data.tokenized_train
    if task_data.kind == "qa" and len(indices) > 1:  # the reference loss would include padding
        return torch.stack(
            [compute_reference_loss(model, task_data, index) for index in indices[:, None]]
        ).mean()

    def pad_token_values(token_values, padding_value=0):
        rows = [
            torch.tensor(token_values[examples.get_token_indices(index)]).long() for index in indices[:, None]
        ]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=padding_value)

    inputs = {
        "input_ids": pad_token_values(examples.ids),
        "attention_mask": pad_token_values(np.ones_like(examples.ids)),
    }
    if model.config.model_type != "modernbert":
        inputs["token_type_ids"] = pad_token_values(examples.segments)
    if task_data.kind == "tagging":
        return model(**inputs, labels=pad_token_values(examples.targets, IGNORE_INDEX)).loss
    targets = torch.tensor(examples.targets[indices])
    if task_data.kind == "qa":
        return model(**inputs, start_positions=targets[:, 0], end_positions=targets[:, 1]).loss
    if task_data.kind == "regression":
        return model(
            **inputs, labels=(targets.float() - task_data.record.offset) / task_data.record.scale
        ).loss
    return model(**inputs, labels=targets).loss


@torch.no_grad()
def standardize_outputs(model, record):
    """Undo the export's label scaling in `model`, using `record.offset` and `record.scale`."""
    if record.kind == "regression":
        output_layer = getattr(model.classifier, "out_proj", model.classifier)
        output_layer.weight /= record.scale
        output_layer.bias.sub_(record.offset).div_(record.scale)


@pytest.mark.parametrize("kind", tiny_models.TASK_KINDS)
@pytest.mark.parametrize("family", NATIVE_FAMILIES)
def test_finetuning_epoch_yields_same_weights_as_transformers_with_adamw(
    prepared_run, tmp_path, family, kind
):
    reference_model, task_data = export_and_load_model(prepared_run, family, kind, 0.0, tmp_path / "before")
    actual_model, _ = export_and_load_model(prepared_run, family, kind, LEARNING_RATE, tmp_path / "after")
    standardize_outputs(reference_model, task_data.record)
    standardize_outputs(actual_model, task_data.record)
    parameter_groups = [
        {
            "params": [weight for weight in reference_model.parameters() if (weight.ndim > 1) == has_decay],
            "weight_decay": float(has_decay),
        }
        for has_decay in (True, False)
    ]
    optimizer = torch.optim.AdamW(parameter_groups, LEARNING_RATE, betas=(0.9, 0.98), eps=1e-6)
    batches = torch.tensor(np.random.default_rng(3).permutation(len(task_data.tokenized_train))).split(
        BATCH_SIZE
    )
    lr_scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 1, len(batches))
    for indices in batches:
        compute_reference_loss(reference_model.train(), task_data, indices.numpy()).backward()
        optimizer.step()
        lr_scheduler.step()
        optimizer.zero_grad()
    torch.testing.assert_close(
        actual_model.state_dict(), reference_model.state_dict(), atol=LEARNING_RATE / 10, rtol=0
    )
