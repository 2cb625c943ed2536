"""The four result tables of a run as pandas DataFrames, and their CSV encoding."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import pandas as pd

from mcbert_ray.analysis.aggregation import ModelResult, ResultKey, ResultsByKey, compute_task_means
from mcbert_ray.analysis.comparisons import compare_results
from mcbert_ray.checkpoints.index import PUBLISHED_BUDGET
from mcbert_ray.sweep.trials import Trial, to_flat_dict

_HYPERPARAMETER_COLUMNS = "epochs warmup weight_decay layer_decay dropout"
_SELECTION_FREE_COLUMNS = "selection_free selection_free_low selection_free_high"
_TRAILING_COLUMNS = "health majority_baseline seed_low seed_high"
COLUMNS_BY_TABLE_NAME = {
    "trials": "model flops task learning_rate batch_size seed score budget pretrain_seed status diverged "
    f"winner best_epoch {_HYPERPARAMETER_COLUMNS} precision seconds device runs_per_device error",
    "scores": f"model flops task score low high learning_rate batch_size budget {_SELECTION_FREE_COLUMNS} "
    f"runs diverged failed seeds pretrain_seeds complete rate_at_edge {_HYPERPARAMETER_COLUMNS} parts "
    f"selection_free_learning_rate selection_free_batch_size {_TRAILING_COLUMNS}",
    "means": f"model flops task score low high budget {_SELECTION_FREE_COLUMNS} pretrain_seeds complete "
    f"{_TRAILING_COLUMNS}",
    "comparisons": "model other flops task difference low high distinguishable budget other_budget "
    "selection_free_difference pretrain_seeds complete p_value unadjusted_p_value required_pretrain_seeds "
    "health other_health",
}
_TEXT_COLUMNS = ("model", "other", "budget", "task", "error", "warmup", "other_budget", "device", "parts")
# A leading apostrophe is escaped too, so that `parse_csv` can always remove exactly one apostrophe.
_FORMULA_PATTERN = re.compile(r"\s*[=+\-@]|['\t\r]")

ResultRow = dict[str, Any]  # by column name


@dataclass(frozen=True)
class ResultFrames:
    trials: pd.DataFrame
    scores: pd.DataFrame
    means: pd.DataFrame
    comparisons: pd.DataFrame


def build_result_frames(results: ResultsByKey, tasks: Sequence[str]) -> ResultFrames:
    """Return the tables of `results`, with the means over `tasks` and every pairwise comparison."""
    means = compute_task_means(results, tasks)
    rows_by_table_name = {
        "trials": [row for key, result in results.items() for row in _build_trial_rows(key, result)],
        "scores": [
            _get_score_columns(key, result) | _get_search_columns(result) for key, result in results.items()
        ],
        "means": [_get_score_columns(key, result) for key, result in means.items()],
        "comparisons": list(_iter_comparison_rows(means | results)),
    }
    return ResultFrames(
        **{
            table_name: pd.DataFrame(rows_by_table_name[table_name], columns=columns.split())
            for table_name, columns in COLUMNS_BY_TABLE_NAME.items()
        }
    )


def summarize_configurations(trials: pd.DataFrame) -> pd.DataFrame:
    """Return the statistics of the done `trials` by budget, task, model, batch size and learning rate.

    `regret` is the highest mean score of the same budget, task and model, minus the configuration's mean.
    """
    group_columns = ["budget", "task", "model", "batch_size", "learning_rate"]
    summary = trials.groupby(group_columns, sort=False).agg(
        mean=("score", "mean"),
        standard_deviation=("score", "std"),
        trial_count=("score", "size"),
        diverged_count=("diverged", "sum"),
        is_best=("winner", "any"),
    )
    return summary.assign(
        regret=summary["mean"].groupby(level=group_columns[:3]).transform("max") - summary["mean"]
    )


def serialize_csv(frame: pd.DataFrame) -> bytes:
    """Return `frame` as CSV, with an apostrophe before text that a spreadsheet would run as a formula."""
    escaped_frame = frame.apply(
        lambda column: column if column.dtype.kind in "biuf" else column.map(_escape_formula)
    )
    return str(
        escaped_frame.rename(columns=_escape_formula).to_csv(index=False, lineterminator="\n")
    ).encode()


def parse_csv(content: bytes) -> pd.DataFrame:
    """Return the result table that `serialize_csv` encoded as `content`."""
    frame = pd.read_csv(
        io.BytesIO(content),
        dtype=dict.fromkeys(_TEXT_COLUMNS, "str"),
        keep_default_na=False,
        na_values=[""],
    )
    text_columns = frame.columns.intersection(_TEXT_COLUMNS)
    return frame.assign(**{column: frame[column].str.removeprefix("'") for column in text_columns})


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA_PATTERN.match(value) else value


def _build_trial_rows(key: ResultKey, result: ModelResult) -> list[ResultRow]:
    best_trial_ids = {id(trial) for cell_score in result.cell_scores for trial in cell_score.best_trials}
    rows = [
        _get_trial_columns(trial) | key._asdict() | {"winner": id(trial) in best_trial_ids}
        for trial in result.trials
    ]
    sort_columns = ("pretrain_seed", "learning_rate", "batch_size", "seed")
    return sorted(rows, key=lambda row: [row[column] for column in sort_columns])


def _get_trial_columns(trial: Trial) -> ResultRow:
    row = vars(trial) | to_flat_dict(trial.settings) | {"pretrain_seed": trial.cell.pretrain_seed}
    if trial.status == "done":
        row |= {"score": trial.score, "best_epoch": trial.scores.index(trial.score) + 1}
    return row


def _get_score_columns(key: ResultKey, result: ModelResult) -> ResultRow:
    row = key._asdict() | {
        "flops": result.flops,
        "pretrain_seeds": len(result.replica_estimates),
        "complete": result.is_complete,
        "health": result.health.value,
        "majority_baseline": result.majority_baseline,
    }
    if result.replica_estimates:
        estimate = result.estimate
        row["score"] = estimate.score.value
        row["low"], row["high"] = estimate.interval
        row["seed_low"], row["seed_high"] = estimate.seed_interval
        if estimate.selection_free_estimate and (interval := estimate.selection_free_interval):
            row["selection_free"] = estimate.selection_free_estimate.value
            row["selection_free_low"], row["selection_free_high"] = interval
    return row


def _get_search_columns(result: ModelResult) -> ResultRow:
    """Return the trial counts of `result`, and the best hyperparameters of its first replica."""
    cell_scores = result.cell_scores
    failed_count = sum(trial.status == "failed" for trial in result.trials)
    learning_rates = {trial.settings.learning_rate for trial in result.trials}
    best_learning_rates = {cell_score.best_trials[0].settings.learning_rate for cell_score in cell_scores}
    row = {
        "runs": len(result.trials) - failed_count,
        "diverged": sum(trial.diverged for trial in result.trials),
        "failed": failed_count,
        "seeds": min((len(cell_score.best_trials) for cell_score in cell_scores), default=0),
        "rate_at_edge": len(learning_rates) > 1
        and bool(best_learning_rates & {min(learning_rates), max(learning_rates)}),
    }
    if not cell_scores:
        return row
    metric_summary = "; ".join(
        f"{metric} {fmean(cell_score.metric_scores[metric] for cell_score in cell_scores):z.2f}"
        for metric in cell_scores[0].metric_scores
    )
    if result.estimate.selection_free_estimate:
        hyperparameters = to_flat_dict(cell_scores[0].selected_trials[0].settings)
        row |= {f"selection_free_{name}": hyperparameters[name] for name in ("learning_rate", "batch_size")}
    return row | to_flat_dict(cell_scores[0].best_trials[0].settings) | {"parts": metric_summary}


def _iter_comparison_rows(results: ResultsByKey) -> Iterator[ResultRow]:
    for comparison in compare_results(results):
        first_key, second_key = comparison.first_key, comparison.second_key
        replica_counts = [
            len(results[key].replica_estimates)
            for key in (first_key, second_key)
            if key.budget != PUBLISHED_BUDGET
        ]
        yield {
            **first_key._asdict(),
            **vars(comparison),
            "other": second_key.model,
            "other_budget": second_key.budget,
            "flops": results[first_key].flops,
            "pretrain_seeds": min(replica_counts, default=1),
            "complete": results[first_key].is_complete and results[second_key].is_complete,
            "health": results[first_key].health.value,
            "other_health": results[second_key].health.value,
        }
