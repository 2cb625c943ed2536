"""One trial of a search. Needs no Ray, and imports torch lazily, since the driver imports this module."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from mcbert_ray.checkpoints.index import Checkpoint
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.corpus.manifest import Manifest
from mcbert_ray.errors import DivergedError
from mcbert_ray.pretrain.callback import TrainerCallback, TrainingStatus
from mcbert_ray.pretrain.health import CollapsedError, Health
from mcbert_ray.pretrain.plan import PretrainPlan, create_plan
from mcbert_ray.sweep.space import list_grid_configurations
from mcbert_ray.tasks.store import tokenize_stored_task

# Takes a trial's completed percentage, its loss, and whether the trial is on its first plateau.
# A lower loss is better. The loss is None if the trial has diverged or collapsed.
type ReportFunction = Callable[[int, float | None, bool], None]


def run_search_trial(
    experiment: Experiment, plan: PretrainPlan, device: str, report_result: ReportFunction
) -> None:
    """Train `plan`, reporting each validation and the result. `report_result` raises to prune the trial."""
    import torch

    from mcbert_ray.pretrain.trainer import train_replica

    torch.set_num_threads(1)
    search = experiment.trained_models[plan.model_name].search
    assert search
    plan.directory.delete()  # removes the files of an earlier attempt whose worker died
    plan.settings_file.write_record({"settings": plan.settings.to_settings_record()})
    callback = _ReportCallback(plan, None if search.task else search.measure, report_result)
    try:
        train_replica(plan, torch.device(device), callback)
        loss = callback.loss
        if search.task and callback.health is not Health.COLLAPSED:
            loss = -_compute_task_score(experiment, search.task, plan, device)
    except (DivergedError, CollapsedError):
        loss = None
    finally:
        plan.resume_directory.delete()
        plan.checkpoints[0].directory.delete()
    report_result(100, loss, callback.health is Health.PLATEAU)


def create_trial_plan(
    experiment: Experiment, model_name: str, point: Mapping[str, Any], trial_name: str
) -> PretrainPlan:
    """Return the plan of `model_name` at `point`, with its schedule and warmup scaled to `search.length`."""
    settings = experiment.trained_models[model_name]
    assert settings.search
    vocabulary = Manifest.from_directory(experiment.layout.corpus_directory).vocabulary
    trial_directory = experiment.layout.get_search_directory(model_name) / trial_name
    full_settings = settings.with_overrides(settings.search.decode_point(point))
    full_plan = create_plan(experiment, vocabulary, full_settings, model_name, trial_directory, ())
    trial_duration = settings.search.length.resolve_unit(settings.training_duration)
    warmup = f"{100 * full_plan.warmup_steps / full_plan.step_count:f}%"
    trial_settings = full_settings.with_overrides(
        {trial_duration.unit: trial_duration.value, "checkpoints": ["100%"], "warmup": warmup}
    )
    checkpoint = Checkpoint(
        model_name, settings.seed, trial_duration.directory_name, trial_directory / "checkpoint"
    )
    return create_plan(experiment, vocabulary, trial_settings, model_name, trial_directory, (checkpoint,))


def _compute_task_score(experiment: Experiment, task_name: str, plan: PretrainPlan, device: str) -> float:
    """Return the best epoch's score of one fine-tuning run with the sweep grid's middle configuration."""
    from mcbert_ray.finetune.trainer import FineTuner

    assert experiment.sweep
    configurations, checkpoint_directory = (
        list_grid_configurations(experiment.sweep),
        plan.checkpoints[0].directory,
    )
    hyperparameters = dataclasses.replace(configurations[len(configurations) // 2], seed=0)
    task_directory = tokenize_stored_task(experiment.run, task_name, checkpoint_directory)
    return max(
        FineTuner(device).run_to_completion(checkpoint_directory, task_directory, hyperparameters).scores
    )


class _ReportCallback(TrainerCallback):
    """Reports the validation metric `metric_name` before the last step, unless `metric_name` is None."""

    def __init__(self, plan: PretrainPlan, metric_name: str | None, report_result: ReportFunction) -> None:
        self._plan, self._metric_name, self._report_result = plan, metric_name, report_result
        self.loss: float | None = None
        self.health = Health.OK

    def on_step_end(self, status: TrainingStatus, should_flush: bool) -> None:
        self.health, step, metrics = status["validation_health"], status["step"], status["validation_metrics"]
        if not (self._metric_name and metrics and step):
            return
        is_intermediate = step < self._plan.step_count
        # During the sharpness warmup, the main loss mostly reflects the current sharpness.
        metric_name = (
            "mlm" if self._plan.setup.uses_sharpness_warmup and is_intermediate else self._metric_name
        )
        self.loss = None if self.health is Health.COLLAPSED else metrics.get(metric_name, metrics["loss"])
        if is_intermediate:
            percent = min(99, round(100 * step / self._plan.step_count))
            self._report_result(percent, self.loss, self.health is Health.PLATEAU)
