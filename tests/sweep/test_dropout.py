"""`sweep.dropout` sets the same fine-tuning dropout probability for every model of an experiment."""

import json
from dataclasses import replace

import numpy as np
import pytest

from mcbert_ray.config.stored import apply_stored_defaults
from mcbert_ray.finetune.trainer import FineTuner
from mcbert_ray.sweep.space import list_grid_configurations
from mcbert_ray.sweep.store import write_trial
from tests.finetune import tiny_models
from tests.sweep.fakes import SweepHarness, create_completed_trial, read_current_trials

DROPOUT_KEYS = {
    "bert": ("hidden_dropout_prob", "attention_probs_dropout_prob"),
    "modernbert": ("mlp_dropout", "embedding_dropout", "attention_dropout"),
    "distilbert": ("dropout", "attention_dropout", "seq_classif_dropout"),
}


@pytest.mark.parametrize("family", DROPOUT_KEYS)
def test_default_dropout_overrides_checkpoint_dropout(tmp_path, family):
    model_directories = {
        f"dropout{dropout_probability}": tiny_models.write_model(
            tmp_path / str(dropout_probability),
            family,
            **dict.fromkeys(DROPOUT_KEYS[family], dropout_probability),
        )
        for dropout_probability in (0.0, 0.1)
    }
    prepared_run, fine_tuner = (
        tiny_models.PreparedRun(tmp_path, model_directories, epochs=1),
        FineTuner("cpu"),
    )
    [hyperparameters] = list_grid_configurations(prepared_run.experiment.sweep)[:1]

    def compute_dev_outputs(model_name, hyperparameters):
        return tiny_models.run_epochs(
            fine_tuner, prepared_run.prepare_inputs(model_name, "regression"), hyperparameters
        )[0].dev_outputs

    expected_outputs = compute_dev_outputs("dropout0.1", replace(hyperparameters, dropout=None))
    np.testing.assert_array_equal(compute_dev_outputs("dropout0.0", hyperparameters), expected_outputs)
    assert not np.array_equal(
        compute_dev_outputs("dropout0.0", replace(hyperparameters, dropout=None)), expected_outputs
    )


def test_run_with_format_1_trials_keeps_checkpoint_dropout_until_key_is_set(tmp_path):
    experiment = SweepHarness(tmp_path).create_experiment()
    record = json.loads((record_file := experiment.run / "experiment.json").read_bytes())
    del record["experiment"]["sweep"]["dropout"]
    record_file.write_bytes(json.dumps(record).encode())
    assert apply_stored_defaults(experiment).sweep.dropout == 0.1

    write_trial(
        experiment.run,
        stored_trial := create_completed_trial(
            replace(list_grid_configurations(experiment.sweep)[0], dropout=None)
        ),
    )
    assert read_current_trials(experiment.run) == [stored_trial]
    assert stored_trial.settings in list_grid_configurations(apply_stored_defaults(experiment).sweep)

    changed_experiment = SweepHarness(tmp_path).create_experiment(dropout=0.1)
    assert (
        apply_stored_defaults(changed_experiment).sweep.dropout == 0.1
        and read_current_trials(changed_experiment.run) == []
    )
    write_trial(
        changed_experiment.run,
        new_trial := create_completed_trial(list_grid_configurations(changed_experiment.sweep)[0]),
    )
    assert new_trial.id != stored_trial.id and read_current_trials(changed_experiment.run) == [new_trial]
