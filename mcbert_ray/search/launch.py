"""A model's search on Ray Tune: Optuna's TPE suggests trials, and ASHA prunes trials with high losses."""

import functools
import math
import tempfile
from collections.abc import Callable
from typing import Any

import optuna
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch
from scipy.stats import qmc

from mcbert_ray.cluster.allocation import ResourceAllocation
from mcbert_ray.cluster.memory import configure_tune_allocator
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.search import SearchConfig
from mcbert_ray.errors import McbertError, get_first_line
from mcbert_ray.pretrain.plan import PretrainPlan
from mcbert_ray.pretrain.search_results import (
    SearchTrial,
    list_unfinished_searches,
    read_search_trials,
    write_search_settings,
    write_search_trial,
)
from mcbert_ray.progress import Progress
from mcbert_ray.search.trial import create_trial_plan, run_search_trial
from mcbert_ray.tasks.store import ensure_task_stored

# No trial is pruned before this percentage of its steps, since early losses favor low learning rates.
GRACE_PERIOD_PERCENT = 40
STARTUP_TRIAL_COUNT = 4
MAX_TRIAL_FAILURE_COUNT = 3
_DIVERGED_LOSS = 1e9  # Optuna ignores non-finite values
_PENALTY_PER_PRUNED_PERCENT = 1e3
_PLATEAU_PENALTY = 1e6  # ranks a trial on its first plateau behind every healthy trial


def run_searches(experiment: Experiment, resources: ResourceAllocation, progress: Progress) -> None:
    """Run the missing trials of each model's search, one model at a time."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if resources.device_resource == "CPU":
        configure_tune_allocator()
    for model_name in list_unfinished_searches(experiment):
        if not resources.stop_event.is_set():
            write_search_settings(experiment, model_name)
            _run_model_search(experiment, model_name, resources, progress)


def _run_model_search(
    experiment: Experiment, model_name: str, resources: ResourceAllocation, progress: Progress
) -> None:
    settings = experiment.trained_models[model_name]
    search, recorder = settings.search, _TrialRecorder(experiment, model_name, resources, progress)
    assert search
    if search.task:
        ensure_task_stored(experiment, search.task)
    stored_trials = list(recorder.trials)
    searcher = PlanSearcher(
        _build_search_space(search),
        metric="loss",
        mode="min",
        points_to_evaluate=_sample_startup_points(search, settings.seed)[len(stored_trials) :],
        sampler=optuna.samplers.TPESampler(
            seed=settings.seed + len(stored_trials), n_startup_trials=STARTUP_TRIAL_COUNT
        ),
    )
    searcher.create_plan = functools.partial(create_trial_plan, experiment, model_name)
    for trial in stored_trials:
        objective_value = compute_objective(trial.loss, trial.is_on_plateau)
        searcher.add_evaluated_point(trial.point, _add_pruning_penalty(trial.percent, objective_value))

    def run_trainable(config: dict[str, Any]) -> None:
        def report_result(percent: int, loss: float | None, is_on_plateau: bool) -> None:
            metrics = {"percent": percent, "trial_loss": loss, "is_on_plateau": is_on_plateau}
            tune.report(metrics | {"loss": compute_objective(loss, is_on_plateau)})

        run_search_trial(experiment, config["plan"], device, report_result)

    device = "cuda" if resources.device_resource == "GPU" else "cpu"
    with tempfile.TemporaryDirectory() as temporary_directory:  # the recorder stores the results
        result_grid = tune.Tuner(
            tune.with_resources(run_trainable, {resources.device_resource: 1}),
            tune_config=tune.TuneConfig(
                metric="loss",
                mode="min",
                search_alg=searcher,
                scheduler=ASHAScheduler(
                    "percent", max_t=101, grace_period=GRACE_PERIOD_PERCENT, reduction_factor=1.75
                ),
                num_samples=search.trials - len(stored_trials),
                max_concurrent_trials=min(resources.max_device_count, math.ceil(search.trials / 2)),
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                name="search",
                storage_path=temporary_directory,
                verbose=0,
                callbacks=[recorder],
                stop=_InterruptStopper(resources),
                failure_config=tune.FailureConfig(max_failures=MAX_TRIAL_FAILURE_COUNT),
            ),
        ).fit()
    if result_grid.errors:
        cause = getattr(result_grid.errors[0], "cause", result_grid.errors[0])
        raise McbertError(f"the search for {model_name} failed: {get_first_line(cause)}")


def _sample_startup_points(search: SearchConfig, seed: int) -> list[dict[str, Any]]:
    """Return a Latin hypercube sample of `search`. Optuna's independent startup trials may cluster."""
    hypercube = qmc.LatinHypercube(len(search.boundary_values), scramble=False, rng=seed)
    return [
        {
            key: search.ranges[key].interpolate_value(fraction)
            if key in search.ranges
            else int(fraction * len(boundary_values))
            for (key, boundary_values), fraction in zip(
                search.boundary_values.items(), fractions, strict=True
            )
        }
        for fractions in hypercube.random(min(STARTUP_TRIAL_COUNT, search.trials)).tolist()
    ]


