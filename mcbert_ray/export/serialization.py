"""Serializes a fine-tuned model to the files of a Transformers directory."""

import copy
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from mcbert_ray.checkpoints.conversion import build_checkpoint_files, select_weights_by_prefix
from mcbert_ray.export.retrain import RetrainedTrial
from mcbert_ray.finetune.task_model import TaskModel
from mcbert_ray.finetune.transformers_model import AUTO_CLASS_SUFFIXES, TransformersTaskModel
from mcbert_ray.storage.run_layout import MODEL_CONFIG_NAME, TOKENIZER_CONFIG_NAME, TOKENIZER_NAME
from mcbert_ray.tasks.tokenization import load_tokenizer

_SPECIAL_TOKEN_KEYS = ("unk_token", "cls_token", "sep_token", "mask_token", "bos_token", "eos_token")


def build_model_files(retrained_trial: RetrainedTrial) -> dict[str, bytes]:
    """Return the configuration, weight and tokenizer files of `retrained_trial`, as bytes by file name."""
    task_data, model = retrained_trial.task_data, copy.deepcopy(retrained_trial.model)
    checkpoint_config = json.loads((retrained_trial.checkpoint_directory / MODEL_CONFIG_NAME).read_bytes())
    pad_token_id = checkpoint_config.get("pad_token_id") or 0
    label_names = task_data.evaluator.classes or (("start", "end") if task_data.kind == "qa" else ("score",))
    config_overrides = {
        "id2label": dict(enumerate(label_names)),
        "label2id": {label: index for index, label in enumerate(label_names)},
        "problem_type": "regression" if task_data.kind == "regression" else None,
        "pad_token_id": pad_token_id,
    }
    if task_data.kind == "regression":
        _restore_label_scale(model, task_data.record.offset, task_data.record.scale)
    if isinstance(model, TaskModel):
        file_contents = _serialize_task_model(model, config_overrides)
    else:
        file_contents = _serialize_transformers_model(model, config_overrides)
    return file_contents | _serialize_tokenizer(retrained_trial, pad_token_id)


@torch.no_grad()
def _restore_label_scale(model: nn.Module, offset: float, scale: float) -> None:
    """Apply `scale` and `offset` to the output layer, so that `model` predicts in label units."""
    output_layer = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    output_layer.weight.mul_(scale)
    output_layer.bias.mul_(scale).add_(offset)


def _serialize_task_model(model: TaskModel, config_overrides: dict[str, Any]) -> dict[str, bytes]:
    weights, family = model.state_dict(), model.family
    hf_prefixes = {"head.": "qa_outputs." if model.kind == "qa" and family != "ModernBert" else "classifier."}
    if family == "Electra" and model.pooler is not None:
        hf_prefixes = {"head.": "classifier.out_proj.", "pooler.": "classifier.dense."}
    head_weights = {
        hf_prefix + name: weight
        for local_prefix, hf_prefix in hf_prefixes.items()
        for name, weight in select_weights_by_prefix(local_prefix, weights).items()
    }
    base_weights = {
        name: weight for name, weight in weights.items() if not name.startswith(tuple(hf_prefixes))
    }
    class_name = family + AUTO_CLASS_SUFFIXES[model.kind]
    return build_checkpoint_files(
        model.architecture, base_weights, class_name, config_overrides, head_weights
    )


def _serialize_transformers_model(
    wrapper: TransformersTaskModel, config_overrides: dict[str, Any]
) -> dict[str, bytes]:
    wrapper.model.config.update(config_overrides)
    with TemporaryDirectory() as directory:
        wrapper.model.save_pretrained(directory)
        return {file.name: file.read_bytes() for file in Path(directory).iterdir()}


def _serialize_tokenizer(retrained_trial: RetrainedTrial, pad_token_id: int) -> dict[str, bytes]:
    tokenizer = load_tokenizer((retrained_trial.checkpoint_directory / TOKENIZER_NAME).read_bytes())
    config_file = retrained_trial.checkpoint_directory / TOKENIZER_CONFIG_NAME
    source_config = json.loads(config_file.read_bytes()) if config_file.exists() else {}
    model = retrained_trial.model
    uses_token_type_ids = (
        model.architecture.segments > 1 if isinstance(model, TaskModel) else model.uses_token_type_ids
    )
    tokenizer_config = {
        key: source_config[key] for key in _SPECIAL_TOKEN_KEYS if isinstance(source_config.get(key), str)
    }
    tokenizer_config |= {
        "pad_token": tokenizer.id_to_token(pad_token_id),
        # The generic class runs tokenizer.json unchanged. A model-specific class may rebuild the tokenizer.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": retrained_trial.max_length,
        "model_input_names": ["input_ids", *["token_type_ids"] * uses_token_type_ids, "attention_mask"],
        "split_special_tokens": True,  # as in fine-tuning, a literal "[SEP]" is ordinary text
    }
    return {
        TOKENIZER_NAME: tokenizer.to_str().encode(),
        TOKENIZER_CONFIG_NAME: json.dumps(tokenizer_config, indent=1).encode(),
    }
