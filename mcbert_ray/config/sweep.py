"""The `sweep` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from mcbert_ray.config.base import (
    MAX_FLOAT,
    BaseConfig,
    BatchSize,
    OneOrMore,
    PathOrUri,
    PositiveFloat,
    PositiveInt,
    Precision,
    limit_value,
)
from mcbert_ray.config.duration import Duration, Warmup
from mcbert_ray.config.tasks import GLUE_TASK_NAMES, TaskList

MAX_TRIALS_PER_CELL = 100_000  # bounds the driver's lists of trials, for example after a mistyped number
MAX_RUNS_PER_GPU = 50
MAX_EPOCH_COUNT = 10_000


def _sort_unique_values[T: (int, float)](grid_values: list[T]) -> list[T]:
    if len(set(grid_values)) < len(grid_values):
        raise ValueError(f"{max(grid_values, key=grid_values.count):g} is listed twice; remove the duplicate")
    return sorted(grid_values)


def _validate_bounds_pair(bounds: Any) -> Any:
    if not isinstance(bounds, list | tuple) or len(bounds) != 2:
        raise ValueError(f"invalid range {bounds!r}; write a range as [min, max]")
    return bounds


def _validate_increasing_bounds(bounds: tuple[Any, Any]) -> tuple[Any, Any]:
    if len({getattr(bound, "unit", "") for bound in bounds}) > 1:
        raise ValueError(
            f"the bounds {bounds[0]} and {bounds[1]} have different units; "
            "write both in steps, or both as percentages such as 6%"
        )
    low, high = (getattr(bound, "value", bound) for bound in bounds)
    if low >= high:
        raise ValueError(f"{bounds[0]} is not below {bounds[1]}; write a range as [min, max]")
    return bounds


type GridValues[T: (int, float)] = Annotated[
    list[T], Field(min_length=1), OneOrMore, AfterValidator(_sort_unique_values)
]
WeightDecay = Annotated[float, Field(ge=0, strict=True), limit_value(MAX_FLOAT)]
EpochCount = Annotated[PositiveInt, limit_value(MAX_EPOCH_COUNT)]
LayerDecay = Annotated[PositiveFloat, Field(le=1)]
_IS_PAIR, _IS_INCREASING = BeforeValidator(_validate_bounds_pair), AfterValidator(_validate_increasing_bounds)


class TpeConfig(BaseConfig):
    """The ranges for `search: tpe`. A hyperparameter without a range keeps its value from `sweep`."""

    trials: PositiveInt = 30
    learning_rate: Annotated[tuple[PositiveFloat, PositiveFloat], _IS_PAIR, _IS_INCREASING] | None = None
    epochs: Annotated[tuple[EpochCount, EpochCount], _IS_PAIR, _IS_INCREASING] | None = None
    warmup: Annotated[tuple[Warmup, Warmup], _IS_PAIR, _IS_INCREASING] | None = None
    weight_decay: Annotated[tuple[WeightDecay, WeightDecay], _IS_PAIR, _IS_INCREASING] | None = None
    layer_decay: Annotated[tuple[LayerDecay, LayerDecay], _IS_PAIR, _IS_INCREASING] | None = None


class SweepProtocol(BaseConfig):
    """The keys that determine the trials of one checkpoint on one task."""

    learning_rates: GridValues[PositiveFloat] = [1e-5, 2e-5, 3e-5, 4e-5, 5e-5, 6e-5, 7e-5, 8e-5]
    batch_sizes: GridValues[BatchSize] = [16, 32]
    seeds: PositiveInt = 10
    epochs: EpochCount = 10
    warmup: Warmup = Duration(6, "%")
    weight_decay: WeightDecay = 0.1
    layer_decay: LayerDecay = 1.0
    dropout: Annotated[float, Field(ge=0, lt=1, strict=True)] | Literal["checkpoint"] = 0.1
    precision: Precision = "auto"
    search: Literal["race", "grid", "tpe"] = "race"
    race_runs: PositiveInt | None = None
    tpe: TpeConfig = TpeConfig()

    @property
    def configuration_count(self) -> int:
        """The number of combinations of a learning rate and a batch size."""
        return len(self.learning_rates) * len(self.batch_sizes)

    @model_validator(mode="after")
    def _validate_search_strategy(self) -> Self:
        trial_count = max(self.seeds * self.configuration_count, self.tpe.trials)
        if trial_count > MAX_TRIALS_PER_CELL:
            raise ValueError(
                f"more than {MAX_TRIALS_PER_CELL:,} trials per checkpoint and task ({trial_count:,}); "
                "lower seeds or tpe.trials"
            )
        min_race_runs = self.configuration_count + self.seeds - 1
        if self.search == "race" and (self.race_runs or min_race_runs) < min_race_runs:
            raise ValueError(
                f"race_runs must be at least {min_race_runs}, but is {self.race_runs}: every configuration "
                "needs one seed, and the best configuration needs all seeds"
            )
        if self.search == "tpe" and not self.tpe.learning_rate and len(self.learning_rates) == 1:
            raise ValueError(
                "search is tpe, which needs a range of learning rates, but learning_rates has 1 entry; "
                "set sweep.tpe.learning_rate to [min, max]"
            )
        return self


class SweepConfig(SweepProtocol):
    data: PathOrUri = "hf://datasets/nyu-mll/glue"
    tasks: TaskList = Field(default=GLUE_TASK_NAMES, validate_default=True)
    runs_per_gpu: Annotated[PositiveInt, Field(le=MAX_RUNS_PER_GPU)] | None = None
    cuda_graphs: bool = True