def _build_search_space(search: SearchConfig) -> dict[str, optuna.distributions.BaseDistribution]:
    """Return a distribution per key of `search`. A choice is an index, since Optuna takes only scalars."""
    search_space: dict[str, optuna.distributions.BaseDistribution] = {
        key: optuna.distributions.CategoricalDistribution(range(len(choices)))
        for key, choices in search.choices.items()
    }
    for key, bounds in search.ranges.items():
        is_log_scale = bounds.is_log_scale
        search_space[key] = (
            optuna.distributions.IntDistribution(int(bounds.low), int(bounds.high), is_log_scale)
            if bounds.is_integer
            else optuna.distributions.FloatDistribution(bounds.low, bounds.high, is_log_scale)
        )
    return search_space


def compute_objective(loss: float | None, is_on_plateau: bool) -> float:
    """Return the value that ASHA and TPE minimize. `loss` is None after divergence or collapse."""
    return _DIVERGED_LOSS if loss is None else loss + _PLATEAU_PENALTY * is_on_plateau


def _add_pruning_penalty(percent: int, loss: float) -> float:
    """Return `loss` plus a penalty if `percent` < 100, so TPE ranks a pruned trial behind longer trials.

    Optuna's PRUNED state is not used, since it would also rank a pruned trial behind a complete trial that
    diverged or stayed on its plateau.
    """
    return loss + _PENALTY_PER_PRUNED_PERCENT * (100 - percent)


class PlanSearcher(OptunaSearch):
    """Creates each trial's plan on the driver, since only the driver has the user's files."""

    create_plan: Callable[[dict[str, Any], str], PretrainPlan]

    def suggest(self, trial_id: str) -> dict[str, Any]:
        point = super().suggest(trial_id) or {}
        return {"point": point, "plan": self.create_plan(point, trial_id)}

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        penalized_result = result and {"loss": _add_pruning_penalty(result["percent"], result["loss"])}
        super().on_trial_complete(trial_id, penalized_result, error)


class _PickledWithoutState:
    """Omits the state, which holds locks. Tune pickles callbacks only for the unused `Tuner.restore`."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _InterruptStopper(_PickledWithoutState, tune.Stopper):
    def __init__(self, resources: ResourceAllocation) -> None:
        self._resources = resources

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._resources.stop_event.is_set()


class _TrialRecorder(_PickledWithoutState, tune.Callback):
    def __init__(
        self, experiment: Experiment, model_name: str, resources: ResourceAllocation, progress: Progress
    ) -> None:
        self._experiment, self._model_name, self._resources, self._progress = (
            experiment,
            model_name,
            resources,
            progress,
        )
        self.trials = read_search_trials(experiment, model_name)
        self._update_progress()

    def on_trial_complete(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **_: Any) -> None:
        result = trial.last_result
        percent, loss = result["percent"], result["trial_loss"]
        if percent == 100 or not self._resources.stop_event.is_set():  # an interrupted trial was not pruned
            search_trial = SearchTrial(
                trial.trial_id, trial.config["point"], percent, loss, result["is_on_plateau"]
            )
            write_search_trial(self._experiment, self._model_name, len(self.trials), search_trial)
            self.trials.append(search_trial)
            self._update_progress()

    def _update_progress(self) -> None:
        search = self._experiment.trained_models[self._model_name].search
        assert search
        self._progress.update(f"search {self._model_name}", len(self.trials), search.trials)
