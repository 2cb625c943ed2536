"""The entries of `sweep.tasks`: a GLUE task's name, or a custom task."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from mcbert_ray.config.base import (
    BaseConfig,
    DirectoryName,
    Encoding,
    OneOrMore,
    PathOrUri,
    PositiveInt,
    limit_length,
)
from mcbert_ray.errors import format_suggestion

TaskKind = Literal["classification", "regression", "tagging", "qa"]
PER_TEXT_KINDS = ("classification", "regression")  # tagging and qa are predicted per token

MAX_TASK_COUNT = 1000
GLUE_TASK_NAMES = ["cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "qnli", "rte"]
METRICS_BY_KIND: dict[TaskKind, tuple[str, ...]] = {
    "classification": ("accuracy", "f1", "macro_f1", "matthews"),
    "regression": ("pearson", "spearman"),
    "tagging": ("entity_f1",),
    "qa": ("exact_match", "f1"),
}


class TaskConfig(BaseConfig):
    name: DirectoryName
    train: PathOrUri | None = None
    dev: PathOrUri | None = None
    dev_share: Annotated[float, Field(gt=0, lt=1)] = 0.1
    kind: TaskKind | None = None
    text: str | None = None
    text2: str | None = None
    label: str | None = None
    metric: Annotated[list[str], OneOrMore, Field(min_length=1)] | None = None
    positive: str | None = None
    encoding: Encoding = "utf-8"
    max_length: Annotated[PositiveInt, Field(ge=8)] | None = None

    @property
    def is_glue(self) -> bool:
        return self.train is None

    @model_validator(mode="before")
    @classmethod
    def _expand_name_shorthand(cls, raw_values: Any) -> Any:
        raw_values = {"name": raw_values} if isinstance(raw_values, str) else raw_values
        if (
            isinstance(raw_values, dict)
            and isinstance(raw_values.get("name"), str)
            and not raw_values.get("train")
        ):
            return raw_values | {"name": raw_values["name"].lower().replace("-", "")}  # maps SST-2 to sst2
        return raw_values

    @model_validator(mode="after")
    def _validate_glue_task(self) -> Self:
        if not self.is_glue and self.name.lower() in GLUE_TASK_NAMES:
            raise ValueError(f"'{self.name}' is a GLUE task; choose another name for a custom task")
        if self.is_glue and self.name not in GLUE_TASK_NAMES:
            suggestion = format_suggestion(self.name, GLUE_TASK_NAMES)
            raise ValueError(f"'{self.name}' is not a GLUE task and has no train file; {suggestion}")
        if self.is_glue and (
            custom_keys := self.model_dump(exclude_defaults=True, exclude={"name", "max_length"})
        ):
            raise ValueError(
                f"{self.name} is read from sweep.data with GLUE's definition; remove {min(custom_keys)}"
            )
        return self

    @model_validator(mode="after")
    def _validate_metrics(self) -> Self:
        supported_metrics = (
            METRICS_BY_KIND[self.kind] if self.kind else dict.fromkeys(sum(METRICS_BY_KIND.values(), ()))
        )
        for metric in self.metric or ():
            if metric not in supported_metrics:
                suggestion = format_suggestion(metric, supported_metrics)
                raise ValueError(f"'{metric}' is not a metric for {self.name}; {suggestion}")
        return self


def _validate_unique_names(tasks: list[TaskConfig]) -> list[TaskConfig]:
    name_counts = Counter(task.name.casefold() for task in tasks)
    for task in tasks:
        if name_counts[task.name.casefold()] > 1:
            raise ValueError(f"the task {task.name} is listed twice; remove or rename the duplicate")
    return tasks


TaskList = Annotated[
    list[TaskConfig],
    Field(min_length=1),
    limit_length(MAX_TASK_COUNT),
    OneOrMore,
    AfterValidator(_validate_unique_names),
]
