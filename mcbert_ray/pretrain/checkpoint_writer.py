"""Builds a pre-training checkpoint's files and its provenance."""

import json
from pathlib import Path
from typing import Any

import torch

from mcbert_ray.checkpoints.conversion import (
    CLASS_PREFIXES,
    Weights,
    build_checkpoint_files,
    read_checkpoint,
    select_weights_by_prefix,
)
from mcbert_ray.checkpoints.pretrained import read_origin
from mcbert_ray.model.architecture import DEFAULT_DROPOUT_PROBABILITY
from mcbert_ray.objectives.base import Objective
from mcbert_ray.pretrain.plan import PretrainPlan
from mcbert_ray.storage.run_layout import MODEL_CONFIG_NAME, TOKENIZER_CONFIG_NAME, TOKENIZER_NAME

TOKENIZER_FILE_NAMES = (TOKENIZER_NAME, TOKENIZER_CONFIG_NAME)


def build_checkpoint(
    plan: PretrainPlan, objective: Objective, weights: Weights, dtype: torch.dtype
) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Return the Transformers files of `weights` by name, and the provenance for `checkpoint.json`."""
    precision = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}[dtype]
    resolved_settings = plan.get_resolved_settings() | {
        "precision": precision,
        "loss_weights": objective.weights,
    }
    if not plan.settings.init_from:
        return _build_new_model_files(plan, objective, weights), {"resolved": resolved_settings}
    with plan.initial_model_directory.as_directory() as directory:
        parent_weights = read_checkpoint(directory)[1]
        file_contents = _build_descendant_files(directory, parent_weights, objective, weights)
    new_module_names = {
        name.partition(".")[0] for name, _ in objective.named_parameters() if name not in parent_weights
    }
    return file_contents, {
        "resolved": resolved_settings,
        "parent": read_origin(plan.initial_model_directory),
        "randomly_initialized": sorted(new_module_names - {"encoder"}),
    }


def _build_new_model_files(plan: PretrainPlan, objective: Objective, weights: Weights) -> dict[str, bytes]:
    architecture, model_class = (
        objective.setup.main.with_dropout(DEFAULT_DROPOUT_PROBABILITY),
        objective.model_class,
    )
    if architecture.is_modern:
        model_class = "ModernBertForMaskedLM" if "MaskedLM" in model_class else "ModernBertModel"
    file_contents = build_checkpoint_files(
        architecture, weights, model_class, {"pad_token_id": plan.setup.vocabulary.pad}
    )
    return file_contents | {
        name: (plan.layout.corpus_directory / name).read_bytes() for name in TOKENIZER_FILE_NAMES
    }


def _build_descendant_files(
    parent_directory: Path, parent_weights: Weights, objective: Objective, weights: Weights
) -> dict[str, bytes]:
    """Return files with the parent's configuration and tokenizer, and its pooler if `weights` has none."""
    parent_config = json.loads((parent_directory / MODEL_CONFIG_NAME).read_bytes())
    class_prefix, architecture = CLASS_PREFIXES[parent_config["model_type"]], objective.setup.main
    if objective.model_class == f"{class_prefix}ForPreTraining":
        model_class = objective.model_class
    else:
        has_mlm_head = (
            objective.model_class.endswith("MaskedLM") or objective.model_class == "BertForPreTraining"
        )
        model_class = class_prefix + ("ForMaskedLM" if has_mlm_head else "Model")
    config_overrides: dict[str, Any] = {"architectures": [model_class]}
    config_overrides |= {key: "float32" for key in ("dtype", "torch_dtype") if key in parent_config}
    if parent_config.get("tie_word_embeddings") is False:
        config_overrides["tie_word_embeddings"] = True
    parent_segment_count = len(parent_weights.get("encoder.segments.weight", ()))
    if architecture.segments > parent_segment_count:  # the `bert` objective adds segment embeddings
        config_overrides |= {"type_vocab_size": architecture.segments, "uses_segments": True}
    pooler_weights = {
        f"pooler.{name}": weight
        for name, weight in select_weights_by_prefix("pooler.", parent_weights).items()
    }
    saved_weights = {name: weight for name, weight in (pooler_weights | weights).items() if name != "prior"}
    file_contents = build_checkpoint_files(
        architecture, saved_weights, model_class, parent_config | config_overrides
    )
    file_contents[MODEL_CONFIG_NAME] = json.dumps(parent_config | config_overrides, indent=1).encode()
    tokenizer_files = (parent_directory / name for name in (*TOKENIZER_FILE_NAMES, "special_tokens_map.json"))
    return file_contents | {file.name: file.read_bytes() for file in tokenizer_files if file.exists()}
