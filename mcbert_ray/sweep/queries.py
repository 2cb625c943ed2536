"""Selects the stored trials that belong to an experiment, and the best configuration among them.

No trial is ever deleted, so a run can hold trials that its experiment no longer specifies. A trial belongs to
the experiment if all of these hold:

- its model, pre-training seed, budget and task are in the experiment;
- its seed is below `sweep.seeds`;
- under `grid` or `race`, its learning rate and batch size are on the grid and every other hyperparameter is
  the experiment's, whichever search requested it; under `tpe`, a search over the same space requested it, and
  proposed its configuration in a round within `tpe.trials`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

from mcbert_ray.checkpoints.index import PUBLISHED_BUDGET, get_replica_seeds
from mcbert_ray.config.experiment import Experiment
from mcbert_ray.config.pretrain import PretrainedModelConfig
from mcbert_ray.config.stored import parse_stored_experiment
from mcbert_ray.config.sweep import SweepProtocol
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.storage.run_layout import RunLayout
from mcbert_ray.sweep.ranking import get_rank_key
from mcbert_ray.sweep.space import TPE_ROUND_SIZE, get_search_name, list_grid_configurations
from mcbert_ray.sweep.store import read_trials
from mcbert_ray.sweep.trials import SweepCell, Trial, group_by_cell, group_by_configuration


def read_experiment_trials(run: StoragePath, experiment: Experiment) -> list[Trial]:
    """Return the trials in `run`, done or failed, that belong to `experiment`."""
    if not experiment.sweep:
        return []
    cells = set(list_cells(experiment))
    return filter_trials(experiment.sweep, (trial for trial in read_trials(run) if trial.cell in cells))


def filter_trials(protocol: SweepProtocol, trials: Iterable[Trial]) -> list[Trial]:
    """Return the `trials` whose seed and configuration belong to `protocol`."""
    candidate_trials = [trial for trial in trials if trial.settings.seed < protocol.seeds]
    if protocol.search == "tpe":
        search_name = get_search_name(protocol)
        candidate_trials = [trial for trial in candidate_trials if trial.search == search_name]
        configurations = {
            trial.settings
            for trial in candidate_trials
            if trial.settings.seed == 0 and trial.round * TPE_ROUND_SIZE < protocol.tpe.trials
        }
    else:
        configurations = set(list_grid_configurations(protocol))
    return [trial for trial in candidate_trials if trial.configuration in configurations]


def get_best_configuration(trials: Iterable[Trial]) -> list[Trial]:
    """Return the trials of one cell's best configuration, by seed, or [] if none of `trials` is done.

    The best configuration has the highest mean score among those with the maximum completed seed count, which
    is `sweep.seeds` once the search has finished. Failed trials are ignored. Ties are broken by the lower
    diverged count, then the lower learning rate, then the smaller batch size.
    """
    trial_groups = group_by_configuration(trials).values()
    return max(
        trial_groups, key=lambda seed_trials: (len(seed_trials), get_rank_key(seed_trials)), default=[]
    )


def list_cells(experiment: Experiment) -> list[SweepCell]:
    """Return every cell of `experiment`, finished or not, in the order of its models, budgets and tasks."""
    return [
        SweepCell(model_name, seed, budget, task.name)
        for model_name, model_config in experiment.models.items()
        for seed in get_replica_seeds(experiment, model_name).values()
        for budget in (
            [PUBLISHED_BUDGET] if isinstance(model_config, PretrainedModelConfig) else model_config.budgets
        )
        for task in (experiment.sweep.tasks if experiment.sweep else ())
    ]


class LazyCellMapping[T](Mapping[str, T]):
    """Maps a cell's name to `build_value(protocol, trials)`, which is computed on first access.

    The protocol and the trials are those of the experiment that `run` has recorded.
    """

    def __init__(self, run: StoragePath, build_value: Callable[[SweepProtocol, list[Trial]], T]) -> None:
        experiment = parse_stored_experiment(RunLayout(run).experiment_file.read_record()["experiment"])
        trials_by_cell = group_by_cell(read_experiment_trials(run, experiment))
        self._trials_by_name = {cell.name: trials for cell, trials in trials_by_cell.items()}
        self._protocol = experiment.sweep or SweepProtocol()
        self._build_value = build_value
        self._cache: dict[str, T] = {}

    def __getitem__(self, cell_name: str) -> T:
        if cell_name not in self._cache:
            self._cache[cell_name] = self._build_value(self._protocol, self._trials_by_name[cell_name])
        return self._cache[cell_name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._trials_by_name)

    def __len__(self) -> int:
        return len(self._trials_by_name)

    def __repr__(self) -> str:
        return f"LazyCellMapping({list(self)})"
