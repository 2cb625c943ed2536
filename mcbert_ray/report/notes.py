"""The warnings and notes that qualify a run's scores."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.checkpoints.index import PUBLISHED_BUDGET
from mcbert_ray.pretrain.health import Health
from mcbert_ray.report.formatting import (
    INCOMPLETE_MARKER,
    UNHEALTHY_MARKER,
    format_count,
    format_list,
    format_task,
)
from mcbert_ray.sweep.queries import list_cells

# A lower train/dev overlap gives no warning: GLUE itself has overlap, and the report lists each count.
MIN_OVERLAP_FRACTION = 0.02
_HEALTH_DESCRIPTIONS = {
    Health.COLLAPSED: "Collapsed in pre-training",
    Health.PLATEAU: "On the first plateau of pre-training",
    Health.CONSTANT: "Constant predictions",
}


@dataclass(frozen=True)
class ReportNote:
    label: str
    text: str
    is_warning: bool = False  # the note changes how the main result must be interpreted

    def __str__(self) -> str:
        return f"{self.label}: {self.text}"


def list_notes(run: StoredRun, scores: pd.DataFrame) -> list[ReportNote]:
    """Return the notes on `run`, whose rows of scores.csv are `scores`. Warnings come first."""
    return [
        *_iter_data_warnings(run),
        *_iter_health_warnings(run, scores),
        *_iter_progress_warnings(run, scores),
        *_iter_search_notes(scores),
        *_iter_design_notes(run, scores),
    ]


def _iter_data_warnings(run: StoredRun) -> Iterator[ReportNote]:
    if run.is_synthetic:
        text = "these scores demonstrate the pipeline, and do not predict results on real text."
        yield ReportNote("Synthetic data", text, is_warning=True)
    if subset_tasks := [format_task(task) for task, record in run.task_records.items() if record.subset]:
        text = (
            f"{format_list(subset_tasks, max_count=8)} had fewer examples than the published dataset, "
            "so the scores are not comparable with published ones."
        )
        yield ReportNote("Subset", text, is_warning=True)
    if overlap_descriptions := [
        f"{record.overlap:,} of {record.dev_rows:,} in {format_task(task)}"
        for task, record in run.task_records.items()
        if record.overlap >= MIN_OVERLAP_FRACTION * record.dev_rows
    ]:
        text = (
            "some dev examples are also training examples, which inflates scores: "
            f"{format_list(overlap_descriptions)}."
        )
        yield ReportNote("Train/dev overlap", text, is_warning=True)


def _iter_health_warnings(run: StoredRun, scores: pd.DataFrame) -> Iterator[ReportNote]:
    for curves in run.pretrain_curves.values():
        for message in dict.fromkeys(message for curve in curves.values() for message in curve["health"]):
            yield ReportNote("Unhealthy pre-training", f"{message}.", is_warning=True)
    sentences = []
    for health, description in _HEALTH_DESCRIPTIONS.items():
        if score_labels := [
            f"{row.model} on {format_task(row.task)}"
            if health is Health.CONSTANT
            else f"{row.model} at {row.budget}"
            for row in scores[scores["health"] == health].itertuples()
        ]:
            sentences.append(f"{description}: {format_list(score_labels)}.")
    if sentences:
        text = f"{UNHEALTHY_MARKER} marks their scores, and they never rank first."
        yield ReportNote("Unhealthy models", " ".join([text, *sentences]), is_warning=True)


def _iter_progress_warnings(run: StoredRun, scores: pd.DataFrame) -> Iterator[ReportNote]:
    expected_count = len({(cell.model, cell.budget, cell.task) for cell in list_cells(run.experiment)})
    if (complete_count := int(scores["complete"].sum())) < expected_count:
        text = (
            f"{complete_count:,} of {format_count(expected_count, 'score')} are final; "
            f"{INCOMPLETE_MARKER} marks the others."
        )
        yield ReportNote("Incomplete", text, is_warning=True)
    if failed_count := int(scores["failed"].sum()):
        text = (
            f"{format_count(failed_count, 'trial')} failed without a score. "
            "See the error column of trials.csv, and run again to retry."
        )
        yield ReportNote("Failures", text, is_warning=True)


def _iter_search_notes(scores: pd.DataFrame) -> Iterator[ReportNote]:
    boundary_scores = scores[scores["rate_at_edge"].astype(bool)]
    if len(boundary_scores):
        example_row = boundary_scores.iloc[-1]
        yield ReportNote(
            "Search boundary",
            f"the lowest or highest learning rate was best for {len(boundary_scores):,} of "
            f"{format_count(len(scores), 'score')}, such as {example_row.model} on "
            f"{format_task(example_row.task)}. A wider range may score higher.",
        )
    if diverged_count := int(scores["diverged"].sum()):
        yield ReportNote(
            "Divergence",
            f"{diverged_count:,} of {format_count(scores['runs'].sum(), 'trial')} diverged. "
            "Their scores are included.",
        )


def _iter_design_notes(run: StoredRun, scores: pd.DataFrame) -> Iterator[ReportNote]:
    trained_scores = scores[scores["budget"] != PUBLISHED_BUDGET]
    if (trained_scores["pretrain_seeds"] == 1).any():
        yield ReportNote(
            "One pre-training seed",
            "a confidence interval describes one checkpoint, and a significance test of its method needs "
            "replicas. Raise pretrain.seeds.",
        )
    if run.task_names and run.sweep_config.seeds == 1 and (scores["pretrain_seeds"] == 1).any():
        text = "it gives no confidence interval and no significance test. Raise sweep.seeds."
        yield ReportNote("One fine-tuning seed", text)
    if trained_scores["budget"].str.startswith("step-").any():
        text = "models are compared at equal steps, which need not be equal FLOPs."
        yield ReportNote("Budgets in steps", text)
