"""The console summary of a run's results."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from mcbert_ray.analysis.dataframes import ResultFrames
from mcbert_ray.analysis.result_files import read_result_frames
from mcbert_ray.analysis.stored_run import StoredRun
from mcbert_ray.report.comparison_index import ComparisonIndex
from mcbert_ray.report.formatting import format_task
from mcbert_ray.report.notes import list_notes
from mcbert_ray.report.score_table import ScoreTable
from mcbert_ray.storage.path import StoragePath


def build_console_summary(run_directory: StoragePath) -> RenderableType:
    """Return the score table, the main comparisons and the notes of the run in `run_directory`."""
    run = StoredRun.from_directory(run_directory)
    frames = read_result_frames(run)
    if frames.scores.empty:
        return Text("No trial has finished yet.")
    score_table = ScoreTable(frames, run.task_names)
    display_table = score_table.pivot_by_task("Dev scores: best configuration, best epoch, mean over seeds")
    note_lines = [
        Text(str(note), style="yellow" if note.is_warning else "dim")
        for note in list_notes(run, frames.scores)
    ]
    return Group(display_table, "", *map(Text, _iter_comparison_lines(frames, score_table)), *note_lines)


def _iter_comparison_lines(frames: ResultFrames, score_table: ScoreTable) -> Iterator[str]:
    comparison_index = ComparisonIndex(frames, score_table)
    for task in score_table.summary_tasks[:1]:
        for comparison in comparison_index.list_comparisons(task):
            yield f"{format_task(task)}, {comparison.budget}: {comparison}"
    primary_comparison = comparison_index.get_primary_comparison()
    if primary_comparison and (required_seeds_text := primary_comparison.format_required_seeds()):
        yield required_seeds_text
