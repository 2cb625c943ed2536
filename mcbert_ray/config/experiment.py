"""The top level of the experiment file, and the constraints that involve several sections."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, ValidationInfo, model_validator

from mcbert_ray.config.base import (
    MAX_NAME_BYTES,
    BaseConfig,
    DirectoryName,
    PathOrUri,
    PositiveFloat,
    is_stored,
)
from mcbert_ray.config.corpus import CorpusConfig
from mcbert_ray.config.objectives import UNTRAINED_NAME
from mcbert_ray.config.pretrain import (
    CONFLICTING_KEYS,
    NAMED_SIZES,
    PretrainConfig,
    PretrainedModelConfig,
    TrainedModelConfig,
)
from mcbert_ray.config.sweep import SweepConfig
from mcbert_ray.errors import McbertError
from mcbert_ray.storage.credentials import validate_no_credentials
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import RunLayout

MAX_CHECKPOINT_COUNT = 10_000


def _is_pretrained(model: Any) -> bool:
    return isinstance(model, PretrainedModelConfig) or (isinstance(model, dict) and "pretrained" in model)


# The brackets keep the tags out of the dotted key of an error message.
ModelConfig = Annotated[
    Annotated[TrainedModelConfig, Tag("[trained]")] | Annotated[PretrainedModelConfig, Tag("[pretrained]")],
    Discriminator(lambda model: "[pretrained]" if _is_pretrained(model) else "[trained]"),
]


class Experiment(BaseConfig):
    """A validated experiment file. docs/experiment-file.md describes its keys."""

    name: DirectoryName
    storage: PathOrUri = Field(default="runs", validate_default=True)
    device: Literal["auto", "cpu", "gpu"] = "auto"
    max_gpu_hours: PositiveFloat | None = None
    price_per_gpu_hour: PositiveFloat | None = None
    corpus: CorpusConfig | None = None
    pretrain: PretrainConfig = PretrainConfig()
    models: Annotated[dict[DirectoryName, ModelConfig], Field(min_length=1)]
    sweep: SweepConfig | None = None

    @property
    def run(self) -> StoragePath:
        """The run's directory, `<storage>/<name>`."""
        return StoragePath.parse(self.storage) / self.name

    @property
    def layout(self) -> RunLayout:
        return RunLayout(self.run)

    @property
    def trained_models(self) -> dict[str, TrainedModelConfig]:
        """The models that have an `objective`, by name."""
        return {name: model for name, model in self.models.items() if isinstance(model, TrainedModelConfig)}

    @model_validator(mode="before")
    @classmethod
    def _apply_pretrain_defaults(cls, raw_values: Any, info: ValidationInfo) -> Any:
        if is_stored(info):  # a stored model already has every key
            return raw_values
        validate_no_credentials(raw_values)  # must run before any validator can put a credential in an error
        if not isinstance(raw_values, dict) or not isinstance(raw_values.get("models"), dict):
            return raw_values
        defaults = raw_values.get("pretrain") if isinstance(raw_values.get("pretrain"), dict) else {}
        models = {name: _merge_defaults(defaults, model) for name, model in raw_values["models"].items()}
        raw_values = {**raw_values, "models": models}
        init_sources = (model.get("init_from") for model in models.values() if isinstance(model, dict))
        if (init_source := next(filter(None, init_sources), None)) and isinstance(
            raw_values.get("corpus"), dict
        ):
            raw_values["corpus"] = {"tokenizer": init_source} | raw_values["corpus"]
        return raw_values

    @model_validator(mode="after")
    def _validate_section_references(self) -> Self:
        if self.trained_models and self.corpus is None:
            raise ValueError(f"models.{next(iter(self.trained_models))} needs a corpus; set corpus.sources")
        task_names = [task.name for task in self.sweep.tasks] if self.sweep else []
        for name, model in self.trained_models.items():
            if model.search and model.search.task not in (None, *task_names):
                raise ValueError(
                    f"models.{name}.search.task: {model.search.task} is not in sweep.tasks; add the task"
                )
            if self.corpus and model.init_from and model.init_from != self.corpus.tokenizer:
                raise ValueError(
                    f"models.{name}.init_from is {model.init_from}, but corpus.tokenizer is "
                    f"{self.corpus.tokenizer}, and the two must be equal; "
                    "remove corpus.tokenizer, and use a separate experiment for each init_from"
                )
        return self

    @model_validator(mode="after")
    def _validate_model_directories(self, info: ValidationInfo) -> Self:
        """Raise if two models would share a directory, also on a file system that ignores case."""
        names_by_directory: dict[str, str] = {}
        for name in () if is_stored(info) else self.models:
            if (conflicting_name := names_by_directory.setdefault(name.casefold(), name)) != name:
                raise ValueError(
                    f"models.{name} and models.{conflicting_name} differ only in case. Rename one."
                )
        for directory_name, name in names_by_directory.items():
            if match := re.fullmatch(r"(.+)\.seed(0|[1-9][0-9]*)", directory_name):
                conflicting_name, seed = names_by_directory.get(match[1], ""), int(match[2])
                model = self.models.get(conflicting_name)
                if isinstance(model, TrainedModelConfig) and model.seed < seed < model.seed + model.seeds:
                    raise ValueError(
                        f"models.{name} has the directory of seed {seed} of models.{conflicting_name}. "
                        f"Rename models.{name}."
                    )
        return self


