"""Scores indexed by model, budget and task, and their layout as the paper's Tables 7 and 3."""

import math
from collections.abc import Sequence

import pandas as pd

from mcbert_ray.analysis.aggregation import get_task_groups
from mcbert_ray.analysis.comparisons import BASELINE_BUDGETS
from mcbert_ray.analysis.dataframes import ResultFrames, ResultRow
from mcbert_ray.analysis.flops_matching import ScoreCurve
from mcbert_ray.checkpoints.index import PUBLISHED_BUDGET
from mcbert_ray.config.objectives import UNTRAINED_NAME
from mcbert_ray.pretrain.health import Health
from mcbert_ray.report.formatting import format_task
from mcbert_ray.report.table_formats import DisplayTable, TableCell, TableRow

MAJORITY_CLASS_LABEL = "majority class"


class ScoreTable:
    """The rows of scores.csv and means.csv by (model, budget, task), and the paper's comparable rows."""

    def __init__(
        self, frames: ResultFrames, tasks: Sequence[str], paper_frames: ResultFrames | None = None
    ) -> None:
        self.tasks, self.mean_names = list(tasks), list(get_task_groups(tasks))
        self.models, self.budgets = list(frames.scores["model"].unique()), _sort_budgets(frames.scores)
        self.rows = _index_rows(frames)
        self.paper_rows = _index_rows(paper_frames) if paper_frames else {}
        self._paper_models = list(paper_frames.scores["model"].unique()) if paper_frames else []
        self.majority_baselines = {row["task"]: row["majority_baseline"] for row in self.rows.values()}

    @property
    def summary_tasks(self) -> list[str]:
        """The tasks in the report's summary: the means with a score, or else the tasks with a score."""
        return list(filter(self.list_scored_rows, self.mean_names)) or list(
            filter(self.list_scored_rows, self.tasks)
        )

    @property
    def untrained_models(self) -> set[str]:
        return {model for model, budget, _ in self.rows if budget == UNTRAINED_NAME}

    @property
    def best_healthy_row(self) -> ResultRow | None:
        """The row with the highest healthy score on the first summary task with a healthy score."""
        rows = next(filter(None, map(self.list_healthy_rows, self.summary_tasks)), [])
        return max(rows, key=lambda row: row["score"], default=None)

    def list_scored_rows(self, task: str) -> list[ResultRow]:
        """Return the rows of `task` that have a score, by model and then by budget."""
        rows = (self.rows.get((model, budget, task)) for model in self.models for budget in self.budgets)
        return [row for row in rows if row and not math.isnan(row["score"])]

    def list_healthy_rows(self, task: str) -> list[ResultRow]:
        return [row for row in self.list_scored_rows(task) if row["health"] == Health.OK]

    def get_score_curves(self, task: str) -> dict[str, ScoreCurve]:
        """Return each model's (FLOPs, score) on `task` at the budgets where it is healthy."""
        curves: dict[str, list[tuple[float, float]]] = {}
        for row in self.list_healthy_rows(task):
            curves.setdefault(row["model"], []).append((row["flops"], row["score"]))
        return dict(curves)

    def pivot_by_task(self, title: str, value_column: str = "score") -> DisplayTable:
        """Return a table of `value_column` with a row per budget and model, a column per task and mean."""
        tasks = [*self.tasks, *self.mean_names]
        rows = [
            row
            for budget in self.budgets
            for row in self._build_row_group(budget, [(budget, task) for task in tasks], value_column)
        ]
        headers = [*map(format_task, self.tasks), *(name.removesuffix(" mean") for name in self.mean_names)]
        baseline_cells = [TableCell(self.majority_baselines.get(task, math.nan)) for task in tasks]
        baseline_row = TableRow("baseline", MAJORITY_CLASS_LABEL, baseline_cells, is_majority_baseline=True)
        return DisplayTable(title, "budget", headers, [*rows, baseline_row])

    def pivot_by_budget(self, title: str) -> DisplayTable:
        """Return a table of scores with a row per summary task and model, and a column per budget."""
        rows = []
        for task in self.summary_tasks:
            column_keys = [(budget, task) for budget in self.budgets]
            rows += self._build_row_group(format_task(task), column_keys, "score")
        return DisplayTable(title, "score", self.budgets, rows)

    def _build_row_group(
        self, group_label: str, column_keys: list[tuple[str, str]], value_column: str
    ) -> list[TableRow]:
        """Return a row per model that has a result for any (budget, task) of `column_keys`."""
        rows = [
            TableRow(group_label, model, [self._build_cell(model, *key, value_column) for key in column_keys])
            for model in self.models
            if any((model, *key) in self.rows for key in column_keys)
        ]
        for model in self._paper_models if value_column == "score" else ():
            paper_rows = [self.paper_rows.get((model, *key)) for key in column_keys]
            if any(paper_rows):
                cells = [TableCell(row["score"]) if row else TableCell() for row in paper_rows]
                rows.append(TableRow(group_label, model, cells, is_from_paper=True))
        return rows

    def _build_cell(self, model: str, budget: str, task: str, value_column: str) -> TableCell:
        if not (row := self.rows.get((model, budget, task))):
            return TableCell()
        if math.isnan(score := row[value_column]):
            return TableCell(missing_text="failed" if row.get("runs") == 0 else "-")
        budget_rows = [
            budget_row
            for budget_model in self.models
            if (budget_row := self.rows.get((budget_model, budget, task)))
            and not math.isnan(budget_row[value_column])
        ]
        scores = [budget_row[value_column] for budget_row in budget_rows]
        healthy_scores = [
            budget_row[value_column] for budget_row in budget_rows if budget_row["health"] == Health.OK
        ]
        is_healthy = row["health"] == Health.OK
        prefix = "" if value_column == "score" else f"{value_column}_"
        return TableCell(
            score,
            (row[f"{prefix}low"], row[f"{prefix}high"]),
            is_best=is_healthy
            and score == max(healthy_scores) > min(scores)
            and budget not in BASELINE_BUDGETS,
            is_incomplete=not row["complete"],
            is_unhealthy=not is_healthy,
        )


def _sort_budgets(scores: pd.DataFrame) -> list[str]:
    """Return the budgets of `scores` by ascending FLOPs, with `untrained` first and `published` last."""
    flops_by_budget = scores.groupby("budget", sort=False)["flops"].mean().to_dict()
    return sorted(
        flops_by_budget,
        key=lambda budget: {UNTRAINED_NAME: -1, PUBLISHED_BUDGET: math.inf}.get(
            budget, flops_by_budget[budget]
        ),
    )


def _index_rows(frames: ResultFrames) -> dict[tuple[str, str, str], ResultRow]:
    rows = frames.scores.to_dict("records") + frames.means.to_dict("records")
    return {(row["model"], row["budget"], row["task"]): row for row in rows}
