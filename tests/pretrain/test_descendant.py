"""A model with `init_from` keeps its parent's configuration, and records the parent's identity."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import transformers
import yaml

from experiments.benchmarks.leakage import train_and_measure_leakage
from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.config.load import load_experiment
from mcbert_ray.export.model_card import build_model_card
from mcbert_ray.export.retrain import retrain_best_trial
from mcbert_ray.finetune.hyperparameters import Hyperparameters
from mcbert_ray.finetune.trainer import FineTuner
from mcbert_ray.pretrain import resume
from mcbert_ray.progress import Progress
from mcbert_ray.report.costs import format_settings
from mcbert_ray.sweep.space import list_grid_configurations
from mcbert_ray.sweep.trials import SweepCell, Trial
from mcbert_ray.tasks.store import ensure_task_tokenized
from tests.finetune import tiny_models
from tests.model.parity import assert_matches_transformers_on_text
from tests.support import create_small_experiment, prepare_plan, train_without_ray

MINILM_MODEL_ID = "sentence-transformers/all-MiniLM-L6-v2"
PARENT_SETTINGS = {
    "bert": {"hidden_dropout_prob": 0.2},
    "roberta": {},
    "electra": {},
    "modernbert": {"classifier_pooling": "mean"},
}


def write_parent_model(directory, model_type):
    tiny_models.write_model(directory, model_type, **PARENT_SETTINGS[model_type])
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": tiny_models.MAX_LENGTH,
    }
    special_tokens = {"pad_token": "[PAD]", "mask_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config | special_tokens))
    (directory / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    return directory


def build_settings(directory, parent_directory, objective_name, **pretrain_settings):
    settings = create_small_experiment(directory, objective_name)
    del settings["corpus"]["vocab_size"], settings["pretrain"]["size"]
    settings["pretrain"] |= {"init_from": str(parent_directory), "steps": 2} | pretrain_settings
    return settings


@pytest.mark.parametrize(
    ("model_type", "objective_name", "model_class"),
    [
        ("bert", "electra", "BertModel"),
        ("bert", "roberta", "BertForMaskedLM"),
        ("roberta", "roberta", "RobertaForMaskedLM"),
        ("electra", "electra", "ElectraForPreTraining"),
        ("modernbert", "mcbert", "ModernBertModel"),
    ],
)
def test_descendant_with_unchanged_weights_is_fine_tuned_exactly_like_parent(
    tmp_path, model_type, objective_name, model_class
):
    parent_directory = write_parent_model(tmp_path / "parent", model_type)
    train_without_ray(
        plan := prepare_plan(build_settings(tmp_path, parent_directory, objective_name, learning_rate=1e-300))
    )
    descendant_directory = Path(plan.checkpoints[0].directory.path)
    configs = [
        json.loads((directory / "config.json").read_text())
        for directory in (parent_directory, descendant_directory)
    ]
    assert configs[1] == configs[0] | {"architectures": [model_class]}
    assert (
        transformers.AutoTokenizer.from_pretrained(descendant_directory).model_max_length
        == tiny_models.MAX_LENGTH
    )
    assert not getattr(transformers, model_class).from_pretrained(
        descendant_directory, output_loading_info=True
    )[1]["missing_keys"]
    assert_matches_transformers_on_text(descendant_directory)

    run = tiny_models.PreparedRun(
        tmp_path / "sweep", {"parent": parent_directory, "descendant": descendant_directory}, epochs=1
    )
    hyperparameters = replace(list_grid_configurations(run.experiment.sweep)[0], learning_rate=1e-3)
    logits = [
        tiny_models.run_epochs(FineTuner("cpu"), run.prepare_inputs(name, "classification"), hyperparameters)[
            0
        ].dev_outputs
        for name in run.checkpoints
    ]
    np.testing.assert_array_equal(*logits)


def test_bert_objective_adds_segment_row_to_roberta_parent(tmp_path):
    train_without_ray(
        plan := prepare_plan(
            build_settings(tmp_path, write_parent_model(tmp_path / "parent", "roberta"), "bert")
        )
    )
    model = transformers.AutoModelForMaskedLM.from_pretrained(plan.checkpoints[0].directory.path)
    assert model.roberta.embeddings.token_type_embeddings.num_embeddings == 2


def test_checkpoint_report_and_model_card_have_resolved_values_and_parent(tmp_path):
    settings = build_settings(tmp_path, write_parent_model(tmp_path / "parent", "bert"), "roberta")
    settings["sweep"] = {"tasks": [tiny_models.write_task(tmp_path / "task", "classification")]}
    train_without_ray(plan := prepare_plan(settings))
    record = plan.checkpoints[0].read_record()
    size = {"layers": 2, "width": 32, "ffn": 48, "heads": 2}
    assert (record["resolved"]["size"], record["resolved"]["learning_rate"]) == (size, 1e-3)
    assert record["parent"] == {
        "id": "parent",
        "revision": record["parent"]["revision"],
        "license": "apache-2.0",
    }
    assert record["parent"]["revision"].startswith("files ")
    assert record["randomly_initialized"] == ["bias", "token_head"]
    assert "3072" not in json.dumps(record["settings"]["settings"])

    experiment = load_experiment(settings)
    plan.layout.experiment_file.write_record({"experiment": experiment.model_dump(mode="json")})
    report_settings = yaml.safe_load(format_settings(run := StoredRun.from_directory(plan.run)))
    assert (report_settings["pretrain"]["size"], report_settings["pretrain"]["learning_rate"]) == (size, 1e-3)
    assert report_settings["models"]["model"]["parent"] == record["parent"]

    ensure_task_tokenized(experiment, "classification", plan.checkpoints[0])
    cell = SweepCell("model", 0, "step-2", "classification")
    trial = Trial(cell, Hyperparameters(5e-3, 16, 0, epochs=8), status="done", scores=(0,))
    model_card = build_model_card(run, retrain_best_trial(run, [trial], Progress()))
    assert (
        "license: apache-2.0" in model_card
        and "| base model | parent |" in model_card
        and str(tmp_path) not in model_card
    )
    assert "layers 2, width 32" in model_card and "random weights | bias, token\\_head |" in model_card


def test_mcbert_candidates_do_not_reveal_replacements_with_init_from(
    tmp_path, find_hub_model_directory, real_data_directory
):
    find_hub_model_directory(MINILM_MODEL_ID)
    settings = build_settings(tmp_path, MINILM_MODEL_ID, "mcbert", steps=10, batch_size=4)
    settings["corpus"] = {
        "sources": {"path": f"{real_data_directory}/corpus/wikipedia", "max_files": 1},
        "sequence_length": 32,
    }
    [(_, leakage_aucs)] = train_and_measure_leakage(plan := prepare_plan(settings), token_count=4096)
    assert max(leakage_aucs) < 0.6
    parent_record = plan.checkpoints[0].read_record()["parent"]
    assert (parent_record["id"], parent_record["revision"]) == (
        MINILM_MODEL_ID,
        find_hub_model_directory(MINILM_MODEL_ID).name,
    )


def test_format_1_state_with_unused_size_and_without_prior_resumes(tmp_path):
    parent_directory = write_parent_model(tmp_path / "parent", "bert")
    plan = prepare_plan(build_settings(tmp_path, parent_directory, "mcbert", steps=12))
    train_without_ray(plan, stop_step=10)
    state = resume.read_newest_state(plan.resume_directory, 10, pytest.fail)[1]
    assert state.pop("model.prior").any()
    resume.write_state(plan.resume_directory, 10, state)
    record = plan.settings_file.read_record()
    record["settings"]["size"] |= {"layers": 12, "width": 768, "ffn": 3072, "heads": 12}
    plan.settings_file.write_record(record)
    plan = prepare_plan(build_settings(tmp_path, parent_directory, "mcbert", steps=12))
    assert train_without_ray(plan)[0]["step"] == 10
    assert not resume.read_newest_state(plan.resume_directory, 12, pytest.fail)[1]["model.prior"].any()