def validate_experiment_limits(experiment: Experiment) -> None:
    """Raise if `experiment` exceeds `MAX_CHECKPOINT_COUNT`, or its names exceed `MAX_NAME_BYTES`."""
    checkpoint_count = len(experiment.models) + sum(
        model.seeds * len(model.checkpoints) - 1 for model in experiment.trained_models.values()
    )
    if checkpoint_count > MAX_CHECKPOINT_COUNT:
        raise McbertError(
            f"models: there are {checkpoint_count:,} checkpoints, but the limit is "
            f"{MAX_CHECKPOINT_COUNT:,}; lower the number of models, pretrain.seeds or pretrain.checkpoints"
        )
    if experiment.sweep:
        # The name of a directory under RUN/tune contains a model name and a task name.
        model_name_bytes = max((name.encode() for name in experiment.models), key=len)
        task_name_bytes = max((task.name.encode() for task in experiment.sweep.tasks), key=len)
        if (byte_count := len(model_name_bytes + task_name_bytes)) > MAX_NAME_BYTES:
            raise McbertError(
                f"the names of the model {model_name_bytes.decode()} and the task {task_name_bytes.decode()} "
                f"have {byte_count} bytes together, but the limit is {MAX_NAME_BYTES}; shorten either name"
            )


def _merge_defaults(defaults: Any, raw_model: Any) -> Any:
    """Return `raw_model` with the keys that it inherits from `defaults`, which is the raw `pretrain` section.

    A `size` mapping that lacks `layers` or `width` is merged with the inherited size.
    """
    if not isinstance(raw_model, dict) or _is_pretrained(raw_model):
        return raw_model
    inherited_values = {
        key: value for key, value in defaults.items() if CONFLICTING_KEYS.get(key) not in raw_model
    }
    if raw_model.get("objective") == UNTRAINED_NAME:
        inherited_values.pop("search", None)
    raw_size, inherited_size = raw_model.get("size"), inherited_values.get("size", "base")
    if isinstance(raw_size, dict) and not {"layers", "width"} <= raw_size.keys():
        inherited_size = (
            NAMED_SIZES.get(inherited_size) if isinstance(inherited_size, str) else inherited_size
        )
        raw_model = raw_model | {
            "size": (inherited_size if isinstance(inherited_size, dict) else {}) | raw_size
        }
    return inherited_values | raw_model
