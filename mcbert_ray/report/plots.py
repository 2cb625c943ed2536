"""Plots of scores and pre-training curves. Each plot is drawn once, and saved as inline SVG and PDF."""

import io
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator

from mcbert_ray.analysis.comparisons import BASELINE_BUDGETS
from mcbert_ray.analysis.dataframes import ResultRow
from mcbert_ray.pretrain.health import Health
from mcbert_ray.report.formatting import UNHEALTHY_MARKER, format_scientific, format_task
from mcbert_ray.report.score_table import MAJORITY_CLASS_LABEL, ScoreTable

_LINE_COLORS = ("#1f6fb5", "#d9731a", "#13896a", "#a8489a", "#8a6d1d", "#4aa3c7", "#c23b45", "#5b50b8")
_LINE_MARKERS = "osD^vP"
_CSS_BORDER_STYLES = {"-": "solid", "--": "dashed", ":": "dotted"}  # by Matplotlib `linestyle`
_PAPER_LINE_STYLE: dict[str, Any] = {"linestyle": ":", "linewidth": 1, "markerfacecolor": "white"}
_MUTED_COLOR = "#6b7280"
_RC_PARAMS: Any = {
    "font.size": 9,
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "mcbert",
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#c5c9d0",
    "axes.labelcolor": _MUTED_COLOR,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8eaee",
    "xtick.color": "#c5c9d0",
    "xtick.labelcolor": _MUTED_COLOR,
    "ytick.labelcolor": _MUTED_COLOR,
    "ytick.left": False,
    "lines.linewidth": 1.6,
    "lines.markersize": 4,
}

LineStyles = Mapping[str, dict[str, Any]]  # keyword arguments of `Axes.plot`, by model
ModelSeries = tuple[str, Sequence[tuple[float, float]]]  # a model name and its (FLOPs, value) points


@dataclass(frozen=True)
class RenderedPlot:
    title: str
    svg: str  # without the title and the legend, which the page adds
    pdf: bytes
    legend_border_styles: dict[str, str]  # the CSS `border-style` of each model's line


