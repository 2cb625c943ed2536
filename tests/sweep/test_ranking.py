from dataclasses import replace

import pytest

from mcbert_ray.analysis.selection import select_configuration
from mcbert_ray.config.sweep import SweepProtocol
from mcbert_ray.sweep.queries import get_best_configuration
from mcbert_ray.sweep.strategies import get_next_round
from tests.sweep.fakes import create_completed_trial


@pytest.mark.parametrize(
    ("search", "configuration_index"), [("tpe", 0), ("tpe", 3), ("race", 15), ("grid", 15)]
)
def test_ranking_with_equal_scores_selects_nondiverged_configuration(search, configuration_index):
    protocol, trials = SweepProtocol(search=search, seeds=4, tpe={"trials": 12}), []
    stable_configuration = get_next_round(protocol, [])[1][configuration_index]
    while (next_round := get_next_round(protocol, trials))[1]:
        for hyperparameters in next_round[1]:
            is_diverged = replace(hyperparameters, seed=0) != stable_configuration
            trials.append(
                create_completed_trial(
                    hyperparameters, lambda _: 74.8, round=next_round[0], diverged=is_diverged
                )
            )
    for selected_trials in (get_best_configuration(trials), select_configuration(trials)[0]):
        assert [trial.configuration for trial in selected_trials] == [stable_configuration] * 4
