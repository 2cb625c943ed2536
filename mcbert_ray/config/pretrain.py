"""The `pretrain` section, and the entries of `models` that override it."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, ValidationInfo, model_validator

from mcbert_ray.config.base import (
    BaseConfig,
    BatchSize,
    DirectoryOrHubId,
    NonNegativeFloat,
    NonNegativeInt,
    OneOrMore,
    PositiveFloat,
    PositiveInt,
    Precision,
    is_stored,
    limit_length,
    limit_value,
)
from mcbert_ray.config.duration import Budget, Duration, Warmup
from mcbert_ray.config.objectives import OBJECTIVE_SPECS, UNTRAINED_NAME
from mcbert_ray.config.search import SearchConfig
from mcbert_ray.errors import format_suggestion

MIN_HEAD_WIDTH = 64
# Setting `flops` discards an inherited `steps`, and vice versa.
CONFLICTING_KEYS = {"flops": "steps", "steps": "flops"}
UNSEARCHABLE_KEYS = ("flops", "steps", "objective", "init_from", "seed", "search")

MAX_LAYER_COUNT = 1000
MAX_WIDTH = 16_384
MAX_PARAMETER_COUNT = 20 * 10**9  # every worker holds each weight, its gradient and its optimizer state
MAX_CANDIDATE_COUNT = 10_000
MAX_CHECKPOINTS_PER_MODEL = 200
MAX_SEED_COUNT = 1000
MAX_SEARCH_SEED = 4 * 10**9  # Optuna's seed is `seed` plus a trial count, and must be below 2**32
MAX_WORKER_COUNT = 10_000

NAMED_SIZES = {
    "tiny": {"layers": 3, "width": 128, "controller_width": 64},
    "small": {"layers": 12, "width": 256, "controller_width": 128},
    "base": {"layers": 12, "width": 768, "controller_width": 256},
    "large": {"layers": 24, "width": 1024, "controller_width": 256},
}


def get_head_count(width: int) -> int:
    """Return the largest head count that divides `width` with a head size >= `MIN_HEAD_WIDTH`, or else 1."""
    return next(
        (head_count for head_count in range(width // MIN_HEAD_WIDTH, 1, -1) if width % head_count == 0), 1
    )


class SizeConfig(BaseConfig):
    layers: Annotated[PositiveInt, limit_value(MAX_LAYER_COUNT)]
    width: Annotated[PositiveInt, limit_value(MAX_WIDTH)]
    ffn: PositiveInt = Field(default_factory=lambda fields: 4 * fields.get("width", 0))
    heads: PositiveInt = Field(default_factory=lambda fields: get_head_count(fields.get("width", 0)))
    controller_width: Annotated[PositiveInt, limit_value(MAX_WIDTH)] = Field(
        default_factory=lambda fields: min(256, -(-fields.get("width", 0) // 2))
    )

    @model_validator(mode="after")
    def _validate_head_count(self) -> Self:
        if self.width % self.heads:
            raise ValueError(
                f"width ({self.width}) must be divisible by heads ({self.heads}); change width or heads"
            )
        return self

    @model_validator(mode="after")
    def _validate_parameter_count(self, info: ValidationInfo) -> Self:
        parameters_per_layer = 4 * self.width**2 + 2 * self.width * self.ffn + 12 * self.controller_width**2
        parameter_count = self.layers * parameters_per_layer
        if parameter_count > MAX_PARAMETER_COUNT and not is_stored(info):
            raise ValueError(
                f"the layers have {parameter_count:,} parameters, but the limit is {MAX_PARAMETER_COUNT:,}; "
                "lower layers, width, ffn or controller_width"
            )
        return self


def _resolve_size_name(size: Any) -> Any:
    if isinstance(size, str) and size not in NAMED_SIZES:
        raise ValueError(f"unknown size '{size}'; {format_suggestion(size, NAMED_SIZES)}")
    return NAMED_SIZES[size] if isinstance(size, str) else size


def _resolve_objective(objective: str, info: ValidationInfo) -> str:
    if is_stored(info):
        return objective
    if objective.endswith(".py"):
        file = Path(objective).expanduser().resolve()
        if not file.is_file():
            raise ValueError(f"{file} does not exist; set objective to the path of your Python file")
        return str(file)
    if objective not in OBJECTIVE_SPECS:
        raise ValueError(f"unknown objective '{objective}'; {format_suggestion(objective, OBJECTIVE_SPECS)}")
    return objective


def _parse_worker_range(workers: Any, info: ValidationInfo) -> Any:
    if workers == "auto":
        return workers
    bounds = list(workers) if isinstance(workers, list | tuple) else [workers, workers]
    if len(bounds) != 2 or any(type(bound) is not int for bound in bounds) or not 0 < bounds[0] <= bounds[1]:
        raise ValueError(f"invalid value {workers!r}; write auto, a number of workers, or [min, max]")
    if bounds[1] > MAX_WORKER_COUNT and not is_stored(info):
        raise ValueError(f"is {bounds[1]:,}, but the limit is {MAX_WORKER_COUNT:,}; lower it")
    return bounds


@functools.lru_cache(maxsize=32)  # planning resolves the budgets several times per checkpoint
def _resolve_budgets(checkpoints: tuple[Duration, ...], total_duration: Duration) -> dict[str, Duration]:
    budgets = [checkpoint.resolve_unit(total_duration) for checkpoint in checkpoints]
    return {budget.directory_name: budget for budget in sorted(budgets, key=lambda budget: budget.value)}


class PretrainConfig(BaseConfig):
    size: Annotated[SizeConfig, BeforeValidator(_resolve_size_name)] = SizeConfig.model_validate(
        NAMED_SIZES["base"]
    )
    recipe: Literal["paper", "fast"] = "paper"
    flops: PositiveFloat | None = None
    steps: PositiveInt | None = None
    checkpoints: Annotated[
        list[Budget], OneOrMore, Field(min_length=1), limit_length(MAX_CHECKPOINTS_PER_MODEL)
    ] = [Duration(100, "%")]
    batch_size: BatchSize = 256
    learning_rate: PositiveFloat | None = None
    warmup: Warmup | None = None
    weight_decay: NonNegativeFloat = 0.01
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    mask_rate: Annotated[float, Field(gt=0, le=0.5)] | None = None
    candidates: Annotated[int, Field(ge=2), limit_value(MAX_CANDIDATE_COUNT)] = 10
    loss_weight: PositiveFloat | None = None
    init_from: DirectoryOrHubId | None = None
    search: SearchConfig | None = None
    seed: NonNegativeInt = 0
    seeds: Annotated[PositiveInt, limit_value(MAX_SEED_COUNT)] = 1
    precision: Precision = "auto"
    workers: Annotated[Literal["auto"] | tuple[int, int], BeforeValidator(_parse_worker_range)] = "auto"
    micro_batch_size: BatchSize | None = None
    compile: bool | None = None
    reduce_in_16_bits: bool = False
    save_every_minutes: PositiveFloat = 5
    retries: NonNegativeInt = 100

    runtime_only_fields = {
        *("checkpoints", "seeds", "workers", "micro_batch_size", "compile"),
        *("reduce_in_16_bits", "save_every_minutes", "retries"),
    }

    @model_validator(mode="after")
    def _validate_single_duration(self) -> Self:
        if self.flops and self.steps:
            raise ValueError(
                f"flops ({self.flops:g}) and steps ({self.steps}) are both set; remove flops or steps"
            )
        return self


class TrainedModelConfig(PretrainConfig):
    """A model that the experiment pre-trains: the `pretrain` section, overridden by the model's keys."""

    objective: Annotated[str, AfterValidator(_resolve_objective)]

    @property
    def training_duration(self) -> Duration:
        """The duration of the learning rate schedule."""
        return Duration(self.flops, "flops") if self.flops else Duration(self.steps or 0, "steps")

    @property
    def budgets(self) -> dict[str, Duration]:
        """The checkpoint budgets in ascending order, by directory name. Training stops at the largest."""
        if self.objective == UNTRAINED_NAME:
            return {UNTRAINED_NAME: Duration(0, "steps")}
        return dict(_resolve_budgets(tuple(self.checkpoints), self.training_duration))

    @property
    def max_batch_size(self) -> int:
        """The maximum batch size in the search space, or `batch_size` if the search omits that key."""
        raw_batch_sizes = self.search.boundary_values.get("batch_size", []) if self.search else []
        batch_sizes = (
            self.with_overrides({"batch_size": raw_size}).batch_size for raw_size in raw_batch_sizes
        )
        return max(batch_sizes, default=self.batch_size)

    def with_overrides(self, overrides: Mapping[str, Any]) -> "TrainedModelConfig":
        """Return a validated copy without `search`, with the values of `overrides` at their dotted keys."""
        raw_values = self.model_dump(mode="json", exclude_unset=True, exclude={"search"})
        raw_values["size"] = self.size.model_dump(exclude_unset=True)
        for key, value in overrides.items():
            raw_values.pop(CONFLICTING_KEYS.get(key, ""), None)
            if key.startswith("size."):
                raw_size = _resolve_size_name(raw_values["size"])
                raw_values["size"] = raw_size | {key.removeprefix("size."): value}
            else:
                raw_values[key] = value
        return TrainedModelConfig.model_validate(raw_values)

    def get_difficulty_settings(self, metric: str) -> object:
        """Return the settings that change the objective's difficulty, and thus the scale of `metric`."""
        if (spec := OBJECTIVE_SPECS.get(self.objective)) and not spec.has_controller:
            return None
        sharpness_warmup = self.recipe if metric == "loss" else None
        controller_size = self.size.layers, self.size.controller_width
        return self.candidates, self.loss_weight, controller_size, sharpness_warmup

    @model_validator(mode="after")
    def _validate_search_space(self, info: ValidationInfo) -> Self:
        if not (search := self.search) or is_stored(info):
            return self
        if self.seed > MAX_SEARCH_SEED:
            raise ValueError(f"seed is {self.seed:,}, but the limit with a search is {MAX_SEARCH_SEED:,}")
        for key, boundary_values in search.boundary_values.items():
            if key in UNSEARCHABLE_KEYS or key in self.runtime_only_fields:
                raise ValueError(f"search: {key} is not a searchable hyperparameter; remove the key")
            boundary_configs = []
            for value in boundary_values:
                try:
                    boundary_configs.append(self.with_overrides({key: value}))
                except ValidationError as error:
                    reason = error.errors()[0]["msg"].removeprefix("Value error, ")
                    raise ValueError(f"search: {key} cannot be {value}: {reason}") from None
            difficulty_settings = {
                config.get_difficulty_settings(search.measure) for config in boundary_configs
            }
            if not search.task and len(difficulty_settings) > 1:
                raise ValueError(f"search: losses are not comparable across values of {key}; set search.task")
        return self

    @model_validator(mode="after")
    def _validate_training_settings(self) -> Self:
        if self.objective != UNTRAINED_NAME and not self.training_duration.value:
            raise ValueError("the training duration is missing; set pretrain.flops or pretrain.steps")
        spec = OBJECTIVE_SPECS.get(self.objective)
        if spec and spec.requires_segments and self.recipe == "fast":
            raise ValueError(
                f"{self.objective} needs segment embeddings, which recipe: fast lacks; use roberta instead"
            )
        if self.workers != "auto" and self.workers[0] > self.batch_size:
            raise ValueError(
                f"workers is at least {self.workers[0]}, but must not exceed batch_size ({self.batch_size})"
            )
        return self


class PretrainedModelConfig(BaseConfig):
    """A pretrained model from the Hub or a directory, which is only fine-tuned."""

    pretrained: DirectoryOrHubId
