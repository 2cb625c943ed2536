"""Training durations with a unit: `6%`, `10000 steps`, `2e18 flops` or a number without a unit."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from mcbert_ray.config.base import MAX_FLOAT, is_stored

DurationUnit = Literal["%", "steps", "flops", ""]
_UNITS_BY_SUFFIX: dict[str, DurationUnit] = {"%": "%", "step": "steps", "flop": "flops", "": ""}
_DURATION_PATTERN = re.compile(r"(\d[\d_]*(?:\.\d*)?(?:e[+-]?\d+)?)\s*(%|step|flop|)s?")


@dataclass(frozen=True)
class Duration:
    """A number of steps or FLOPs, or a percentage of a run. An empty `unit` stands for the run's unit."""

    value: float
    unit: DurationUnit

    @classmethod
    def parse(cls, raw_value: Any, max_value: float = MAX_FLOAT) -> "Duration":
        """Return the duration in `raw_value`. Raise `ValueError` if it is malformed or above `max_value`."""
        match = _DURATION_PATTERN.fullmatch(str(raw_value).strip().lower())
        if not match:
            raise ValueError(
                f"cannot parse {raw_value!r}; write a number, a percentage such as 6%, or '1000 steps'"
            )
        duration = cls(float(match[1]), _UNITS_BY_SUFFIX[match[2]])
        if duration.unit == "%" and duration.value > 100:
            raise ValueError(f"is {raw_value}, but a percentage of the run must be at most 100%")
        if duration.value > max_value:
            raise ValueError(f"is {raw_value}, but the limit is {max_value}; lower it")
        if duration.unit != "%" and not duration.value.is_integer():
            raise ValueError(
                f"{raw_value} is not an integer; for a fraction of the run, write a percentage such as 6%"
            )
        return duration

    def __str__(self) -> str:
        return f"{self.value:.15g}{'' if self.unit == '%' else ' '}{self.unit}".strip()

    def resolve_unit(self, total_duration: "Duration") -> "Duration":
        """Return this duration in steps or FLOPs. A percentage or empty unit refers to `total_duration`."""
        if self.unit == "%":
            value = float(f"{total_duration.value * self.value / 100:.12g}")
            return Duration(round(value) if total_duration.unit == "steps" else value, total_duration.unit)
        return Duration(self.value, self.unit or total_duration.unit)

    def to_steps(self, flops_per_step: int) -> int:
        """Return the step count of a resolved duration. FLOPs are rounded to the nearest step."""
        return math.floor(self.value / flops_per_step + 0.5) if self.unit == "flops" else int(self.value)

    def to_warmup_steps(self, total_step_count: int) -> int:
        """Return the step count of a warmup, which is in steps or a percentage of `total_step_count`."""
        return self.resolve_unit(Duration(total_step_count, "steps")).to_steps(1)

    @property
    def directory_name(self) -> str:
        """The directory name of a budget with this duration, such as `2e18` or `step-20000`."""
        if self.unit == "steps":
            return f"step-{self.value:.0f}"
        mantissa, exponent = f"{self.value:.5e}".split("e")
        return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"


def _parse_budget(raw_value: Any, info: ValidationInfo) -> Duration:
    return Duration.parse(raw_value, math.inf if is_stored(info) else MAX_FLOAT)


def _parse_warmup(raw_value: Any, info: ValidationInfo) -> Duration:
    duration = _parse_budget(raw_value, info)
    if duration.unit == "flops":
        raise ValueError(f"is {raw_value}, but a warmup must be in steps or a percentage such as 6%")
    return Duration(duration.value, duration.unit or "steps")


Budget = Annotated[Duration, PlainValidator(_parse_budget), PlainSerializer(str)]
Warmup = Annotated[Duration, PlainValidator(_parse_warmup), PlainSerializer(str)]
