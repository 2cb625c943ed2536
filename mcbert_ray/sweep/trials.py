"""The types that describe a trial, which is one fine-tuning run. Their fields are the stored columns."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from mcbert_ray.finetune.hyperparameters import Hyperparameters
from mcbert_ray.storage.fingerprint import compute_fingerprint

_FLOAT_HYPERPARAMETERS = ("learning_rate", "weight_decay", "layer_decay")


@dataclass(frozen=True, order=True)
class SweepCell:
    """One checkpoint on one task: a cell of the score table, with one hyperparameter search."""

    model: str
    pretrain_seed: int
    budget: str
    task: str

    @property
    def path(self) -> str:
        """The cell's directory, relative to RUN/trials."""
        return f"{self.model}/seed{self.pretrain_seed}/{self.budget}/{self.task}"

    @property
    def name(self) -> str:
        """The name of the cell's Tune experiment and Optuna study."""
        return self.path.replace("/", "_")


@dataclass(frozen=True)
class Trial:
    """`cell` and `settings` identify a trial: a change in any hyperparameter changes `id`."""

    cell: SweepCell
    settings: Hyperparameters
    flops: float = 0
    search: str = "grid"  # the first search to request the trial: grid, race, or tpe-<space fingerprint>
    round: int = 0  # the round index in `search`; a round depends only on the scores of earlier rounds
    inputs: str = ""  # a fingerprint of the checkpoint and the task's data
    status: Literal["planned", "done", "failed"] = "planned"
    error: str = ""
    scores: tuple[float, ...] = ()  # one per epoch; empty unless done
    diverged: bool = False
    seconds: float = 0
    device: str = ""  # CPU or GPU
    runs_per_device: int = 1  # the device's trial concurrency: the cost is `seconds / runs_per_device`

    def __str__(self) -> str:
        cell, hyperparameters = self.cell, self.settings
        description = (
            f"{cell.model} at {cell.budget} on {cell.task} "
            f"(learning rate {hyperparameters.learning_rate:.3g}, "
            f"batch size {hyperparameters.batch_size}, seed {hyperparameters.seed})"
        )
        return f"{description} failed: {self.error}" if self.status == "failed" else description

    @property
    def id(self) -> str:
        return compute_fingerprint([self.cell.path, to_flat_dict(self.settings)])

    @property
    def score(self) -> float:
        """The score of the best epoch, defined only if the trial is done."""
        return max(self.scores)

    @property
    def configuration(self) -> Hyperparameters:
        """The hyperparameters with seed 0, which are equal for all seeds of one configuration."""
        return replace(self.settings, seed=0)


def to_flat_dict(hyperparameters: Hyperparameters) -> dict[str, Any]:
    """Return `hyperparameters` as numbers and strings, omitting `dropout` if it is None."""
    float_values = {name: float(getattr(hyperparameters, name)) for name in _FLOAT_HYPERPARAMETERS}
    field_values = {name: value for name, value in vars(hyperparameters).items() if value is not None}
    return field_values | float_values | {"warmup": str(hyperparameters.warmup)}


def sort_trials(trials: Iterable[Trial]) -> list[Trial]:
    """Return `trials` ordered by round and then by hyperparameters, independently of completion order."""
    return sorted(trials, key=lambda trial: (trial.round, *to_flat_dict(trial.settings).values()))


def group_by_cell(trials: Iterable[Trial]) -> dict[SweepCell, list[Trial]]:
    trials_by_cell = defaultdict(list)
    for trial in trials:
        trials_by_cell[trial.cell].append(trial)
    return dict(trials_by_cell)


def group_by_configuration(trials: Iterable[Trial]) -> dict[Hyperparameters, list[Trial]]:
    """Return one cell's completed `trials` by configuration, sorted by hyperparameters and then by seed."""
    trials_by_configuration = defaultdict(list)
    for trial in sorted(trials, key=lambda trial: tuple(to_flat_dict(trial.settings).values())):
        if trial.status == "done":
            trials_by_configuration[trial.configuration].append(trial)
    return dict(trials_by_configuration)
