"""Heatmaps of score by learning rate and batch size: one per budget and task, with a row group per model."""

from collections import defaultdict
from dataclasses import dataclass

import pandas as pd

from mcbert_ray.analysis.dataframes import summarize_configurations

MAX_LEARNING_RATE_COUNT = 12  # above this count, learning rates are rounded to one significant digit
COLOR_RANGE = 5  # the regret, in score points, at which a cell's intensity reaches 0


@dataclass(frozen=True)
class HeatmapCell:
    """A row of `summarize_configurations`."""

    mean: float
    standard_deviation: float  # NaN with one trial
    trial_count: int
    diverged_count: int
    is_best: bool
    regret: float

    @property
    def intensity(self) -> float:
        return max(0.0, 1 - self.regret / COLOR_RANGE) ** 2


HeatmapRows = dict[tuple[str, int], dict[float, HeatmapCell]]  # by (model, batch size), then by learning rate


@dataclass(frozen=True)
class Heatmap:
    learning_rates: list[float]
    rows: HeatmapRows


def build_heatmaps(trials: pd.DataFrame) -> dict[str, dict[str, Heatmap]]:
    """Return the heatmaps of the completed `trials`, by budget and then by task."""
    trials = trials[trials["status"] == "done"]
    if trials.empty:
        return {}
    if trials["learning_rate"].nunique() > MAX_LEARNING_RATE_COUNT:
        trials = trials.assign(learning_rate=trials["learning_rate"].map("{:.0e}".format).map(float))
    rows_by_key: dict[tuple[str, str], HeatmapRows] = defaultdict(dict)
    for group_key, statistics in summarize_configurations(trials).to_dict("index").items():
        budget, task, model, batch_size, learning_rate = group_key
        rows_by_key[budget, task].setdefault((model, batch_size), {})[learning_rate] = HeatmapCell(
            **statistics
        )
    heatmaps: dict[str, dict[str, Heatmap]] = {}
    for (budget, task), rows in rows_by_key.items():
        heatmaps.setdefault(budget, {})[task] = _build_heatmap(rows)
    return heatmaps


def _build_heatmap(rows: HeatmapRows) -> Heatmap:
    """Return a heatmap of `rows`, in model order and by ascending batch size within a model."""
    models = [model for model, _ in rows]
    sorted_keys = sorted(rows, key=lambda key: (models.index(key[0]), key[1]))
    learning_rates = sorted({learning_rate for row in rows.values() for learning_rate in row})
    return Heatmap(learning_rates, {key: rows[key] for key in sorted_keys})
