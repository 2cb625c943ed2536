"""Rendering of report.html from its Jinja templates."""

import base64
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import jinja2

from mcbert_ray.analysis.flops_matching import list_flops_matches
from mcbert_ray.analysis.paper_scores import get_paper_model_name
from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.report import formatting
from mcbert_ray.report.comparison_index import ComparisonIndex
from mcbert_ray.report.costs import format_settings, sum_model_costs
from mcbert_ray.report.heatmap import build_heatmaps
from mcbert_ray.report.multi_run import MultiRunReport
from mcbert_ray.report.plots import LineStyles, RenderedPlot, assign_line_styles, plot_curves, plot_scores
from mcbert_ray.report.score_table import ScoreTable
from mcbert_ray.report.table_formats import DisplayTable

# Maps each (split, metric) of curve.json to its plot title.
_CURVE_TITLES = {
    ("train", "loss"): "Training loss",
    ("validation", "loss"): "Validation loss",
    ("validation", "mlm"): "MLM loss",
    ("validation", "precision"): "Precision on replaced tokens",
    ("validation", "recall"): "Recall on replaced tokens",
    ("train", "tokens_per_second"): "Tokens per second",
}

_JINJA_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("mcbert_ray.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_JINJA_ENVIRONMENT.filters |= {
    "encode_base64": lambda content: base64.b64encode(content).decode(),
    "format_budget": formatting.format_budget,
    "format_count": formatting.format_count,
    "format_duration": formatting.format_duration,
    "format_list": formatting.format_list,
    "format_scientific": formatting.format_scientific,
    "format_score": lambda score, decimal_count=2: f"{score:z.{decimal_count}f}",
    "format_task": formatting.format_task,
}
_JINJA_ENVIRONMENT.tests["nan"] = math.isnan


def render_report(runs: Sequence[StoredRun]) -> tuple[str, dict[str, bytes]]:
    """Return the HTML report on `runs`, and by file name the tables and plots that it embeds as downloads."""
    report = MultiRunReport(runs)
    score_table = ScoreTable(report.frames, report.tasks, report.paper_frames)
    comparison_index, summary_tasks = ComparisonIndex(report.frames, score_table), score_table.summary_tasks
    line_styles = assign_line_styles(list(report.models))
    line_styles |= {get_paper_model_name(model): line_styles[model] for model in report.models}
    tables = _build_tables(score_table, report.disclaimer)
    curve_plots = _plot_pretraining_curves(report, line_styles)
    score_plots = {
        task: plot_scores(score_table, task, line_styles, report.disclaimer)
        for task in (*score_table.mean_names, *score_table.tasks)
        if score_table.list_scored_rows(task)
    }
    flops_matches = {
        task: matches
        for task in summary_tasks
        if (matches := list_flops_matches(score_table.get_score_curves(task), score_table.untrained_models))
    }
    attachments = _build_attachments(tables, {"score": score_plots, "pretraining": curve_plots})
    html = _JINJA_ENVIRONMENT.get_template("page.html").render(
        report=report,
        score_table=score_table,
        comparison_index=comparison_index,
        primary_comparison=comparison_index.get_primary_comparison(),
        flops_matches=flops_matches,
        heatmaps=build_heatmaps(report.frames.trials),
        costs=sum_model_costs(report),
        settings_by_run={run_name: format_settings(run) for run_name, run in report.runs.items()},
        task_records={task: record for run in runs for task, record in run.task_records.items()},
        truncated_counts={
            task: truncated_count for run in runs for task, truncated_count in run.truncated_counts.items()
        },
        detail_tasks=[
            task for task in score_table.tasks if task in score_plots and task not in summary_tasks
        ],
        line_styles=line_styles,
        tables=tables,
        score_plots=score_plots,
        curve_plots=curve_plots,
        attachments=attachments,
    )
    return html, attachments


def _build_tables(score_table: ScoreTable, disclaimer: str) -> dict[str, DisplayTable]:
    if not score_table.rows:
        return {}
    suffix = f" ({disclaimer})" if disclaimer else ""
    return {
        "by-budget": score_table.pivot_by_budget(f"Dev scores by budget{suffix}"),
        "by-task": score_table.pivot_by_task(f"Dev scores by task{suffix}"),
        "selection-free": score_table.pivot_by_task(f"Selection-free dev scores{suffix}", "selection_free"),
    }


def _plot_pretraining_curves(report: MultiRunReport, line_styles: LineStyles) -> dict[str, RenderedPlot]:
    """Return a plot by `<split>-<metric>` for each metric that has a finite value."""
    series_by_key = defaultdict(list)
    for display_name, source in report.models.items():
        for curve in source.curves:
            for split, metric in _CURVE_TITLES:
                points = [(point["flops"], point.get(metric, math.nan)) for point in curve[split]]
                if finite_points := [(flops, value) for flops, value in points if math.isfinite(value)]:
                    series_by_key[split, metric].append((display_name, finite_points))
    return {
        "-".join(key): plot_curves(title, series_by_key[key], line_styles, report.disclaimer)
        for key, title in _CURVE_TITLES.items()
        if key in series_by_key
    }


def _build_attachments(
    tables: Mapping[str, DisplayTable], plots_by_prefix: Mapping[str, Mapping[str, RenderedPlot]]
) -> dict[str, bytes]:
    attachments = {
        f"{prefix}-{plot_name}.pdf": plot.pdf
        for prefix, plots in plots_by_prefix.items()
        for plot_name, plot in plots.items()
    }
    for table_name, table in tables.items():
        attachments[f"{table_name}.md"] = table.to_markdown().encode()
        attachments[f"{table_name}.tex"] = table.to_latex().encode()
        attachments[f"{table_name}.csv"] = table.to_csv()
    return attachments
