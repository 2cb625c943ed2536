"""The checkpoints of an experiment and their directories. This module does not import torch."""

import re
from dataclasses import dataclass
from typing import Any

from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.pretrain import PretrainedModelConfig
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import CHECKPOINT_RECORD_NAME

PUBLISHED_BUDGET = "published"  # the budget name of a pretrained model's only checkpoint
# The files in trials/<model>/seed<n>/<budget>/<task>/ that hold the trials on a checkpoint.
TRIAL_FILE_PATTERN = re.compile(r"(all|(done|failed)-[0-9a-f]{16})\.parquet")


@dataclass(frozen=True)
class Checkpoint:
    """A Transformers model directory. Its record, checkpoint.json, is written last to mark completion."""

    model_name: str
    pretrain_seed: int
    budget_name: str
    directory: StoragePath

    @property
    def record_file(self) -> StoragePath:
        return self.directory / CHECKPOINT_RECORD_NAME

    def is_complete(self) -> bool:
        return self.record_file.exists()

    def read_record(self) -> dict[str, Any]:
        """Return the record, which has at least the keys `flops`, `step` and `settings`.

        `flops` is the budget, which is 0 for untrained and pretrained models. The optional key `files` maps
        the name of each file in the directory to its SHA-256 digest.
        """
        return self.record_file.read_record()


def get_replica_seeds(experiment: Experiment, model_name: str) -> dict[str, int]:
    """Return the pre-training seeds of `model_name` by replica name. The first replica is `model_name`."""
    model_config = experiment.models[model_name]
    if isinstance(model_config, PretrainedModelConfig):
        return {model_name: 0}
    seeds = range(model_config.seed, model_config.seed + model_config.seeds)
    return {_format_replica_name(model_name, seed, model_config.seed): seed for seed in seeds}


def _format_replica_name(model_name: str, seed: int, first_seed: int) -> str:
    return model_name if seed == first_seed else f"{model_name}.seed{seed}"


def find_replica_name(experiment: Experiment, model_name: str, seed: int) -> str:
    """Return the directory name of the replica of `model_name` that has the pre-training `seed`."""
    model_config = experiment.models[model_name]
    if isinstance(model_config, PretrainedModelConfig):
        return model_name
    return _format_replica_name(model_name, seed, model_config.seed)


def list_expected_checkpoints(experiment: Experiment) -> list[Checkpoint]:
    """Return every checkpoint of the completed run of `experiment`, sorted by budget within each replica."""
    layout = experiment.layout
    return [
        Checkpoint(model_name, seed, budget, layout.get_checkpoint_directory(replica_name, budget))
        for model_name, model_config in experiment.models.items()
        for replica_name, seed in get_replica_seeds(experiment, model_name).items()
        for budget in (
            [PUBLISHED_BUDGET] if isinstance(model_config, PretrainedModelConfig) else model_config.budgets
        )
    ]
