"""The models of one or more runs, merged for a single report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from mcbert_ray.analysis.aggregation import ResultKey, analyze_run
from mcbert_ray.analysis.dataframes import ResultFrames, build_result_frames
from mcbert_ray.analysis.paper_scores import get_paper_model_name, get_paper_result
from mcbert_ray.analysis.result_files import read_result_frames
from mcbert_ray.analysis.stored_run import CurveRecord, StoredRun
from mcbert_ray.config.sweep import SweepProtocol
from mcbert_ray.errors import McbertError
from mcbert_ray.pretrain.health import Health
from mcbert_ray.report.formatting import UNHEALTHY_MARKER
from mcbert_ray.report.notes import ReportNote, list_notes


@dataclass(frozen=True)
class ModelSource:
    """The run that a reported model comes from, and the model's name in that run."""

    run: StoredRun
    name: str

    @property
    def curves(self) -> list[CurveRecord]:
        return list(self.run.pretrain_curves.get(self.name, {}).values())


class MultiRunReport:
    """`runs` and `models` are keyed by display name. A model name in several runs becomes `<run>/<model>`."""

    def __init__(self, runs: Sequence[StoredRun]) -> None:
        _validate_same_tasks(runs)
        self.runs = dict(zip(_get_run_names(runs), runs, strict=True))
        self.tasks = list(dict.fromkeys(task for run in runs for task in run.task_names))
        name_counts = Counter(model for run in runs for model in run.experiment.models)
        self.models = {
            model if name_counts[model] == 1 else f"{run_name}/{model}": ModelSource(run, model)
            for run_name, run in self.runs.items()
            for model in run.experiment.models
        }

    @cached_property
    def frames(self) -> ResultFrames:
        if len(self.runs) == 1:
            return read_result_frames(*self.runs.values())
        results = {}
        for run in self.runs.values():
            display_names = self._get_display_names(run)
            for key, result in analyze_run(run).items():
                results[key._replace(model=display_names[key.model])] = result
        return build_result_frames(results, self.tasks)

    @cached_property
    def paper_frames(self) -> ResultFrames:
        """The paper's scores for the results that have the paper's setup."""
        results = {}
        for model, budget, task in self.frames.scores[list(ResultKey._fields)].itertuples(index=False):
            source = self.models[model]
            if result := get_paper_result(source.run, source.name, budget, task):
                results[ResultKey(get_paper_model_name(model), budget, task)] = result
        return build_result_frames(results, self.tasks)

    @cached_property
    def notes(self) -> list[ReportNote]:
        """The notes of all runs. A note that does not apply to every run has its run's name in its label."""
        scores, notes = self.frames.scores, self._list_mismatch_notes()
        notes_by_run = {
            run_name: list_notes(run, scores[scores["model"].isin(self._get_display_names(run).values())])
            for run_name, run in self.runs.items()
        }
        for run_name, run_notes in notes_by_run.items():
            for note in run_notes:
                is_common = all(note in note_list for note_list in notes_by_run.values())
                notes.append(note if is_common else replace(note, label=f"{note.label} ({run_name})"))
        return list(dict.fromkeys(notes))

    @property
    def disclaimer(self) -> str:
        """The warnings for the title of each table and plot, which may be used outside report.html."""
        runs, scores = self.runs.values(), self.frames.scores
        is_active_by_warning = {
            "synthetic data": any(run.is_synthetic for run in runs),
            "task subsets": any(record.subset for run in runs for record in run.task_records.values()),
            "incomplete": not scores["complete"].all(),
            f"{UNHEALTHY_MARKER} = unhealthy model": (scores["health"] != Health.OK).any(),
        }
        return ", ".join(warning for warning, is_active in is_active_by_warning.items() if is_active)

    def _get_display_names(self, run: StoredRun) -> dict[str, str]:
        return {
            source.name: display_name for display_name, source in self.models.items() if source.run is run
        }

    def _list_mismatch_notes(self) -> list[ReportNote]:
        sweep_runs, notes = [run for run in self.runs.values() if run.task_names], []
        if any(set(run.task_names) != set(self.tasks) for run in sweep_runs):
            text = "a mean includes only the models that have all of its tasks."
            notes.append(ReportNote("Tasks differ", text, is_warning=True))
        protocol_fields = set(SweepProtocol.model_fields)
        if len({run.sweep_config.model_dump_json(include=protocol_fields) for run in sweep_runs}) > 1:
            text = "a larger search space or more epochs can raise a score."
            notes.append(ReportNote("Sweeps differ", text, is_warning=True))
        return notes


def _get_run_names(runs: Sequence[StoredRun]) -> list[str]:
    """Return the directory names of `runs`, numbered where they are not unique."""
    names = [run.directory.name for run in runs]
    return [name if names.count(name) == 1 else f"{name} #{index}" for index, name in enumerate(names, 1)]


def _validate_same_tasks(runs: Sequence[StoredRun]) -> None:
    """Raise if tasks of the same name have different fingerprints in two of `runs`."""
    first_run_by_task: dict[str, StoredRun] = {}
    for run in runs:
        for task, record in run.task_records.items():
            first_run = first_run_by_task.setdefault(task, run)
            if first_run.task_records[task].fingerprint != record.fingerprint:
                raise McbertError(
                    f"Task {task} has different examples, metrics or max_length in {run.directory} and "
                    f"{first_run.directory}, so its scores are not comparable. Report on each run separately."
                )