def assign_line_styles(models: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return a color for each of `models`, and a marker for color-blind readers and grayscale printing."""
    return {
        model: {"color": color, "marker": marker}
        for model, color, marker in zip(models, cycle(_LINE_COLORS), cycle(_LINE_MARKERS))
    }


def plot_scores(score_table: ScoreTable, task: str, line_styles: LineStyles, disclaimer: str) -> RenderedPlot:
    """Return a plot of the scores on `task`: against FLOPs, or by model with at most one trained budget."""
    rows = score_table.list_scored_rows(task)
    paper_rows = [row for row in score_table.paper_rows.values() if row["task"] == task]
    with _create_axes() as axes:
        if len({row["budget"] for row in rows}.difference(BASELINE_BUDGETS)) > 1:
            legend_handles = _draw_scores_by_flops(axes, rows, paper_rows, line_styles)
        else:
            legend_handles = _draw_scores_by_model(axes, rows, line_styles)
        _draw_majority_baseline(axes, score_table.majority_baselines[task])
        return _render_plot(axes, format_task(task), disclaimer, legend_handles)


def plot_curves(
    title: str, series: Sequence[ModelSeries], line_styles: LineStyles, disclaimer: str
) -> RenderedPlot:
    """Return a plot of a pre-training metric against FLOPs. `series` has one entry per replica."""
    with _create_axes() as axes:
        legend_handles = {}
        for model, points in series:
            marker = "o" if len(points) == 1 else ""
            [legend_handles[model]] = axes.plot(
                *zip(*points, strict=False), color=line_styles[model]["color"], marker=marker
            )
        if title.endswith("loss"):
            _clip_loss_axis(axes, series)
        else:
            axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(EngFormatter(sep="") if axes.get_ylim()[1] > 1e4 else "{x:g}")
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda flops, _: format_scientific(flops)))
        axes.set_xlabel("pre-training FLOPs")
        return _render_plot(axes, title, disclaimer, legend_handles)


def _draw_scores_by_flops(
    axes: Axes, rows: list[ResultRow], paper_rows: list[ResultRow], line_styles: LineStyles
) -> dict[str, Line2D]:
    legend_handles = {}
    for model in dict.fromkeys(row["model"] for row in rows):
        flops, scores, lower_bounds, upper_bounds = _get_model_columns(
            rows, model, ("flops", "score", "low", "high")
        )
        color = line_styles[model]["color"]
        if flops.any():
            axes.fill_between(
                np.log10(flops), lower_bounds, upper_bounds, color=color, alpha=0.13, linewidth=0
            )
            [legend_handles[model]] = axes.plot(np.log10(flops), scores, **line_styles[model])
        else:
            legend_handles[model] = axes.axhline(scores[0], color=color, linestyle="--", linewidth=1.1)
    for row in rows:
        if row["flops"]:
            _mark_if_unhealthy(axes, math.log10(row["flops"]), row)
    for model in dict.fromkeys(row["model"] for row in paper_rows):
        flops, scores = _get_model_columns(paper_rows, model, ("flops", "score"))
        [legend_handles[model]] = axes.plot(np.log10(flops), scores, **line_styles[model] | _PAPER_LINE_STYLE)
    _set_flops_ticks(axes, sorted({row["flops"] for row in rows} - {0}))
    _clip_score_axis(axes, [row["score"] for row in rows + paper_rows])
    return legend_handles


def _draw_scores_by_model(axes: Axes, rows: list[ResultRow], line_styles: LineStyles) -> dict[str, Line2D]:
    legend_handles = {}
    for index, row in enumerate(rows):
        line_style = line_styles[row["model"]]
        axes.vlines(index, row["low"], row["high"], color=line_style["color"], alpha=0.5)
        [legend_handles[row["model"]]] = axes.plot(index, row["score"], markersize=6, **line_style)
        _mark_if_unhealthy(axes, index, row)
    tick_labels = [row["model"] for row in rows]
    # Longer labels would overlap, and the legend has the same names.
    if max(map(len, tick_labels), default=0) * len(tick_labels) > 48:
        tick_labels = []
    axes.set_xticks(range(len(tick_labels)), tick_labels)
    axes.set_xlim(-0.5, len(rows) - 0.5)
    _clip_score_axis(axes, [row["score"] for row in rows])
    return legend_handles


def _draw_majority_baseline(axes: Axes, score: float) -> None:
    """Draw the majority-class label with `score`, and a line if `score` is within the y-axis limits."""
    label, (y_min, y_max) = f"{MAJORITY_CLASS_LABEL} {score:z.2f}", axes.get_ylim()
    if y_min <= score <= y_max:
        axes.axhline(score, color=_MUTED_COLOR, linewidth=0.7, zorder=1)
    # The label is below the line if possible, since untrained models score just above the line.
    position = (1, min(max(score, y_min + (y_max - y_min) / 15), y_max))
    text_style: Any = {"ha": "right", "fontsize": 7.5, "color": _MUTED_COLOR, "textcoords": "offset points"}
    axes.annotate(label, position, (0, -9), xycoords=("axes fraction", "data"), **text_style)


def _mark_if_unhealthy(axes: Axes, x: float, row: ResultRow) -> None:
    if row["health"] != Health.OK:
        axes.annotate(
            UNHEALTHY_MARKER, (x, row["score"]), (4, 1), textcoords="offset points", fontweight="bold"
        )


def _get_model_columns(rows: list[ResultRow], model: str, columns: Sequence[str]) -> Any:
    """Return the `columns` of `model`'s `rows` as [column_count, row_count], sorted by the first column."""
    return np.array(sorted([row[column] for column in columns] for row in rows if row["model"] == model)).T


def _set_flops_ticks(axes: Axes, budget_flops: Sequence[float]) -> None:
    """Set x-axis ticks at the ascending `budget_flops`. Of two overlapping ticks, keep the higher budget."""
    min_spacing, ticks = math.log10(budget_flops[-1] / budget_flops[0]) / 7.5, [budget_flops[-1]]
    for flops in reversed(budget_flops[:-1]):
        if math.log10(ticks[-1] / flops) >= min_spacing:
            ticks.append(flops)
    axes.set_xticks(np.log10(ticks), [format_scientific(flops) for flops in ticks], fontsize=8)
    axes.set_xlabel("pre-training FLOPs")


def _clip_loss_axis(axes: Axes, series: Sequence[ModelSeries]) -> None:
    """Fit the y-axis to the last 95% of each series, since the high initial loss would dominate the scale."""
    losses = [loss for _, points in series for flops, loss in points if flops >= points[-1][0] / 20]
    loss_range = max(losses) - min(losses) or 1
    axes.set_ylim(min(losses) - loss_range / 20, min(axes.get_ylim()[1], max(losses) + loss_range / 5))


def _clip_score_axis(axes: Axes, scores: Sequence[float]) -> None:
    """Fit the y-axis to `scores`, since an interval over two seeds can be hundreds of points wide."""
    padding, (y_min, y_max) = max(5, (max(scores) - min(scores)) / 2), axes.get_ylim()
    axes.set_ylim(max(y_min, min(scores) - padding), min(y_max, max(scores) + padding, 101))


@contextmanager
def _create_axes() -> Iterator[Axes]:
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser renders SVG text with its fonts
        axes = Figure(figsize=(4, 2.7)).add_axes((0.115, 0.165, 0.85, 0.81))
        axes.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
        yield axes


def _render_plot(
    axes: Axes, title: str, disclaimer: str, legend_handles: Mapping[str, Line2D]
) -> RenderedPlot:
    figure, svg_buffer, pdf_buffer = axes.get_figure(root=True), io.StringIO(), io.BytesIO()
    assert figure is not None
    figure.savefig(svg_buffer, format="svg", transparent=True, metadata={"Date": None})
    figure.set_size_inches(4, 3.1)
    axes.set_position((0.115, 0.145, 0.85, 0.765))
    axes.set_title(title, loc="left", fontweight="bold", y=1.01)
    axes.set_title(disclaimer, loc="right", fontsize=7, color=_MUTED_COLOR, y=1.01)
    axes.legend(legend_handles.values(), legend_handles.keys(), frameon=False, fontsize=8, loc=(1.02, 0))
    figure.savefig(pdf_buffer, format="pdf", bbox_inches="tight", metadata={"CreationDate": None})
    legend_border_styles = {
        model: _CSS_BORDER_STYLES[str(line.get_linestyle())] for model, line in legend_handles.items()
    }
    return RenderedPlot(
        title, _to_inline_svg(svg_buffer.getvalue()), pdf_buffer.getvalue(), legend_border_styles
    )


def _to_inline_svg(svg: str) -> str:
    """Return `svg` without its XML prolog, metadata, styles and group ids, which are global in a page."""
    svg_element = re.sub(r"<(metadata|style)\b.*?</\1>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    return re.sub(r'<g id="[^"]*"', "<g", svg_element)
