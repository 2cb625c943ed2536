"""Conversion between this package's state dicts (local names) and Transformers model directories."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from mcbert_ray.checkpoints.pretrained import WEIGHTS_PATTERN
from mcbert_ray.errors import McbertError
from mcbert_ray.model.architecture import Architecture, count_unused_positions
from mcbert_ray.storage.path import CorruptedFileError, StoragePath
from mcbert_ray.storage.run_layout import MODEL_CONFIG_NAME

Weights = dict[str, Tensor]

# Transformers' module names by local module name. `{}` stands for the layer index.
_BACKBONE_MODULE_NAMES = {
    "encoder.words": "embeddings.word_embeddings",
    "encoder.positions": "embeddings.position_embeddings",
    "encoder.segments": "embeddings.token_type_embeddings",
    "encoder.norm": "embeddings.LayerNorm",
    "encoder.project": "embeddings_project",
    "encoder.blocks.{}.query": "encoder.layer.{}.attention.self.query",
    "encoder.blocks.{}.key": "encoder.layer.{}.attention.self.key",
    "encoder.blocks.{}.value": "encoder.layer.{}.attention.self.value",
    "encoder.blocks.{}.mix": "encoder.layer.{}.attention.output.dense",
    "encoder.blocks.{}.attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
    "encoder.blocks.{}.up": "encoder.layer.{}.intermediate.dense",
    "encoder.blocks.{}.down": "encoder.layer.{}.output.dense",
    "encoder.blocks.{}.output_norm": "encoder.layer.{}.output.LayerNorm",
    "pooler": "pooler.dense",
}
_MODERN_BACKBONE_MODULE_NAMES = {
    "encoder.words": "embeddings.tok_embeddings",
    "encoder.norm": "embeddings.norm",
    "encoder.blocks.{}.attention_norm": "layers.{}.attn_norm",
    "encoder.blocks.{}.qkv": "layers.{}.attn.Wqkv",
    "encoder.blocks.{}.mix": "layers.{}.attn.Wo",
    "encoder.blocks.{}.output_norm": "layers.{}.mlp_norm",
    "encoder.blocks.{}.up": "layers.{}.mlp.Wi",
    "encoder.blocks.{}.down": "layers.{}.mlp.Wo",
    "encoder.final_norm": "final_norm",
}
_HEAD_MODULE_NAMES = {  # by model family
    "modernbert": {"": "decoder", "token_head.dense": "head.dense", "token_head.norm": "head.norm"},
    "bert": {
        "": "cls.predictions",
        "token_head.dense": "cls.predictions.transform.dense",
        "token_head.norm": "cls.predictions.transform.LayerNorm",
        "next_sentence": "cls.seq_relationship",
    },
    "roberta": {"": "lm_head", "token_head.dense": "lm_head.dense", "token_head.norm": "lm_head.layer_norm"},
    "electra": {
        "": "generator_lm_head",
        "token_head.dense": "generator_predictions.dense",
        "token_head.norm": "generator_predictions.LayerNorm",
        "binary_head.dense": "discriminator_predictions.dense",
        "binary_head.score": "discriminator_predictions.dense_prediction",
    },
}
CLASS_PREFIXES = {  # by `model_type`
    "bert": "Bert",
    "electra": "Electra",
    "modernbert": "ModernBert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
}
_QKV_NAMES = ("query", "key", "value")
_LEGACY_PARAMETER_NAMES = {"gamma": "weight", "beta": "bias"}
_POSITIONS_KEY, _SEGMENTS_KEY = "encoder.positions.weight", "encoder.segments.weight"
_WEIGHTS_NAME = "model.safetensors"


def read_checkpoint(directory: Path) -> tuple[Architecture, Weights]:
    """Return the architecture and the fp32 weights of the Transformers model in `directory`.

    The weights have local names: `encoder.*`, and `pooler.*` and pre-training heads where present.
    """
    config = json.loads((directory / MODEL_CONFIG_NAME).read_bytes())
    architecture = Architecture.from_transformers(config)
    if architecture is None:
        raise McbertError(
            f"{directory} (model_type {config.get('model_type')}) does not have a supported BERT, RoBERTa, "
            "ELECTRA or ModernBERT architecture"
        )
    family = config["model_type"].removeprefix("xlm-")
    prefix, backbone_modules = _get_backbone_modules(family)
    hf_modules = backbone_modules | _HEAD_MODULE_NAMES[family]
    local_modules = {hf_name: local_name for local_name, hf_name in hf_modules.items()}
    weights = {}
    for hf_name, tensor in _read_tensors(directory).items():
        if local_name := _rename_parameter(hf_name.removeprefix(prefix), local_modules):
            weights[local_name] = tensor.float()
    if architecture.is_modern:
        return architecture, weights
    for query_name in [name for name in weights if ".query." in name]:
        projections = [weights.pop(query_name.replace("query", name)) for name in _QKV_NAMES]
        weights[query_name.replace("query", "qkv")] = torch.cat(projections)
    weights[_POSITIONS_KEY] = weights[_POSITIONS_KEY][count_unused_positions(config) :]
    if not architecture.segments:
        del weights[_SEGMENTS_KEY]
    return architecture, weights


def select_weights_by_prefix(prefix: str, weights: Mapping[str, Tensor]) -> Weights:
    """Return the `weights` whose names start with `prefix`, with `prefix` removed from the names."""
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def build_checkpoint_files(
    architecture: Architecture,
    weights: Mapping[str, Tensor],
    model_class: str,
    config_overrides: Mapping[str, Any],
    extra_tensors: Mapping[str, Tensor] | None = None,
) -> dict[str, bytes]:
    """Return the contents of config.json and model.safetensors for the Transformers class `model_class`.

    `model_class` starts with a value of `CLASS_PREFIXES`. `weights` has local names, and tensors without an
    equivalent in the model family are omitted. `extra_tensors` are saved without renaming.
    """
    model_type = next(key for key, prefix in CLASS_PREFIXES.items() if model_class.startswith(prefix))
    family = model_type.removeprefix("xlm-")
    config = {"architectures": [model_class], **architecture.to_transformers(model_type), **config_overrides}
    prefix, backbone_modules = _get_backbone_modules(family)
    hf_modules = {local_name: prefix + hf_name for local_name, hf_name in backbone_modules.items()}
    hf_modules |= _HEAD_MODULE_NAMES[family]
    weights = {_SEGMENTS_KEY: torch.zeros(2, architecture.embedding_size), **weights}
    if unused_position_count := count_unused_positions(config):
        weights[_POSITIONS_KEY] = F.pad(weights[_POSITIONS_KEY], (0, 0, unused_position_count, 0))
    for qkv_name in [name for name in weights if ".qkv." in name and not architecture.is_modern]:
        projection_names = (qkv_name.replace("qkv", name) for name in _QKV_NAMES)
        weights |= zip(projection_names, weights.pop(qkv_name).chunk(3), strict=True)
    hf_tensors = {
        hf_name: tensor
        for local_name, tensor in weights.items()
        if (hf_name := _rename_parameter(local_name, hf_modules))
    }
    hf_tensors.update(extra_tensors or {})
    cpu_tensors = {name: tensor.detach().to("cpu", copy=True) for name, tensor in hf_tensors.items()}
    return {
        MODEL_CONFIG_NAME: json.dumps(config, indent=1).encode(),
        _WEIGHTS_NAME: safetensors.torch.save(cpu_tensors, metadata={"format": "pt"}),
    }


def _get_backbone_modules(family: str) -> tuple[str, dict[str, str]]:
    """Return the backbone's prefix in a `family` model with a head, and its module name mapping."""
    if family == "modernbert":
        return "model.", _MODERN_BACKBONE_MODULE_NAMES
    return f"{family}.", _BACKBONE_MODULE_NAMES


def _read_tensors(directory: Path) -> Weights:
    tensors: Weights = {}
    for file in sorted(directory.glob(WEIGHTS_PATTERN)):
        try:
            tensors |= safetensors.torch.load_file(file)
        except safetensors.SafetensorError as error:
            raise CorruptedFileError.from_file(StoragePath.parse(file), f"is corrupted ({error})") from None
    if not tensors:
        raise CorruptedFileError.from_file(StoragePath.parse(directory) / _WEIGHTS_NAME, "is missing")
    return tensors


def _rename_parameter(name: str, module_mapping: Mapping[str, str]) -> str | None:
    """Return the parameter `name` with its module renamed by `module_mapping`, or None if unmapped."""
    module_name, _, parameter_name = name.rpartition(".")
    template = module_mapping.get(re.sub(r"\d+", "{}", module_name))
    if template is None or parameter_name == "position_ids":
        return None
    new_module_name = template.format(*re.findall(r"\d+", module_name))
    return f"{new_module_name}.{_LEGACY_PARAMETER_NAMES.get(parameter_name, parameter_name)}".lstrip(".")
