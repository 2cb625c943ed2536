"""Builds the model card, an exported model's README.md."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import yaml

from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.checkpoints.pretrained import read_origin
from mcbert_ray.config.pretrain import PretrainedModelConfig
from mcbert_ray.export.retrain import RetrainedTrial
from mcbert_ray.export.selection import compute_mean_score
from mcbert_ray.report.formatting import escape_markdown
from mcbert_ray.storage.run_layout import CHECKPOINT_RECORD_NAME
from mcbert_ray.sweep.trials import to_flat_dict

_PIPELINE_TAGS = {"tagging": "token-classification", "qa": "question-answering"}
_PIPELINE_CALL_EXAMPLES = {
    "text": 'model("A text.", truncation=True)',
    "pair": 'model({"text": "A text.", "text_pair": "Another."}, truncation=True)',
    "tagging": 'model("Words with spaces between them .", aggregation_strategy="simple")',
}
_QA_EXAMPLE = """from transformers import AutoModelForQuestionAnswering, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(model_directory)
model = AutoModelForQuestionAnswering.from_pretrained(model_directory)
inputs = tokenizer("A question?", "A passage.", truncation="only_second", return_tensors="pt")
output = model(**inputs)
tokenizer.decode(inputs.input_ids[0, output.start_logits.argmax() : output.end_logits.argmax() + 1])"""
_SYNTHETIC_DISCLAIMER = "The run's data is synthetic: this model was not trained on natural language."


def build_model_card(stored_run: StoredRun, retrained_trial: RetrainedTrial) -> str:
    """Return the Markdown card of `retrained_trial`: metadata, usage, dev scores and training settings."""
    cell, seed_trials = retrained_trial.trial.cell, retrained_trial.configuration_trials
    model_config = stored_run.experiment.models[cell.model]
    if isinstance(model_config, PretrainedModelConfig):
        base_model, base_directory = model_config.pretrained or None, retrained_trial.checkpoint_directory
    else:
        base_model, base_directory = (
            model_config.init_from,
            stored_run.layout.get_initial_model_directory(cell.model),
        )
    origin = read_origin(base_directory) if base_model else {}
    pipeline_tag = _PIPELINE_TAGS.get(retrained_trial.task_data.kind, "text-classification")
    metadata = {"library_name": "transformers", "pipeline_tag": pipeline_tag, "tags": ["mcbert-ray"]}
    if base_model and not PurePath(base_model).is_absolute():
        metadata["base_model"] = base_model
    if origin.get("license"):
        metadata["license"] = str(origin["license"])
    checkpoint_record = (retrained_trial.checkpoint_directory / CHECKPOINT_RECORD_NAME).read_record()
    training_table_rows = _build_lineage_rows(origin, checkpoint_record) | _build_finetuning_rows(
        stored_run, retrained_trial
    )
    usage_code = _format_usage(retrained_trial, pipeline_tag)
    sections = [
        f"---\n{yaml.safe_dump(metadata)}---",
        f"# {escape_markdown(cell.model)} fine-tuned on {escape_markdown(cell.task)}",
        *([_SYNTHETIC_DISCLAIMER] if stored_run.experiment_record.get("synthetic") else []),
        "## Use",
        f"```python\nmodel_directory = ...  # this directory\n{usage_code}\n```",
        f"## Dev score: {retrained_trial.score:.2f}",
        _format_table("metric", {name: f"{score:.2f}" for name, score in retrained_trial.scores.items()}),
        "The hyperparameters, the seed and the epoch were selected on this dev set, so expect a lower score "
        f"on new data. The mean of these hyperparameters over {len(seed_trials)} seed(s) was "
        f"{compute_mean_score(seed_trials):.2f}.",
        "## Training",
        _format_table("setting", training_table_rows),
    ]
    return "\n\n".join(sections) + "\n"


def _format_usage(retrained_trial: RetrainedTrial, pipeline_tag: str) -> str:
    task_data = retrained_trial.task_data
    if task_data.kind == "qa":
        return _QA_EXAMPLE
    input_type = (
        "tagging" if task_data.kind == "tagging" else "pair" if task_data.dev_examples.pairs else "text"
    )
    return (
        f'from transformers import pipeline\n\nmodel = pipeline("{pipeline_tag}", model_directory)\n'
        + _PIPELINE_CALL_EXAMPLES[input_type]
    )


def _build_lineage_rows(
    origin: Mapping[str, str | None], checkpoint_record: Mapping[str, Any]
) -> dict[str, object]:
    """Return the pre-training table rows of `checkpoint_record` and of the base model's `origin`."""
    resolved_settings = checkpoint_record.get("resolved", {})
    random_modules = checkpoint_record.get("randomly_initialized", ())
    table_rows = {
        "base model" if key == "id" else f"base model {key}": value or "not recorded"
        for key, value in origin.items()
    }
    table_rows |= {
        "pre-training modules that started from random weights": ", ".join(random_modules),
        "encoder": ", ".join(f"{key} {value}" for key, value in resolved_settings.get("size", {}).items()),
        "pre-training learning rate": resolved_settings.get("learning_rate"),
        "pre-training batch size": resolved_settings.get("batch_size"),
        "pre-training steps": checkpoint_record["step"],
    }
    return {name: value for name, value in table_rows.items() if value}


def _build_finetuning_rows(stored_run: StoredRun, retrained_trial: RetrainedTrial) -> dict[str, object]:
    cell, task_record = retrained_trial.trial.cell, retrained_trial.task_data.record
    objective = (
        model_config.objective
        if (model_config := stored_run.experiment.trained_models.get(cell.model))
        else None
    )
    subset_note = " (a subset of the published task)" if task_record.subset else ""
    hyperparameters = to_flat_dict(retrained_trial.trial.settings)
    table_rows = {
        "pre-training": objective and f"{PurePath(objective).name}, checkpoint {cell.budget}",
        "task": task_record.kind,
        "labels": ", ".join(retrained_trial.task_data.evaluator.classes),
        "training rows": f"{task_record.train_rows:,}{subset_note}",
        "dev rows": f"{task_record.dev_rows:,}, of which {task_record.overlap:,} also occur in training",
        "maximum sequence length": retrained_trial.max_length,
        **{name.replace("_", " "): str(value) for name, value in hyperparameters.items()},
        "best epoch": retrained_trial.best_epoch,
    }
    return {name: value for name, value in table_rows.items() if value}


def _format_table(key_heading: str, table_rows: Mapping[str, object]) -> str:
    lines = (f"| {name} | {escape_markdown(str(value))} |" for name, value in table_rows.items())
    return "\n".join([f"| {key_heading} | value |", "|---|---|", *lines])
