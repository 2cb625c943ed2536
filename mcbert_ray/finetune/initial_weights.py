"""The checkpoint weights that a trial is initialized from."""

import json
from dataclasses import dataclass

import torch

from mcbert_ray.checkpoints.conversion import Weights, read_checkpoint
from mcbert_ray.model.architecture import Architecture
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import MODEL_CONFIG_NAME


@dataclass(eq=False)
class InitialWeights:
    architecture: Architecture
    weights: Weights

    def move_weights(self, device: torch.device) -> Weights:
        """Move `weights` to `device`, where later trials reuse them, and return them."""
        self.weights = {name: weight.to(device) for name, weight in self.weights.items()}
        return self.weights


def read_initial_weights(checkpoint_directory: StoragePath) -> InitialWeights | None:
    """Return the encoder weights in `checkpoint_directory`, or None if the model requires Transformers."""
    model_config = json.loads((checkpoint_directory / MODEL_CONFIG_NAME).read_bytes())
    if Architecture.from_transformers(model_config) is None:
        return None
    with checkpoint_directory.as_directory() as local_directory:
        architecture, weights = read_checkpoint(local_directory)
    # Among the supported model types, only BERT has a pre-trained pooler.
    prefixes = ("encoder.", "pooler.") if model_config["model_type"] == "bert" else ("encoder.",)
    return InitialWeights(
        architecture, {name: weight for name, weight in weights.items() if name.startswith(prefixes)}
    )
