"""The `search` key of `pretrain`: the search space of the pre-training hyperparameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from mcbert_ray.config.base import BaseConfig, PositiveInt, limit_length, limit_value
from mcbert_ray.config.duration import Budget, Duration

MAX_SEARCH_TRIAL_COUNT = 10_000
MAX_CHOICE_COUNT = 100


@dataclass(frozen=True)
class SearchRange:
    """The closed interval of a hyperparameter, in unitless numbers or percentages."""

    low: float
    high: float
    unit: Literal["", "%"]

    @classmethod
    def parse(cls, raw_value: Any) -> "SearchRange":
        """Return the range in `raw_value`, which is a list of two bounds. Raise `ValueError` otherwise."""
        bounds = [str(bound).strip() for bound in raw_value] if isinstance(raw_value, list | tuple) else []
        try:
            low, high = (float(bound.removesuffix("%")) for bound in bounds)
        except ValueError:
            raise ValueError(f"invalid range {raw_value!r}; write a range as [min, max]") from None
        if not low < high or bounds[0].endswith("%") != bounds[1].endswith("%"):
            raise ValueError(f"invalid range {raw_value!r}; write [min, max] in one unit, with min below max")
        return cls(low, high, "%" if bounds[0].endswith("%") else "")

    @property
    def is_integer(self) -> bool:
        """Whether the range has only integer values."""
        return not self.unit and self.low >= 1 and self.low.is_integer() and self.high.is_integer()

    @property
    def is_log_scale(self) -> bool:
        return self.low > 0 and self.high >= 4 * self.low

    def interpolate_value(self, fraction: float) -> float:
        """Return the value at `fraction` (0 to 1) from `low` to `high`, on the range's scale."""
        low, high = self.low, self.high
        value = low * (high / low) ** fraction if self.is_log_scale else low + (high - low) * fraction
        return round(value) if self.is_integer else value

    def serialize_bounds(self) -> list[Any]:
        """Return `[low, high]` in the syntax of the experiment file."""
        return [f"{bound:g}%" if self.unit else bound for bound in (self.low, self.high)]

    def serialize_value(self, value: float) -> Any:
        """Return `value` in the syntax of the experiment file.

        A non-integer has three significant digits, so that a user can copy the best trial's value exactly.
        """
        rounded_value = int(value) if self.is_integer else float(f"{value:.3g}")
        return f"{rounded_value:g}%" if self.unit else rounded_value


_RangeField = Annotated[
    SearchRange,
    PlainValidator(SearchRange.parse),
    PlainSerializer(lambda search_range: search_range.serialize_bounds()),
]


class SearchConfig(BaseConfig):
    ranges: dict[str, _RangeField] = {}
    choices: dict[str, Annotated[list[Any], Field(min_length=2), limit_length(MAX_CHOICE_COUNT)]] = {}
    trials: Annotated[PositiveInt, limit_value(MAX_SEARCH_TRIAL_COUNT)] = 16
    length: Budget = Duration(10, "%")
    measure: Literal["loss", "mlm"] = "loss"
    task: str | None = None

    @property
    def boundary_values(self) -> dict[str, list[Any]]:
        """The two bounds of each range and all values of each list of choices, by key."""
        bounds = {key: search_range.serialize_bounds() for key, search_range in self.ranges.items()}
        return bounds | self.choices

    def decode_point(self, point: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings at `point`, which has a number for each range and an index for each choice."""
        range_values = {
            key: search_range.serialize_value(point[key]) for key, search_range in self.ranges.items()
        }
        return range_values | {key: choices[point[key]] for key, choices in self.choices.items()}

    @model_validator(mode="after")
    def _validate_search_space(self) -> Self:
        if not self.boundary_values:
            raise ValueError("the search space is empty; add ranges or choices")
        if duplicate_keys := self.ranges.keys() & self.choices.keys():
            raise ValueError(f"{min(duplicate_keys)} is in both ranges and choices; remove either entry")
        return self
