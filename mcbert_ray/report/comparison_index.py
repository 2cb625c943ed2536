"""Lookup and formatting of the comparisons that the report shows: the top two models, and the baselines."""

import math
from dataclasses import dataclass, fields
from typing import Self

from mcbert_ray.analysis.comparisons import BASELINE_BUDGETS, MAX_REQUIRED_SEED_COUNT, PUBLISHED_PRETRAIN_SD
from mcbert_ray.analysis.dataframes import ResultFrames, ResultRow
from mcbert_ray.pretrain.health import Health
from mcbert_ray.report.score_table import ScoreTable


@dataclass(frozen=True)
class PairwiseComparison:
    """Columns of a row of comparisons.csv, oriented so that `difference` is not negative."""

    model: str
    other: str
    budget: str
    task: str
    difference: float
    low: float
    high: float
    distinguishable: bool
    complete: bool
    pretrain_seeds: int
    p_value: float
    required_pretrain_seeds: float
    health: str
    other_health: str

    @classmethod
    def from_row(cls, row: ResultRow) -> Self:
        """Return `row` with the higher-scoring model first, or in a tie with the healthy model first."""
        oriented_row = row | {"difference": abs(row["difference"])}
        if row["difference"] < 0 or (row["difference"] == 0 and row["health"] != Health.OK):
            oriented_row |= {
                "model": row["other"],
                "other": row["model"],
                "low": -row["high"],
                "high": -row["low"],
            }
            oriented_row |= {"health": row["other_health"], "other_health": row["health"]}
        return cls(**{field.name: oriented_row[field.name] for field in fields(cls)})

    @property
    def has_interval(self) -> bool:
        return not math.isnan(self.low)

    @property
    def is_tie(self) -> bool:
        return round(self.difference, 2) == 0

    def format_significance(self) -> str:
        significance = "significant" if self.distinguishable else "not significant"
        suffix = "" if self.complete else " (incomplete)"
        return (significance if self.has_interval else "too few seeds to test") + suffix

    def format_difference(self) -> str:
        if self.is_tie:
            return f"{self.model} ties with {self.format_second_model()}"
        return f"{self.model} scores {self.difference:.2f} above {self.format_second_model()}"

    def format_second_model(self) -> str:
        return self.other if self.other_health == Health.OK else f"{self.other} ({self.other_health})"

    def format_interval(self) -> str:
        return f"{self.low:z.2f} to {self.high:z.2f}" if self.has_interval else ""

    def format_p_value(self) -> str:
        return "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"

    def format_required_seeds(self) -> str:
        """Return advice on `pretrain.seeds`, or "" if `required_pretrain_seeds` does not apply."""
        if math.isnan(self.required_pretrain_seeds):
            return ""
        reason = "" if self.has_interval else "One pre-training seed gives no variance estimate. "
        if math.isinf(self.required_pretrain_seeds):
            setting = f"pretrain.seeds={MAX_REQUIRED_SEED_COUNT}"
            return f"{reason}Even {setting} would not detect a difference this small on this dev set."
        assumption = f", assuming the published pre-training SD of {PUBLISHED_PRETRAIN_SD}"
        return (
            f"{reason}Detecting a difference of this size needs at least "
            f"pretrain.seeds={self.required_pretrain_seeds:.0f}{assumption * (self.pretrain_seeds == 1)}."
        )

    def __str__(self) -> str:
        statistics_text = f" (95% CI {self.format_interval()}, Holm-adjusted {self.format_p_value()})"
        return (
            f"{self.format_difference()}{statistics_text * self.has_interval}: {self.format_significance()}"
        )


class ComparisonIndex:
    """The comparisons whose higher-scoring model is healthy, by pair of models, budget and task."""

    def __init__(self, frames: ResultFrames, score_table: ScoreTable) -> None:
        self._score_table = score_table
        self._comparisons = {
            (frozenset((comparison.model, comparison.other)), comparison.budget, comparison.task): comparison
            for comparison in map(PairwiseComparison.from_row, frames.comparisons.to_dict("records"))
            if comparison.health == Health.OK
        }

    def list_comparisons(self, task: str) -> list[PairwiseComparison]:
        """Return the comparisons on `task`: each budget's top two models, then the baseline comparisons."""
        return self._list_top_two_comparisons(task) + self._list_baseline_comparisons(task)

    def get_final_comparison(self, task: str) -> PairwiseComparison | None:
        """Return `task`'s comparison at the largest budget with two models, or else a baseline comparison."""
        top_two_comparisons = self._list_top_two_comparisons(task)
        trained_comparisons = [
            comparison for comparison in top_two_comparisons if comparison.budget not in BASELINE_BUDGETS
        ]
        return next(
            reversed(trained_comparisons or self._list_baseline_comparisons(task) or top_two_comparisons),
            None,
        )

    def get_primary_comparison(self) -> PairwiseComparison | None:
        """Return the first available final comparison, searching the summary tasks before all tasks."""
        tasks = [*self._score_table.summary_tasks, *self._score_table.tasks]
        return next(filter(None, map(self.get_final_comparison, tasks)), None)

    def _rank_models(self, budget: str, task: str) -> list[str]:
        """Return the healthy models by descending score, followed by the unhealthy models."""
        rows = [row for row in self._score_table.list_scored_rows(task) if row["budget"] == budget]
        rows.sort(key=lambda row: (row["health"] != Health.OK, -row["score"]))
        return [row["model"] for row in rows]

    def _list_top_two_comparisons(self, task: str) -> list[PairwiseComparison]:
        keys = [
            (frozenset(self._rank_models(budget, task)[:2]), budget, task)
            for budget in self._score_table.budgets
        ]
        return [self._comparisons[key] for key in keys if key in self._comparisons]

    def _list_baseline_comparisons(self, task: str) -> list[PairwiseComparison]:
        """Return `task`'s comparisons of the largest budget's best healthy model with each baseline."""
        rankings = {budget: self._rank_models(budget, task) for budget in self._score_table.budgets}
        healthy_budgets = {row["budget"] for row in self._score_table.list_healthy_rows(task)}
        trained_budgets = [
            budget for budget in rankings if budget in healthy_budgets and budget not in BASELINE_BUDGETS
        ]
        # Without a healthy trained model, the best model of the first baseline budget is the reference.
        budgets = trained_budgets[-1:] + [budget for budget in BASELINE_BUDGETS if rankings.get(budget)]
        keys = [
            (frozenset((rankings[budgets[0]][0], baseline_model)), budgets[0], task)
            for baseline_budget in budgets[1:]
            for baseline_model in rankings[baseline_budget]
        ]
        return [self._comparisons[key] for key in keys if key in self._comparisons]
