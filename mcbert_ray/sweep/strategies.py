"""The search strategies `grid`, `race` and `tpe`, each a stateless function of a cell's stored trials.

A search proceeds in rounds, and chooses each round only from the scores of earlier rounds. Neither a restart
nor the order in which trials finish can therefore change a round. A failed trial blocks its round.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby

from mcbert_ray.config.sweep import SweepProtocol
from mcbert_ray.finetune.hyperparameters import Hyperparameters
from mcbert_ray.sweep.ranking import get_rank_key
from mcbert_ray.sweep.space import TPE_ROUND_SIZE, list_grid_configurations
from mcbert_ray.sweep.trials import Trial

# With one configuration in the race's final rung, a trial that diverged on a late seed would lower the cell's
# score, where the grid would have chosen another configuration.
FINAL_RUNG_SIZE = 2
# Extra trials are the race's trials beyond the first rung and the final rung's configurations. The constants
# set their count per grid configuration, and the fraction of the remaining extra trials that each rung takes.
# Neither constant depends on `seeds`, so more seeds only repeat the final rung.
EXTRA_TRIALS_PER_CONFIGURATION = 3 / 8
EXTRA_TRIAL_FRACTION_PER_RUNG = 2 / 3

type CompletedTrials = Mapping[Hyperparameters, Trial]
# The caller advances the iterator only once every trial of the previous round is among the `CompletedTrials`.
type RoundIterator = Iterator[list[Hyperparameters]]


def get_next_round(protocol: SweepProtocol, trials: Iterable[Trial]) -> tuple[int, list[Hyperparameters]]:
    """Return the index of the first unfinished round, and its pending hyperparameters.

    `trials` are those of one cell. The list is empty once the search has finished.
    """
    completed_trials = {trial.settings: trial for trial in trials if trial.status == "done"}
    round_generators = {"grid": _iter_grid_rounds, "race": _iter_race_rounds, "tpe": _iter_tpe_rounds}
    for round_index, round_hyperparameters in enumerate(
        round_generators[protocol.search](protocol, completed_trials)
    ):
        if pending_hyperparameters := [
            hyperparameters
            for hyperparameters in round_hyperparameters
            if hyperparameters not in completed_trials
        ]:
            return round_index, pending_hyperparameters
    return 0, []


def compute_max_trial_count(protocol: SweepProtocol) -> int:
    """Return the maximum number of trials that `protocol` runs in one cell."""
    if protocol.search == "tpe":
        return protocol.tpe.trials + protocol.seeds - 1
    if protocol.search == "race":
        return sum(get_rung_sizes(protocol))
    return protocol.configuration_count * protocol.seeds


def get_rung_sizes(protocol: SweepProtocol) -> list[int]:
    """Return the race's configuration count for each seed. The counts do not depend on scores."""
    configuration_count, later_seed_count = protocol.configuration_count, protocol.seeds - 1
    final_rung_size = min(FINAL_RUNG_SIZE, configuration_count)
    extra_trial_count = int(EXTRA_TRIALS_PER_CONFIGURATION * configuration_count)
    if protocol.race_runs and later_seed_count:
        later_trial_count = protocol.race_runs - configuration_count
        final_rung_size = min(final_rung_size, later_trial_count // later_seed_count)
        extra_trial_count = later_trial_count - final_rung_size * later_seed_count
    rung_sizes = [configuration_count]
    for seed in range(1, protocol.seeds):
        rung_fraction = 1 if seed == later_seed_count else EXTRA_TRIAL_FRACTION_PER_RUNG
        extra_candidate_count = min(
            rung_sizes[-1] - final_rung_size, math.ceil(rung_fraction * extra_trial_count)
        )
        rung_sizes.append(final_rung_size + extra_candidate_count)
        extra_trial_count -= extra_candidate_count
    return rung_sizes


def _iter_grid_rounds(protocol: SweepProtocol, completed_trials: CompletedTrials) -> RoundIterator:
    """Yield one round: every configuration with every seed."""
    configurations = list_grid_configurations(protocol)
    yield [
        replace(configuration, seed=seed)
        for seed in range(protocol.seeds)
        for configuration in configurations
    ]


def _iter_race_rounds(protocol: SweepProtocol, completed_trials: CompletedTrials) -> RoundIterator:
    """Yield the rounds of successive halving over seeds. Consecutive rungs of equal size form one round.

    Ties are broken by the lower diverged count, then the lower learning rate, then the smaller batch size.
    """
    score_sums = dict.fromkeys(list_grid_configurations(protocol), 0.0)
    diverged_counts = Counter[Hyperparameters]()
    rung_sizes = get_rung_sizes(protocol)
    for rung_size, seeds in groupby(range(protocol.seeds), key=rung_sizes.__getitem__):
        ranked_configurations = sorted(
            score_sums, key=lambda candidate: (-score_sums[candidate], diverged_counts[candidate])
        )
        for configuration in ranked_configurations[rung_size:]:
            del score_sums[configuration]
        configurations_by_hyperparameters = {
            replace(configuration, seed=seed): configuration for seed in seeds for configuration in score_sums
        }
        yield list(configurations_by_hyperparameters)
        for hyperparameters, configuration in configurations_by_hyperparameters.items():
            score_sums[configuration] += completed_trials[hyperparameters].score
            diverged_counts[configuration] += completed_trials[hyperparameters].diverged


def _iter_tpe_rounds(protocol: SweepProtocol, completed_trials: CompletedTrials) -> RoundIterator:
    """Yield the rounds that TPE proposes with seed 0, then the best configuration with the later seeds."""
    history: list[Trial] = []
    for round_index, first_trial_index in enumerate(range(0, protocol.tpe.trials, TPE_ROUND_SIZE)):
        round_size = min(TPE_ROUND_SIZE, protocol.tpe.trials - first_trial_index)
        # Reading a complete round is faster than resampling it, and does not depend on Optuna's version.
        round_hyperparameters = [
            hyperparameters
            for hyperparameters, trial in completed_trials.items()
            if trial.round == round_index and hyperparameters.seed == 0
        ]
        if len(round_hyperparameters) < round_size:
            from mcbert_ray.sweep.studies import propose_configurations

            round_hyperparameters = propose_configurations(protocol, history, round_size)
        yield round_hyperparameters
        round_trials = (completed_trials[hyperparameters] for hyperparameters in round_hyperparameters)
        history += sorted(round_trials, key=lambda trial: trial.id)
    best_trial = max(history, key=lambda trial: get_rank_key([trial]))
    yield [replace(best_trial.settings, seed=seed) for seed in range(1, protocol.seeds)]
