"""Converts a sweep's trials to Optuna studies, one per cell, and samples from TPE. Needs no cluster."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages.journal import BaseJournalBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from mcbert_ray.config.duration import Duration
from mcbert_ray.config.sweep import SweepProtocol
from mcbert_ray.finetune.hyperparameters import Hyperparameters
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import RunLayout
from mcbert_ray.sweep.queries import LazyCellMapping, get_best_configuration
from mcbert_ray.sweep.space import get_fixed_hyperparameters, get_search_name, get_search_ranges
from mcbert_ray.sweep.trials import Trial, sort_trials, to_flat_dict

STARTUP_TRIAL_COUNT = 8  # sampled at random, before TPE has enough observations
DIVERGED_TIE_PENALTY = 1e-9  # below the resolution of any score, so the penalty only breaks ties

optuna.logging.set_verbosity(optuna.logging.WARNING)


def load_studies(run: StoragePath) -> Mapping[str, optuna.Study]:
    """Return the studies by cell name, with every stored trial, even if `run` is resumed or unfinished."""
    return LazyCellMapping(run, _build_study)


def write_study(run: StoragePath, protocol: SweepProtocol, trials: Sequence[Trial]) -> None:
    """Store the `trials` of one cell as a journal file that Optuna's tools can open."""
    backend = InMemoryLogBackend()
    study = _build_study(protocol, trials, JournalStorage(backend))
    RunLayout(run).get_study_file(study.study_name).write_bytes("".join(backend.log_lines).encode())


def propose_configurations(
    protocol: SweepProtocol, history: Sequence[Trial], configuration_count: int
) -> list[Hyperparameters]:
    """Return `configuration_count` configurations that TPE samples given the completed trials in `history`.

    The result is deterministic, and a larger `configuration_count` only appends configurations.
    """
    seed = (int(get_search_name(protocol).partition("-")[2], 16) + len(history)) % 2**32
    sampler = optuna.samplers.TPESampler(n_startup_trials=STARTUP_TRIAL_COUNT, seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    distributions = _build_distributions(protocol)
    for trial in history:
        frozen_trial = _to_frozen_trial(trial, distributions)
        frozen_trial.value = trial.score - DIVERGED_TIE_PENALTY * trial.diverged
        study.add_trial(frozen_trial)
    return [
        _from_optuna_params(protocol, study.ask(distributions).params) for _ in range(configuration_count)
    ]


def _build_study(
    protocol: SweepProtocol, trials: Sequence[Trial], storage: JournalStorage | None = None
) -> optuna.Study:
    study = optuna.create_study(study_name=trials[0].cell.name, direction="maximize", storage=storage)
    distributions = _build_distributions(protocol)
    study.add_trials(_to_frozen_trial(trial, distributions) for trial in sort_trials(trials))
    # Optuna's `best_trial` is the highest single score, which need not belong to the best configuration.
    if best_trials := get_best_configuration(trials):
        study.set_user_attr("winner", _to_optuna_params(best_trials[0].settings, distributions))
    return study


def _build_distributions(protocol: SweepProtocol) -> dict[str, BaseDistribution]:
    ranges = get_search_ranges(protocol)
    distributions = {name: _build_distribution(name, *bounds) for name, bounds in ranges.items()}
    return distributions | {"batch_size": CategoricalDistribution(protocol.batch_sizes)}


def _build_distribution(name: str, low: Any, high: Any) -> BaseDistribution:
    is_integer = name == "epochs"
    if name == "warmup":
        is_integer, low, high = low.unit == "steps", low.value, high.value
    if is_integer:
        return IntDistribution(int(low), int(high))
    return FloatDistribution(low, high, log=name == "learning_rate")


def _to_optuna_params(hyperparameters: Hyperparameters, parameter_names: Iterable[str]) -> dict[str, Any]:
    flat_hyperparameters, warmup = to_flat_dict(hyperparameters), hyperparameters.warmup
    flat_hyperparameters["warmup"] = int(warmup.value) if warmup.unit == "steps" else warmup.value
    return {name: flat_hyperparameters[name] for name in parameter_names}


def _from_optuna_params(protocol: SweepProtocol, params: dict[str, Any]) -> Hyperparameters:
    if protocol.tpe.warmup:  # rounded, so that the stored string parses to the same number
        params |= {"warmup": Duration(round(float(params["warmup"]), 6), protocol.tpe.warmup[0].unit)}
    return Hyperparameters(seed=0, **get_fixed_hyperparameters(protocol) | params)


def _to_frozen_trial(trial: Trial, distributions: dict[str, BaseDistribution]) -> FrozenTrial:
    is_done = trial.status == "done"
    user_attrs = {"id": trial.id, "seed": trial.settings.seed, "round": trial.round}
    return optuna.trial.create_trial(
        state=TrialState.COMPLETE if is_done else TrialState.FAIL,
        value=trial.score if is_done else None,
        params=_to_optuna_params(trial.settings, distributions),
        distributions=distributions,
        intermediate_values=dict(enumerate(trial.scores, start=1)),
        user_attrs=user_attrs | ({"diverged": trial.diverged} if is_done else {"error": trial.error}),
    )


class InMemoryLogBackend(BaseJournalBackend):
    """Buffers the lines of a journal file, so that they are stored in one write."""

    def __init__(self) -> None:
        self.log_lines: list[str] = []

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.log_lines[log_number_from:]]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self.log_lines += [json.dumps(log) + "\n" for log in logs]
